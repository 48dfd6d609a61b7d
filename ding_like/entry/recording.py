"""`ding_like.record` and `ditask record`."""

import inspect
import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from numbers import Integral
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from ding_like.config.seeds import generator
from ding_like.data.datasets.minari_files import MinariWriter
from ding_like.entry.evaluation import env_for
from ding_like.entry.loading import LoadedPolicy, load_named
from ding_like.envs import contract
from ding_like.envs.actions import policy_action
from ding_like.envs.adapters.agent_apis import is_pettingzoo
from ding_like.envs.attributes import get_attribute, has_attribute
from ding_like.envs.factory import Recipe
from ding_like.envs.global_generators import OwnGenerators
from ding_like.envs.spaces import MASK, Spaces, action_leaves, nest
from ding_like.errors import RunError, UsageError
from ding_like.system.env_programs import ending_programs
from ding_like.system.threads import single_threaded

_LONGEST = 100_000


def record(
    env: Any,
    act: Callable[..., Any] | LoadedPolicy,
    episodes: int,
    path: str | os.PathLike[str],
    *,
    seed: int = 0,
    max_episode_steps: int = _LONGEST,
) -> list[float]:
    """Play episodes, write them to a new folder as a Minari data set, and return their returns.

    `env` is an env, its id, or a function that builds it. `act` is a loaded policy, or a function of the observation
    that may also name `action_mask` and `rng`.
    """
    for name, count in {"episodes": episodes, "max_episode_steps": max_episode_steps}.items():
        if not isinstance(count, Integral) or count < 1:
            raise UsageError(f"{name} must be a whole number from 1, not {count!r}")
    if isinstance(owner := getattr(act, "__self__", None), LoadedPolicy):
        act = owner  # so that its memory is reset for each episode
    if not (callable(act) or isinstance(act, LoadedPolicy)):
        raise UsageError(f"act must be a function, or a policy from load_policy, not {act!r:.80}")
    with ExitStack() as stack:
        generators = stack.enter_context(OwnGenerators(1))
        generators.seed(0, seed)
        env = _built(env, stack)
        if (spaces := contract.spaces_of(env)).agents or hasattr(env, "num_envs"):
            raise UsageError("a recording is of one env with one agent, as Minari's data sets are")
        writer = stack.enter_context(closing(MinariWriter(Path(path).expanduser(), spaces, getattr(env, "spec", None))))
        returns = []
        for number in range(episodes):
            rng = generator(seed, "recording", number)
            try:
                episode = _play(env, spaces, _chooser(act, rng), int(rng.integers(2**31)), max_episode_steps)
            except contract.Breach as breach:
                raise RunError(f"in episode {number} of the recording, {breach}") from None
            writer.add(**episode)
            returns.append(float(episode["rewards"].sum()))
    return returns


def command(
    run_dir: str,
    episodes: int,
    output: str,
    sample: bool | None,
    seed: int,
    env: str | None,
    assignments: Any,
    **names: Any,
) -> str:
    policy = load_named(run_dir, **names)
    policy.config.eval.sample = policy._samples(sample)
    with single_threaded(), ending_programs(), closing(env_for(policy, env, assignments)) as built:
        longest = policy.config.eval.max_episode_steps
        returns = record(built, policy, episodes, output, seed=seed, max_episode_steps=longest)
    return f"{episodes:,} episodes with a mean return of {fmean(returns):.6g} are in {output}"


def _built(env: Any, stack: ExitStack) -> Any:
    if isinstance(env, str):
        recipe = Recipe(env, {}, training=False)
    elif isinstance(env, type) or not hasattr(env, "step"):
        recipe = Recipe(None, {}, env, training=False)
    else:
        return env if hasattr(env, "unwrapped") and not is_pettingzoo(env) else Recipe(None, {}, lambda: env).make_any()
    return stack.enter_context(closing(recipe.make_any()))


def _chooser(act: Callable[..., Any] | LoadedPolicy, rng: np.random.Generator) -> Callable[[Any, Any], Any]:
    if isinstance(act, LoadedPolicy):
        return act._for_one_episode(rng).act
    wanted = list(inspect.signature(act).parameters)[1:]
    return lambda obs, mask: act(obs, **{key: it for key, it in {MASK: mask, "rng": rng}.items() if key in wanted})


def _play(env: Any, spaces: Spaces, choose: Callable[[Any, Any], Any], seed: int, longest: int) -> dict[str, Any]:
    obs, info = contract.reset_result(env.reset(seed=seed))
    seen, masks = [_leaves(spaces.leaves, obs)], [_mask(env, info, spaces)]
    actions, rewards, terminated = list[Any](), list[float](), False
    for _ in range(longest):
        action = choose(obs, masks[-1])
        try:
            policy_action(spaces.action, action)
        except ValueError as error:
            raise contract.Breach(f"at step {len(actions)}, the action {action!r:.80} {error}") from None
        actions.append(_leaves(action_leaves(spaces.action), action))
        action = int(action) if isinstance(action, bool | np.bool_) else action
        obs, reward, terminated, truncated, info = contract.step_result(env.step(action))
        seen.append(_leaves(spaces.leaves, obs))
        rewards.append(contract.number(reward, "reward"))
        if not all(np.isfinite(it).all() for it in (*seen[-2], *seen[-1], rewards[-1])):
            raise contract.Breach(f"at step {len(actions) - 1}, the observation or the reward is not finite")
        masks.append(None if terminated else _mask(env, info, spaces))
        if terminated or truncated:
            break
    is_last, width = np.arange(1, len(rewards) + 1) == len(rewards), sum(spaces.choices)
    return {
        "seed": seed,
        "observations": _stacked(spaces.observation, seen),
        "actions": _stacked(spaces.action, actions),
        "rewards": np.array(rewards),
        "terminations": is_last & bool(terminated),
        "truncations": is_last & (not terminated),
        "infos": {}
        if masks[0] is None
        else {MASK: np.array([np.ones(width, bool) if it is None else it for it in masks])},
    }


def _leaves(leaves: Any, value: Any) -> list[Any]:
    """Copies, in the dtypes of their spaces."""
    arrays = [np.empty((1, *leaf.space.shape), leaf.space.dtype) for leaf in leaves]
    contract.write_leaves(arrays, 0, leaves, value)
    return arrays


def _stacked(space: Any, steps: list[list[Any]]) -> Any:
    return _with_text_keys(nest(space, map(np.concatenate, zip(*steps, strict=True))))


def _with_text_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _with_text_keys(it) for key, it in value.items()}
    return tuple(map(_with_text_keys, value)) if isinstance(value, tuple) else value


def _mask(env: Any, info: Any, spaces: Spaces) -> Any:
    """The flat mask that the env gives beside its observation, or None."""
    has_method = spaces.choices and MASK not in info and has_attribute(env, "action_masks")
    if (given := get_attribute(env, "action_masks")() if has_method else info.get(MASK)) is None or not spaces.choices:
        return None
    contract.write_mask(mask := np.empty(sum(spaces.choices), bool), given, spaces)
    return mask
