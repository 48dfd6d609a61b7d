"""Keeps the log of a collector's envs while they play, and rebuilds their episodes from a saved log."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from ding_like.envs.buffers import fingerprint
from ding_like.envs.episode_log import MOST_CALLS, MOST_STEPS, EpisodeLog, Part, empty_part, older_changes, parts_in
from ding_like.envs.lifecycle import Lifecycle
from ding_like.envs.managers.protocol import Job
from ding_like.envs.own_state import offers_state
from ding_like.envs.restoring import Restoration
from ding_like.errors import PayloadError
from ding_like.values.packing import Journal, clone

logger = logging.getLogger("ding_like")

_MOST_PENDING_STEPS = 4096


class OpenEpisodes:
    def __init__(self, manager: Any, job: Job, lifecycle: Lifecycle, first: Part) -> None:
        """The envs have just been reset, or restored to `first`."""
        self._manager, self._job, self._lifecycle, self._buffers = manager, job, lifecycle, manager.buffers
        self._log = EpisodeLog(first, self._buffers.action)
        self._actions = self._log.actions if job.reports_starts else None
        self._offers_state = job.reports_starts and any(manager.read(offers_state))
        self._has_warned = False

    def note_step(self, step: int) -> None:
        """Call this after each step, with its number."""
        if (actions := self._actions) is not None:
            actions.append(self._buffers.action.tobytes())
            if len(actions) >= _MOST_PENDING_STEPS:  # as in a run that saves nothing
                self.journal(step)

    def note_change(self, step: int, kind: str, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        with suppress(PayloadError):
            self._log.changes.append(clone([step, kind, name, list(args), kwargs]))

    def changes(self, step: int) -> list[list[Any]]:
        return older_changes(parts_in([self.journal(step)])[0]["changes"])

    def journal(self, step: int) -> Journal:
        lifecycle = self._lifecycle
        starts, lifecycle.starts = lifecycle.starts, {}
        if self._offers_state:
            starts |= self._own_states(step)
        return self._log.add(step, fingerprint(self._buffers.now), starts, self._offers_state)

    def restore(
        self, parts: list[Part], changes: list[list[Any]], change: Callable[..., object], timeout: float
    ) -> tuple[Part, list[int]]:
        """Rebuild what can be rebuilt, and start the other envs afresh. Return the new log's first part, and those."""
        job, step, run = self._job, parts[0]["step"], max(part["next_run"] for part in parts)
        if sum(it[:2] == [-1, "call"] for it in parts[0]["changes"]) >= MOST_CALLS:
            logger.warning("Only the last %d of the earlier calls of the envs' methods are made again.", MOST_CALLS)
        restoration = Restoration(self._manager, job, self._lifecycle, parts)
        if job.reports_starts and timeout:
            restoration.run(changes, change, timeout)
        else:
            restoration.failures, restoration.starts = dict.fromkeys(restoration.starts, "are not to be repeated"), {}
            for _, *made in changes:
                change(*made)
        self._lifecycle.starts = {}
        if fresh := [env for env in job.indices if env not in restoration.starts]:
            self._report_restarts(fresh, restoration.failures)
            self._lifecycle.begin(fresh, run, step)
        kept = {"step": step, "actions": restoration.actions, "starts": restoration.starts}
        return empty_part(job.indices, run + bool(fresh), parts[0]["changes"]) | kept, fresh

    def _own_states(self, step: int) -> dict[int, dict[str, Any]]:
        states = {}
        for row, (env, state) in enumerate(zip(self._job.indices, self._manager.dump(), strict=True)):
            if isinstance(state, dict):
                observation = [leaf[row, ...].copy() for leaf in self._buffers.now]
                states[env] = state | self._lifecycle.history(env) | {"step": step, "observation": observation}
            elif state and not self._has_warned:
                self._has_warned = True
                logger.warning("The env's state_dict() cannot be saved, so a resume repeats its actions: %s", state)
        return states

    def _report_restarts(self, envs: Sequence[int], failures: dict[int, str]) -> None:
        unknown = f"have no saved episode, or one of over {MOST_STEPS:,} steps"
        by_reason = defaultdict(list)
        for env in envs:
            by_reason[failures.get(env, unknown if self._job.reports_starts else "are in a vector env")].append(
                str(env)
            )
        listed = [f"{', '.join(some[:16])}{' and more' * (len(some) > 16)} {why}" for why, some in by_reason.items()]
        logger.warning(
            "Some episodes start afresh, so the run will differ from an unbroken one: envs %s.%s",
            "; ".join(listed),
            " Give the env state_dict() and load_state_dict(state) to keep them." * bool(failures),
        )
