"""The state of middleware that have `state_dict` and `load_state_dict`, by their names."""

import copy
import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ding_like.errors import PipelineError, UsageError
from ding_like.framework.call_chain import call
from ding_like.framework.tags import Step
from ding_like.values.packing import Journal, Snapshot

logger = logging.getLogger("ding_like")

BY_ENV = "by_env"
States = dict[str, Any]
Changes = list[States]
"""The states that are new, and the entries that journals have gained."""


def apply_changes(states: States, changes: Changes) -> None:
    changed, appended = changes
    states |= changed
    for name, entries in appended.items():
        states[name] += entries


def _in_place_of(step: Step, held: Any) -> Step:
    """A step for an object that `step` holds, so that it is saved as a middleware is."""
    step = copy.copy(step)
    step.fn, step.name = held, type(held).__name__
    return step


class Stateful:
    """Saves and loads the state of middleware, and of the stateful objects that they hold.

    What a middleware holds is loaded before it. A second object with the same name is saved as `name#2`.
    """

    def __init__(self, steps: Iterable[Step]) -> None:
        self.steps: dict[str, Step] = {}
        self._given: dict[str, tuple[Any, int]] = {}
        seen: Counter[str] = Counter()
        for step in steps:
            if bool(step.hook("state_dict")) != bool(step.hook("load_state_dict")):
                raise PipelineError(f"{step.name} needs both state_dict() and load_state_dict(state), or neither")
            for owner in (*(_in_place_of(step, held) for held in step.holds), step):
                is_new = owner is step or not any(owner.fn is it.fn for it in self.steps.values())
                if is_new and owner.hook("state_dict") and owner.hook("load_state_dict"):
                    seen[owner.name] += 1
                    self.steps[owner.name + f"#{seen[owner.name]}" * (seen[owner.name] > 1)] = owner

    def dump(self) -> States:
        return {name: call(step, step.fn.state_dict) for name, step in self.steps.items()}  # type: ignore[attr-defined]

    def changes(self) -> Changes:
        """Return the states as `dump` does, but without the snapshots and journal entries of the previous call."""
        changed, appended = {}, {}
        for name, step in self.steps.items():
            state = call(step, step.fn.state_dict)  # type: ignore[attr-defined]
            before, length = self._given.get(name, (None, 0))
            if type(state) is Journal:
                if state is before:
                    appended[name] = state[length:]
                else:
                    changed[name] = list(state)
                self._given[name] = state, len(state)
            elif state is not before or type(state) is not Snapshot:
                changed[name] = state
                self._given[name] = state, 0
        return [changed, appended]

    def load(self, states: Mapping[str, Any]) -> None:
        self._given = {}
        for name, step in self.steps.items():
            if name in states:
                call(step, step.fn.load_state_dict, states[name])  # type: ignore[attr-defined]

    def deal(self, saved: Sequence[States], nodes: int, role: str) -> list[States]:
        """Divide a role's checkpointed states among the `nodes` nodes that the role has now."""
        names = {name for states in saved for name in states}
        if new := sorted(self.steps.keys() - names) if names else []:
            logger.warning("The checkpoint has no state for %s (%s), which starts afresh.", ", ".join(new), role)
        dealt: list[States] = [{} for _ in range(nodes)]
        for name in names.intersection(self.steps):
            shares = [states.get(name) for states in saved]
            if redeal := self.steps[name].hook("split_states"):
                shares = redeal(shares, nodes)
            elif (by_env := _joined_by_env(shares)) is not None:
                shares = [by_env] * nodes
            elif len(shares) != nodes:
                raise UsageError(
                    f"{name} saved a state on each of {len(shares)} {role} node(s), but this launch has {nodes}. "
                    "Resume with as many as before. A state of the form {'by_env': {index: ...}} suits any number."
                )
            for states, share in zip(dealt, shares, strict=True):
                states[name] = share
        return dealt


def _joined_by_env(shares: list[Any]) -> States | None:
    """The nodes' states as one, if each has only the key `by_env`."""
    if all(type(share) is dict and share.keys() == {BY_ENV} for share in shares):
        return {BY_ENV: {env: state for share in shares for env, state in share[BY_ENV].items()}}
    return None
