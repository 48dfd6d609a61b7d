"""The acting loop that the collector and the evaluator share."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ding_like.config.seeds import generator
from ding_like.data.rollout import Rollout
from ding_like.envs.batch import EnvBatch
from ding_like.envs.scores import Episode, Scores, wanted_keys
from ding_like.learning.actor import Actor, Shard
from ding_like.model.layers import Array
from ding_like.system.env_programs import runs_env_code

logger = logging.getLogger("ding_like")

_STEPS_A_CHECK = 16
Decide = Callable[[dict[str, Array], int], dict[str, Array]]
"""From the model's outputs and the step within the rollout: `action`, and whatever else to keep."""


class RolloutLoop:
    def __init__(self, actor: Actor, envs: EnvBatch, shards: Sequence[Shard], steps: int) -> None:
        self._actor, self._envs, self._shards = actor, envs, shards
        self._inputs = {**envs.seen, **actor.blank_memory(len(envs.outcome["reward"]))}
        self.rollout = Rollout(steps)
        self._before, self._after = self.rollout.recorder(self._inputs), self.rollout.recorder(envs.outcome)

    def reset(self, run: int, cap: int | None = None) -> None:
        self._envs.reset(run, cap)
        if "first" in self._inputs:
            self._inputs["first"].fill(True)

    @runs_env_code
    def play(self, decide: Decide, is_enough: Callable[[list[Episode]], bool] | None = None) -> list[Episode]:
        """Fill the rollout, check it, and return the episodes that ended."""
        envs, rollout, inputs, forward = self._envs, self.rollout, self._inputs, self._actor.forward
        first, began, done = inputs.get("first"), envs.steps, 0
        episodes: list[Episode] = []
        try:
            for step in range(rollout.steps):
                self._before(step)
                chosen = decide(forward(inputs, self._shards), step)
                rollout.put(step, chosen)
                episodes += envs.step(chosen["action"])
                self._after(step)
                done += 1
                if first is not None:
                    np.logical_or(envs.outcome["terminated"], envs.outcome["truncated"], out=first)
                if episodes and is_enough and is_enough(episodes):
                    break
        except Exception:
            envs.check(rollout.head(done), began)  # a bad observation may be what the model or an env failed on
            raise
        envs.check(rollout.arrays if done == rollout.steps else rollout.head(done), began)
        return episodes

    def finish(self, envs: Iterable[int], decide: Decide) -> list[Episode]:
        """Play until each of these envs has ended an episode, and return the first of each."""
        ended: dict[int, Episode] = {}
        owing = set(envs)
        wanted = sorted(owing)
        while owing:
            for episode in self.play(decide, lambda episodes: owing.issubset(episode.env for episode in episodes)):
                ended.setdefault(episode.env, episode)
                owing.discard(episode.env)
        return [ended[env] for env in wanted]


def count_eval_envs(cfg: Any, envs: EnvBatch) -> int:
    """Return the number of evaluation envs, which includes at least one from each of the user's env functions."""
    return int(envs.fixed_count or max(min(cfg.env.eval_num, cfg.eval.episodes), envs.function_count))


def evaluate(
    cfg: Any, actor: Actor, envs: EnvBatch, count: int, before_step: Callable[[], object] = lambda: None
) -> list[Episode]:
    """Play the evaluation episodes in rounds, with one episode for each of `count` envs.

    Taking the first episodes to end would favour short ones.
    """
    cap, wanted = cfg.eval.max_episode_steps, max(cfg.eval.episodes, envs.function_count)
    rngs: list[np.random.Generator] = []

    def decide(out: dict[str, Array], step: int) -> dict[str, Array]:
        before_step()
        noise = np.concatenate([actor.policy.noise(rng, 1) for rng in rngs]) if rngs else None
        return {"action": actor.choose(out, noise)}

    loop, played = RolloutLoop(actor, envs, [Shard(slice(None), generator(cfg.seed, "evaluating"))], _STEPS_A_CHECK), []
    for turn, done in enumerate(range(0, wanted, count)):
        rngs[:] = [generator(cfg.seed, "sampling", env, turn) for env in range(count * cfg.eval.sample)]
        loop.reset(turn, cap)
        played += loop.finish(range(min(count, wanted - done)), decide)
    if cut := sum(episode.length >= cap for episode in played):
        logger.warning("%d evaluation episodes were cut at eval.max_episode_steps (%d).", cut, cap)
    return Scores(cfg.env).completed(played)


def summarize(cfg: Any, episodes: Sequence[Episode]) -> dict[str, float]:
    """An evaluation's means. A number that an episode did not give is left out, and counted under `missing/`."""
    scores = [episode.score for episode in episodes if not math.isnan(episode.score)] or [math.nan]
    row: dict[str, Any] = {"return": np.mean(scores), "return_std": np.std(scores)}
    row["length"] = np.mean([episode.length for episode in episodes])
    for key in wanted_keys(cfg.env):
        values = [episode.info[key] for episode in episodes if key in episode.info]
        if values and key in cfg.env.info_keys:
            row[f"info/{key}"] = np.mean(values)
        if len(values) < len(episodes):
            row[f"missing/{key}"] = len(episodes) - len(values)
    return {name: float(value) for name, value in row.items()}
