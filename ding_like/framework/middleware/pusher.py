"""Fills the replay."""

from typing import Any

from ding_like.data import ReplayBuffer
from ding_like.framework import Role, tag
from ding_like.framework.middleware.stock import Stock


@tag(Role.LEARNER, reads=["trajectories"])
class data_pusher(Stock):
    """Adds each rollout to `buffer`."""

    def __init__(self, cfg: Any, buffer: ReplayBuffer) -> None:
        super().__init__(cfg)
        self._buffer = self._expect(buffer, ReplayBuffer, "a ReplayBuffer")

    def __call__(self, ctx: Any) -> None:
        self._buffer.push(self._tensors(ctx, "trajectories"))

    def _replay(self) -> ReplayBuffer:
        return self._buffer
