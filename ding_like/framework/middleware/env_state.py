"""What the collector and the evaluator keep across a resume."""

from collections.abc import Sequence
from typing import Any

from ding_like.envs import EnvBatch
from ding_like.errors import PipelineError
from ding_like.framework import Seat, Snapshot
from ding_like.framework.middleware.base import BaseMiddleware


class KeepsEnvState(BaseMiddleware):
    """Base class for middleware that step envs and can resume.

    After a resume, episodes restart from unused seeds, so the saved state is small and suits any layout.
    """

    _starts = 0
    _state = Snapshot(0, {})

    def __init__(self, cfg: Any, envs: EnvBatch, role: str) -> None:
        super().__init__(cfg)
        self._envs = self.expect(envs, EnvBatch, f"the {role}'s envs from make_envs")
        if envs.name != role:
            raise PipelineError(
                f"{type(self).__name__} got the {envs.name}'s envs. make_envs returns (collector_env, evaluator_env)."
            )

    def state_dict(self) -> Snapshot:
        """Return the same snapshot object until the state changes, so that it is sent only once."""
        attributes, last = self._envs.lasting_attributes, self._state.data
        if last.get("attributes") is not attributes or last["starts"] != self._starts:
            envs = [self._envs.indices.start, self._envs.indices.stop]
            self._state = Snapshot(0, {"starts": self._starts, "envs": envs, "attributes": attributes})
        return self._state

    def load_state_dict(self, state: Snapshot) -> None:
        self._starts = state.data["starts"]
        for name, value in state.data["attributes"].items():
            self._envs.set_attr(name, value)

    def close(self) -> None:
        self._envs.close()

    @property
    def holds(self) -> list[EnvBatch]:
        return [self._envs]

    def split_states(self, saved: Sequence[Snapshot | None], nodes: int) -> list[Snapshot]:
        """Divide the saved states among `nodes` nodes. Each node gets the attributes that its first env had."""
        states = [state.data for state in saved if state is not None]
        starts, total = max(state["starts"] for state in states), max(state["envs"][1] for state in states)
        firsts = [Seat(rank, nodes).share(total).start for rank in range(nodes)]
        found = [next((state for state in states if first in range(*state["envs"])), states[0]) for first in firsts]
        return [Snapshot(0, {**state, "starts": starts}) for state in found]
