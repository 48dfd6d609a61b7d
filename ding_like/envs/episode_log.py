"""What it takes to rebuild a node's open episodes: each env's latest start, and the actions and changes since.

It travels in every reply, so it is a journal. The first entry is a whole *part*, and each later one adds a rollout:

    envs        [start, stop] of the envs' indices
    step        how many steps they have made
    actions     [steps, envs, ...], up to that step
    starts      by env index, a `Start` with its step and the env's history, or the env's own state
    changes     [step, "set_attr" or "call", name, args, kwargs], in order
    now         a fingerprint of the present observations
    next_run    the `run` that no reset has used yet
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ding_like.values.packing import Journal, Snapshot

MOST_STEPS, _MOST_BYTES = 50_000, 2**26
"""The log of a longer episode is dropped."""
MOST_CALLS = 1000
_MOST_ENTRIES, _FEWEST_STEPS = 128, 512
Part = dict[str, Any]


class EpisodeLog:
    def __init__(self, first: Part, like: NDArray[Any]) -> None:
        """`like` has the shape and the dtype of one step's actions."""
        self._journal = Journal([Snapshot(0, first)])
        self._like = like
        self.actions: list[bytes] = []
        self.changes: list[list[Any]] = []

    def add(self, step: int, now: list[NDArray[Any]], starts: dict[int, Any], at_once: bool = False) -> Journal:
        """Add the actions and changes since the last call. The journal is folded when it is long, or `at_once`."""
        journal, entry = self._journal, {"step": step, "now": now}
        if self.actions:
            entry["actions"] = np.ndarray(
                (len(self.actions), *self._like.shape), self._like.dtype, b"".join(self.actions)
            )
            self.actions.clear()
        if starts:
            entry["starts"] = starts
        if self.changes:
            entry["changes"], self.changes = self.changes, []
        journal.append(Snapshot(0, entry))
        first = journal[0].data
        if (
            at_once
            or len(journal) > _MOST_ENTRIES
            or step - first["step"] > max(_FEWEST_STEPS, len(first["actions"]) // 2)
        ):
            self._journal = Journal([Snapshot(0, _folded(journal))])
        return self._journal


def empty_part(envs: range, next_run: int, changes: list[list[Any]]) -> Part:
    blank = {"step": 0, "actions": np.zeros(0), "starts": {}, "now": []}
    return {"envs": [envs.start, envs.stop], "changes": changes, "next_run": next_run, **blank}


def parts_in(states: Sequence[Any]) -> list[Part]:
    """The distinct parts in the nodes' states, by env. A state is a journal, or a dict of the `parts` dealt to it."""
    found = [part for it in states if it for part in (it["parts"] if isinstance(it, dict) else [_folded(it)])]
    return sorted({part["envs"][0]: part for part in found}.values(), key=lambda part: part["envs"])


def older_changes(changes: Sequence[list[Any]]) -> list[list[Any]]:
    """The changes as if made before the first step: each attribute's last value, and the latest calls."""
    last = {name: place for place, (_, kind, name, *_) in enumerate(changes) if kind == "set_attr"}
    calls = [place for place, change in enumerate(changes) if change[1] == "call"]
    return [[-1, *changes[place][1:]] for place in sorted([*last.values(), *calls[-MOST_CALLS:]])]


def _folded(journal: Sequence[Snapshot]) -> Part:
    entries = [entry.data for entry in journal]
    part: Part = entries[0] | {name: entries[-1][name] for name in ("step", "now")}
    actions = [entry["actions"] for entry in entries if len(entry.get("actions", ()))]
    longest = min(MOST_STEPS, _MOST_BYTES // actions[0][0].nbytes) if actions else MOST_STEPS
    starts = {env: start for entry in entries for env, start in entry.get("starts", {}).items()}
    part["starts"] = {env: start for env, start in starts.items() if part["step"] - start["step"] <= longest}
    oldest = min((start["step"] for start in part["starts"].values()), default=part["step"])
    if actions:
        joined = np.concatenate(actions)
        part["actions"] = joined[len(joined) - (part["step"] - oldest) :]
    changes = [change for entry in entries for change in entry.get("changes", ())]
    part["changes"] = older_changes([it for it in changes if it[0] < oldest]) + [
        it for it in changes if it[0] >= oldest
    ]
    return part
