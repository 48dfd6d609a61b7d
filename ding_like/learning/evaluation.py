"""Plays evaluation episodes, and sums them up."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ding_like.config.seeds import generator
from ding_like.envs.batch import EnvBatch
from ding_like.envs.scores import Episode, Scores, wanted_keys
from ding_like.learning import sizes
from ding_like.learning.actor import Actor
from ding_like.learning.agents.players import Players
from ding_like.learning.agents.ratings import labels_of, shares_of
from ding_like.learning.rollout_loop import RolloutLoop
from ding_like.model.layers import Array

logger = logging.getLogger("ding_like")

_STEPS_A_CHECK = 16


def evaluator_envs(cfg: Any, envs: EnvBatch) -> range:
    """The indices of the evaluation envs, which include at least one from each of the user's env functions."""
    count = int(envs.fixed_count or max(min(cfg.env.eval_num, cfg.eval.episodes), envs.function_count))
    sizes.check_evaluating(cfg, envs.spaces, count)
    return range(count)


def evaluate(
    cfg: Any, actor: Actor | Players, envs: EnvBatch, before_step: Callable[[], object] = lambda: None
) -> list[Episode]:
    """Play the evaluation episodes. In self-play that is done against each fixed opponent, and against the pool."""
    if not (isinstance(actor, Players) and cfg.agents.self_play) or actor.opponents:
        return _play(cfg, actor, envs, before_step)
    played = []
    try:
        for opponents in filter(None, [*([it] for it in cfg.agents.self_play.opponents), list(actor.pool)]):
            actor.opponents = opponents
            played += _play(cfg, actor, envs, before_step)
    finally:
        actor.opponents = ()
    return played


def _play(cfg: Any, actor: Actor | Players, envs: EnvBatch, before_step: Callable[[], object]) -> list[Episode]:
    """Play in rounds, with one episode for each of the open envs. Taking the first to end would favour short ones."""
    count, cap, wanted = len(envs.indices), cfg.eval.max_episode_steps, max(cfg.eval.episodes, envs.function_count)
    rngs: list[np.random.Generator] = []

    def decide(out: dict[str, Array], step: int) -> dict[str, Array]:
        before_step()
        noise = np.concatenate([actor.policy.noise(rng, 1) for rng in rngs]) if rngs else None
        return {"action": actor.choose(out, noise)}

    loop, played = RolloutLoop(actor, envs, _STEPS_A_CHECK), []
    for turn, done in enumerate(range(0, wanted, count)):
        rngs[:] = [generator(cfg.seed, "sampling", env, turn) for env in range(count * cfg.eval.sample)]
        loop.reset(turn, cap)
        played += loop.finish(range(min(count, wanted - done)), decide)
    if cut := sum(episode.length >= cap for episode in played):
        logger.warning("%d evaluation episodes were cut at eval.max_episode_steps (%d).", cut, cap)
    return Scores(cfg.env).completed(played)


def summarize(cfg: Any, episodes: Sequence[Episode]) -> dict[str, float]:
    """An evaluation's means. A number that an episode did not give is left out, and counted under `missing/`."""
    met = [(it.agents.opponent, it) for it in episodes if it.agents and it.agents.opponent is not None]
    labels, by_opponent = labels_of({opponent for opponent, _ in met}), defaultdict(list)
    for opponent, episode in met:
        by_opponent[labels[opponent]].append(episode)
    # The pool changes, so a score against it would not compare with an earlier one.
    episodes = [it for it in episodes if not (it.agents and isinstance(it.agents.opponent, int))]
    scores = [episode.score for episode in episodes if not math.isnan(episode.score)] or [math.nan]
    row: dict[str, Any] = {"return": np.mean(scores), "return_std": np.std(scores)}
    row["length"] = np.mean([episode.length for episode in episodes])
    for key in wanted_keys(cfg.env):
        values = [episode.info[key] for episode in episodes if key in episode.info]
        if values and key in cfg.env.info_keys:
            row[f"info/{key}"] = np.mean(values)
        if len(values) < len(episodes):
            row[f"missing/{key}"] = len(episodes) - len(values)
    row |= returns_by_agent(episodes) | shares_of(episodes)
    for label, matches in by_opponent.items():
        row |= {f"vs/{label}/{name}": share for name, share in shares_of(matches).items()}
    return {name: float(value) for name, value in row.items()}


def returns_by_agent(episodes: Sequence[Episode]) -> dict[str, float]:
    """The means of each agent's return, and of the sums over the trained agents: all of them, and each policy's."""
    values = defaultdict(list)
    for results in filter(None, (episode.agents for episode in episodes)):
        for name, value in results.returns.items():
            values[f"{name}/return"].append(value)
        if results.teams and results.opponent is None:
            values["team_return"].append(sum(results.teams.values()))
            for name, value in results.teams.items() if len(results.teams) > 1 else ():
                values[f"{name}/team_return"].append(value)
    return {name: sum(own) / len(own) for name, own in values.items()}
