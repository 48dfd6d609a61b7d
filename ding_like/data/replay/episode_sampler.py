"""`EpisodeSampler`: minibatches that need the steps around a row, for a recurrent model or for hindsight."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ding_like.data.replay.buffer import ReplayBuffer
from ding_like.data.replay.hindsight import Hindsight
from ding_like.data.replay.nstep import transitions
from ding_like.data.replay.order import EPISODE, TIME, Numbers
from ding_like.data.replay.reward_check import Rewards
from ding_like.data.replay.sampler import Sampler, Stored
from ding_like.data.replay.timeline import Timeline
from ding_like.errors import ConfigError, PipelineError
from ding_like.values.tree import Tree

_WEIGHT_OF_WORST = 0.9
"""A sequence's priority mixes its largest error and its mean error, as in Kapturowski et al. (2019)."""


class EpisodeSampler(Sampler):
    """With `sequences`, a drawn row brings along the `learn.sequence_length` steps of its episode that it lies among.

    A shorter sequence repeats its steps, and is drawn that much less often. So every step has the same weight, and a
    loss needs no mask. `rewards` rates other goals for `replay.hindsight`. Steps that were stored without a
    model's state begin from `initial_state`, which has one row.
    """

    def __init__(
        self,
        cfg: Any,
        buffer: ReplayBuffer,
        sequences: bool = False,
        rewards: Rewards | None = None,
        initial_state: Tree | None = None,
    ) -> None:
        super().__init__(cfg, buffer)
        if bool(cfg.replay.hindsight) != (rewards is not None):
            raise PipelineError("an EpisodeSampler takes `rewards` if replay.hindsight is set, and only then")
        if sequences and cfg.learn.sequence_length > cfg.learn.batch_size:
            raise ConfigError(
                f"learn.sequence_length ({cfg.learn.sequence_length}) is above learn.batch_size "
                f"({cfg.learn.batch_size}), which counts steps too. Raise the second."
            )
        self._timeline, self._sequences = Timeline(buffer), sequences
        self._initial_state = initial_state
        self._hindsight = rewards and Hindsight(buffer, self._timeline, rewards, cfg.replay.hindsight)
        self.rows_per_draw = cfg.learn.sequence_length if sequences else 1

    def arrange(self, numbers: Numbers, rng: np.random.Generator) -> Tree:
        length, nstep, read = self.rows_per_draw, self.cfg.replay.nstep, self.buffer.read
        # Episodes are cut into sequences from their first step, but the ring may have overwritten the first steps.
        behind = self._timeline.steps_before(numbers) % length
        earlier, is_held = self._unbroken(numbers, -np.arange(length))
        drawn_at = np.minimum(is_held.sum(1) - 1, behind)
        own = np.arange(len(numbers))[:, None]
        window, exists = self._unbroken(earlier[own[:, 0], drawn_at], np.arange(length + nstep - 1))
        count = np.minimum(exists.sum(1), length - (behind - drawn_at))
        at = (drawn_at[:, None] + np.arange(length)) % count[:, None]

        steps = {name: read(name, window) for name in ("reward", "terminated", "truncated")}
        goals = self._hindsight and self._hindsight.relabel(numbers, window, exists, steps, rng)
        by_time = {name: leaf.T for name, leaf in steps.items()} | {"valid": exists.T}
        by_time["next_step"] = np.indices(exists.T.shape)[0]
        joined = {name: it[at, own] for name, it in transitions(by_time, length, nstep).items() if name != "valid"}
        last = joined.pop("next_step")
        if nstep == 1:
            joined["reward"] = joined.pop("nstep_reward")[..., 0]
            del joined["nstep_length"]

        def stored(name: str, rows: Numbers) -> Any:
            return goals.observations(name, rows) if goals and name in ("obs", "next_obs") else Stored((name,), rows)

        first_rows, last_rows = window[own, at].ravel(), window[own, last].ravel()
        batch = {
            name: stored(name, last_rows if name.startswith("next_") else first_rows)
            for name in self.buffer.layout
            if name not in (*steps, "state", "first", TIME, EPISODE)
        }
        batch |= {name: leaf.reshape(at.size, *leaf.shape[2:]) for name, leaf in joined.items()}
        if self._sequences:
            lead_in, start = self._lead_in(window[:, 0])
            batch["sequence"] = start | {"obs": stored("obs", lead_in), "next_obs": stored("next_obs", window)}
            batch["sequence"] |= {"at": at, "next_at": last + 1}
        return batch | {"number": first_rows}

    def rate(self, errors: NDArray[np.float32]) -> NDArray[np.float32]:
        if not self._sequences:
            return errors
        mixed = _WEIGHT_OF_WORST * np.abs(errors).max(1) + (1 - _WEIGHT_OF_WORST) * np.abs(errors).mean(1)
        return np.broadcast_to(mixed[:, None], errors.shape)

    def _unbroken(self, numbers: Numbers, offsets: Numbers) -> tuple[Numbers, NDArray[np.bool_]]:
        """The rows at these offsets, up to the first that the episode lacks."""
        if len(offsets) == 1:
            return numbers[:, None], np.ones((len(numbers), 1), bool)
        rows, exists = self._timeline.around(numbers, offsets)
        return rows, np.logical_and.accumulate(exists, 1)

    def _lead_in(self, starts: Numbers) -> tuple[Numbers, Tree]:
        """The rows of the burn-in and then the sequence's first, and what a model needs to begin there."""
        if "state" not in self.buffer.layout and self._initial_state is None:
            raise PipelineError("sequences are for a recurrent model, but the replay's steps have no `state`")
        before = self._timeline.steps_before(starts)[:, None]
        offsets = np.maximum(np.arange(-self.cfg.replay.burn_in, 1), -before)  # an episode's first step repeats
        rows, exists = self._timeline.around(starts, offsets)
        is_first = offsets == -before
        if "first" in self.buffer.layout:  # a piece of a long episode is stored as one, but its memory goes on
            is_first &= self.buffer.read("first", rows) | ~exists
        has_burn_in = exists.all(1) & (is_first[:, 0] | (before[:, 0] >= self.cfg.replay.burn_in))
        state: Any = Stored(("state",), np.where(has_burn_in, rows[:, 0], starts))
        if self._initial_state is not None:
            state = {key: leaf.repeat(len(starts), 0) for key, leaf in self._initial_state.items()}
        return rows, {"state": state, "first": is_first, "has_burn_in": has_burn_in}
