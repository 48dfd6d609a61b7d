"""Starts a node's envs from their seeds, and rebuilds those that fail."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from textwrap import shorten
from typing import Any

from ding_like.config.seeds import generator
from ding_like.envs.managers.protocol import Event, Fault, Job, Manager, Start
from ding_like.envs.scores import Episode, Scores
from ding_like.errors import RunError
from ding_like.system.activity import board

logger = logging.getLogger("ding_like")


@dataclass
class _History:
    run: int = 0
    rebuilds: int = 0
    failures: int = 0
    """Since it last finished an episode."""
    seed: int = 0
    built_with: int | None = None
    """The seed of its first start, from which its constructor drew."""


class Lifecycle:
    def __init__(self, manager: Manager, job: Job, seed: int, settings: Any, in_turn: bool) -> None:
        """`settings` is the config's `env`. `in_turn` says that the manager starts its envs one after another."""
        self._in_turn = in_turn
        self._manager, self._job, self._seed, self._max_retry = manager, job, seed, settings.max_retry
        self._histories = {index: _History() for index in job.indices}
        # One for each env, so that no score depends on which envs share a node. An evaluation is scored as a whole.
        self._scores = {index: Scores(settings) for index in job.indices if job.info_keys and job.name == "collector"}
        self._warned: set[str | None] = set()
        self.cap: int | None = None
        self.starts: dict[int, dict[str, Any]] = {}
        """The latest `Start` of each env, with its step and `history`, since this was last emptied."""

    def begin(self, indices: Iterable[int], run: int, step: int) -> None:
        """Reset these envs with seeds that depend only on the run's seed, `run` and their indices."""
        for index in indices:
            self._histories[index].run, self._histories[index].rebuilds = run, 0
        self.rebuild(self._start(list(indices), step), step)

    def finished(self, events: Sequence[Event], step: int) -> list[Episode]:
        """Return the episodes among a step's events, with their scores, and note the starts."""
        episodes = [event for event in events if type(event) is Episode]
        for episode in episodes:
            self._histories[episode.env].failures = 0
        if self._scores:
            episodes = [self._scores[episode.env].completed([episode])[0] for episode in episodes]
        if len(episodes) < len(events):
            self._note_starts(events, step)
        return episodes

    def rebuild(self, events: Sequence[Event], step: int) -> set[int]:
        """Rebuild the envs that failed, and return their indices."""
        rebuilt: set[int] = set()
        while faults := [event for event in events if isinstance(event, Fault)]:
            for fault in faults:
                self._histories[fault.env].rebuilds += 1
                self._histories[fault.env].built_with = None
                if fault.reason:
                    self._count(fault, step)
            if others := shorten(", ".join(str(fault.env) for fault in faults if not fault.reason), 100):
                logger.warning("The %s's envs that went down with it are rebuilt too: %s.", self._job.name, others)
            rebuilt.update(indices := [fault.env for fault in faults])
            events = self._start(indices, step)
        return rebuilt

    def replace(self, indices: Sequence[int], step: int) -> None:
        """Build these envs anew, without counting that as their failure."""
        for index in indices:
            self._histories[index].built_with = None
        self.rebuild(self._start(indices, step), step)

    def history(self, index: int) -> dict[str, Any]:
        return vars(self._histories[index]) | ({"scores": self._scores[index].state_dict()} if self._scores else {})

    def load_history(self, index: int, saved: Mapping[str, Any]) -> None:
        self._histories[index] = _History(**{name: saved[name] for name in vars(_History())})
        if self._scores and "scores" in saved:
            self._scores[index].load_state_dict(saved["scores"])

    def _start(self, indices: Sequence[int], step: int) -> list[Event]:
        seeds = {}
        for index in indices:
            history = self._histories[index]
            purpose = f"{self._job.name} env" + (f", rebuild {history.rebuilds}" if history.rebuilds else "")
            history.seed = seeds[index] = int(generator(self._seed, purpose, index, history.run).integers(2**31))
            history.built_with = history.seed if history.built_with is None else history.built_with
        events = []
        for some in [{it: seeds[it]} for it in seeds] if self._in_turn else [seeds]:
            board.move()  # building many slow envs is no hang
            events += self._manager.start(some, step, self.cap)
        self._note_starts(events, step)
        return events

    def _note_starts(self, events: Sequence[Event], step: int) -> None:
        for start in events:
            if isinstance(start, Start):
                self.starts[start.env] = {**start._asdict(), **self.history(start.env), "step": step}

    def _count(self, fault: Fault, step: int) -> None:
        history, limit = self._histories[fault.env], self._max_retry
        history.failures = failures = history.failures + 1
        what = f"{self._job.where(fault.env, step)}, with the seed {history.seed}, {fault.reason}"
        if failures > limit:
            again = (
                f" It has failed {history.failures} times without finishing an episode, and env.max_retry is {limit}."
            )
            raise RunError(f"{what}.{again if limit else ''}\n{fault.trace}".rstrip())
        trace = f"\n{fault.trace}" if fault.trace and fault.reason not in self._warned else ""
        self._warned.add(fault.reason)
        logger.warning("The %s. It is rebuilt (%d of env.max_retry's %d).%s", what, failures, limit, trace)
