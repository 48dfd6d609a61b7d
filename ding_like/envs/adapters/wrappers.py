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
    """Switch those wrappers off, and say what they normalised: `obs`, `reward` or both."""
    found = set()
    for chain in _chains(env):
        for place, layer in enumerate(chain):
            kinds = [kind for name, kind in _NORMALIZING.items() if name in _gym_classes(layer)]
            # With frozen statistics it is the same fixed function in every copy.
            for kind in kinds if getattr(layer, "update_running_mean", True) else ():
                for outer in chain[:place]:
                    _drop_clipping(outer, layer, kind)
                _bypass(layer)
                found.add(kind)
    return tuple(sorted(found))


def find_recorder(env: Any) -> Any:
    """The wrapper that puts an episode's score into `info`, if there is one."""
    return next((layer for layer in layers(env) if _RECORDING & {it.__name__ for it in type(layer).__mro__}), None)


def recorded_steps(recorder: Any) -> int:
    """The length so far of the episode that it is recording."""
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
    """A wrapper that expects normalised values must not get raw ones. The run's normaliser clips by itself."""
    classes = _gym_classes(outer)
    if not classes & _CHANGING[kind] or classes & _FOR_ANY_SCALE or "step" in vars(outer):
        return
    if not _only_clips(outer, normalizing, kind):
        raise ConfigError(
            f"the env's {type(outer).__name__} changes what {type(normalizing).__name__} gives, so the run cannot do "
            "that normalising itself, and its statistics would be lost. Make the normalising wrapper the outer one."
        )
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


def _bypass(wrapper: Any) -> None:
    wrapper.step = lambda action: wrapper.env.step(action)
    wrapper.reset = lambda **kwargs: wrapper.env.reset(**kwargs)
