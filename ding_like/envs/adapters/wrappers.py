"""Wrappers that keep statistics, which users bring from other libraries. They are known by the names of their classes.

A normalising wrapper's statistics would stay in one copy of the env, and reach neither the evaluator nor a checkpoint.
So it is switched off, and the run's normaliser does its work.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from ding_like.envs.attributes import layers, own_attribute
from ding_like.errors import ConfigError

_NORMALIZING = {"NormalizeObservation": "obs", "NormalizeReward": "reward"}
_CHANGING = {
    "obs": {"ObservationWrapper", "VectorObservationWrapper"},
    "reward": {"RewardWrapper", "VectorRewardWrapper"},
}
_FOR_ANY_SCALE = {"FlattenObservation", "ReshapeObservation", "TimeAwareObservation", "DelayObservation"}
_RECORDING = {"RecordEpisodeStatistics", "Monitor"}


def take_over_normalizing(env: Any) -> tuple[str, ...]:
    """Switch the normalising wrappers off, and return what they normalised: `obs`, `reward` or both."""
    found = set()
    for chain in _chains(env):
        for place, layer in enumerate(chain):
            kinds = [kind for name, kind in _NORMALIZING.items() if name in _gym_classes(layer)]
            # A wrapper with frozen statistics is the same fixed function in every copy, so it stays on.
            for kind in kinds if getattr(layer, "update_running_mean", True) else ():
                if _has_own(layer, "step", "reset", "observation", "observations"):
                    raise _refusal(layer, "its base class")
                for outer in chain[:place]:
                    _drop_clipping(outer, layer, kind)
                _bypass(layer)
                found.add(kind)
    return tuple(sorted(found))


def check_outer_wrappers(env: Any) -> None:
    """Refuse a user's wrapper whose `step` needs normalised values. This steps `env`, so pass a throwaway env."""
    for chain in _chains(env):
        for place, layer in enumerate(chain):
            for name in _NORMALIZING.keys() & _gym_classes(layer) if "step" in vars(layer) else ():
                for outer in chain[:place]:
                    if _has_own(outer, "step") and not _suits_any_scale(outer, _NORMALIZING[name]):
                        raise _refusal(outer, name)


def find_recorder(env: Any) -> Any:
    """The wrapper that puts an episode's score into `info`, if there is one."""
    return next((layer for layer in layers(env) if _RECORDING & {it.__name__ for it in type(layer).__mro__}), None)


def has_recorder(env: Any) -> bool:
    return find_recorder(env) is not None


def recorded_steps(recorder: Any) -> int:
    """Return the length so far of the episode that `recorder` is recording."""
    rewards = own_attribute(recorder, "rewards")
    return int(np.max(own_attribute(recorder, "episode_lengths", 0))) if rewards is None else len(rewards)


def _chains(env: Any) -> Iterator[list[Any]]:
    """The layers from the outside in. A vector env of plain envs has such a list for each."""
    outer = list(layers(env))
    yield outer
    for inner in own_attribute(outer[-1], "envs", ()) if hasattr(env, "num_envs") else ():
        yield [*outer, *layers(inner)]
    if own_attribute(outer[-1], "parent_pipes"):
        for name, statistics in (("NormalizeObservation", "obs_rms"), ("NormalizeReward", "return_rms")):
            if any(outer[-1].call("has_wrapper_attr", statistics)):
                raise ConfigError(
                    f"the envs in the AsyncVectorEnv have a {name}, whose statistics would stay in their processes. "
                    "Remove it, and set env.normalize."
                )


def _gym_classes(layer: Any) -> set[str]:
    return {kind.__name__ for kind in type(layer).__mro__ if kind.__module__.startswith(("gym.", "gymnasium."))}


def _drop_clipping(outer: Any, normalizing: Any, kind: str) -> None:
    """Bypass an outer wrapper that only clips normalised values, and refuse one that changes them otherwise.

    Such a wrapper must not get raw values, and the run's normaliser clips by itself.
    """
    classes = _gym_classes(outer)
    if not classes & _CHANGING[kind] or classes & _FOR_ANY_SCALE or "step" in vars(outer):
        return
    if not _only_clips(outer, normalizing, kind):
        raise _refusal(outer, type(normalizing).__name__)
    _bypass(outer)


def _only_clips(outer: Any, normalizing: Any, kind: str) -> bool:
    name = {"obs": "observation", "reward": "reward"}[kind] + "s" * hasattr(type(outer), "num_envs")
    space = normalizing.observation_space
    shape = space.shape if kind == "obs" else space.shape[:1] if name == "rewards" else ()
    with suppress(Exception):
        small, large = [-0.5, 0.25, 0.75], [-1e3, 1e3]
        got = [np.asarray(getattr(outer, name)(np.full(shape, it, np.float32)[()])) for it in small + large]
        kept = all(it.shape == shape and (it == given).all() for it, given in zip(got, small, strict=False))
        return bool(kept and (got[-2] <= -1).all() and (got[-1] >= 1).all())
    return False


def _has_own(layer: Any, *methods: str) -> bool:
    """Whether a class outside `gym` and Gymnasium defines any of `methods` for this layer."""
    kinds = [kind for kind in type(layer).__mro__ if not kind.__module__.startswith(("gym.", "gymnasium."))]
    return any(name in vars(kind) for kind in kinds for name in methods)


def _suits_any_scale(outer: Any, kind: str) -> bool:
    """Whether observations come through unchanged, or rewards in proportion, as when frames are stacked or skipped."""
    inner, given, passed, ratios = outer.env, 0.0, True, []
    step = inner.step

    def substituted(action: Any) -> Any:
        obs, reward, *rest = step(action)
        if kind == "obs":
            return np.full_like(obs, given) if isinstance(obs, np.ndarray) else obs, reward, *rest
        return obs, reward * 0.0 + given, *rest

    inner.step = substituted
    with suppress(Exception):  # the run will report an env that fails
        for given in (0.25, -1e3, 1e3):
            outer.reset(seed=0)
            outer.action_space.seed(0)
            obs, reward, *_ = outer.step(outer.action_space.sample())
            passed &= not isinstance(obs, np.ndarray) or given in obs
            ratios.append(np.mean(reward) / given)
    inner.step = step
    return passed if kind == "obs" else np.allclose(ratios, ratios[:1])


def _refusal(wrapper: Any, normalizing: str) -> ConfigError:
    return ConfigError(
        f"the env's {type(wrapper).__name__} changes what {normalizing} gives, so the run cannot do that normalising "
        "itself, and its statistics would be lost. Make Gymnasium's own normalising wrapper the outer one. The run "
        "clips at 10 by itself."
    )


def _bypass(wrapper: Any) -> None:
    wrapper.step = lambda action: wrapper.env.step(action)
    wrapper.reset = lambda **kwargs: wrapper.env.reset(**kwargs)
