"""Rebuilds open episodes: each env repeats its latest start and its actions since, and must then show what it did."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ding_like.envs.buffers import fingerprint
from ding_like.envs.episode_log import Part
from ding_like.envs.lifecycle import Lifecycle
from ding_like.envs.managers.protocol import Event, Fault, Job, RestoringManager
from ding_like.system.activity import board
from ding_like.system.clock import Deadline

logger = logging.getLogger("ding_like")

_OTHER_START = "gave another first observation from the same random state"
_OTHER_END = "gave another observation after the same actions"


class Restoration:
    """All envs play together, as they did in the run. Each joins at the step of its start."""

    def __init__(self, manager: RestoringManager, job: Job, lifecycle: Lifecycle, parts: list[Part]) -> None:
        self._manager, self._job, self._lifecycle, self._step = manager, job, lifecycle, parts[0]["step"]
        self._columns = {
            env: (part, env - part["envs"][0])
            for part in parts
            for env in part["starts"]
            if env in job.indices and part["step"] == self._step
        }
        self.starts: dict[int, dict[str, Any]] = {env: part["starts"][env] for env, (part, _) in self._columns.items()}
        """Those of the envs that have been restored, once `run` has returned."""
        self.failures: dict[int, str] = {}
        self.actions = np.zeros((0, *manager.buffers.action.shape), manager.buffers.action.dtype)

    def run(self, changes: Sequence[list[Any]], change: Callable[..., object], timeout: float) -> None:
        first = min((start["step"] for start in self.starts.values()), default=self._step)
        self.actions = np.zeros((self._step - first, *self.actions.shape[1:]), self.actions.dtype)
        for env, (part, column) in self._columns.items():
            if count := self._step - self.starts[env]["step"]:
                self.actions[-count:, env - self._job.indices.start] = part["actions"][-count:, column]
        joining, waiting = defaultdict(list), list(changes)[::-1]
        for env, start in self.starts.items():
            joining[start["step"]].append(env)
        self._prepare(first)
        while waiting and waiting[-1][0] < first:
            change(*waiting.pop()[1:])
        deadline = Deadline(timeout)
        for step in range(first, self._step + 1):
            if step > first and any(start["step"] < step for start in self.starts.values()):
                if deadline.passed:
                    late = [env for env, start in self.starts.items() if start["step"] < step]
                    self._give_up(late, f"would take longer than env.restore_timeout ({timeout:g} s) to repeat")
                else:
                    self._manager.buffers.action[:] = self.actions[step - 1 - first]
                    self._take(self._manager.step(), step)
                    board.move()
            envs = [env for env in joining.get(step, ()) if env in self.starts]
            own = [env for env in envs if "state" in self.starts[env]]
            self._join([env for env in envs if env not in own], step)
            while waiting and waiting[-1][0] <= step:
                change(*waiting.pop()[1:])
            self._join(own, step)  # an env's own state already has this step's changes
        now = fingerprint(self._manager.buffers.now)
        for env in list(self.starts):
            part, column = self._columns[env]
            if not _are_equal(now, env - self._job.indices.start, part["now"], column):
                self._give_up([env], _OTHER_END)

    def _prepare(self, step: int) -> None:
        """Give each env the constructor's and the first reset's seeds that it had, and then pause them all."""
        manager, history = self._manager, self._lifecycle.history
        stale = [env for env, start in self.starts.items() if start["built_with"] != history(env)["built_with"]]
        self._take(manager.pause(stale, True), step)
        self._take(manager.start({env: self.starts[env]["built_with"] for env in stale}, step, None), step)
        reseeded = [env for env, it in self.starts.items() if env in stale or it["seed"] != history(env)["seed"]]
        self._take(manager.start({env: self.starts[env]["seed"] for env in reseeded}, step, None), step)
        self._take(manager.pause(self._job.indices, False), step)

    def _join(self, envs: list[int], step: int) -> None:
        if not envs:
            return
        for env in envs:
            self._lifecycle.load_history(env, self.starts[env])
        self._take(self._manager.restore({env: self.starts[env] for env in envs}, step), step)
        now = self._manager.buffers.now
        for env in self.starts.keys() & envs:
            start, row = self.starts[env], env - self._job.indices.start
            if "state" in start:
                for leaf, saved in zip(now, start["observation"], strict=True):
                    leaf[row] = saved
            # Before any action, which a live system would really carry out.
            elif not _are_equal(fingerprint([leaf[row : row + 1] for leaf in now]), 0, start["fingerprint"], 0):
                self._give_up([env], _OTHER_START)

    def _take(self, events: list[Event], step: int) -> None:
        self._lifecycle.finished(events, step)
        if faults := [event for event in events if isinstance(event, Fault)]:
            self._lifecycle.replace([fault.env for fault in faults], step)
            for fault in faults:
                self._give_up([fault.env], fault.reason or "went down with another env")

    def _give_up(self, envs: list[int], reason: str) -> None:
        for env in envs:
            if self.starts.pop(env, None):
                self.failures[env] = reason
        self._take(self._manager.pause(envs, False), self._step)


def _are_equal(these: list[Any], row: int, those: list[Any], other_row: int) -> bool:
    return [leaf[row].tobytes() for leaf in these] == [leaf[other_row].tobytes() for leaf in those]
