"""Fills the replay."""

from typing import Any

from ding_like.data import NStep, ReplayBuffer
from ding_like.framework import Role, tag
from ding_like.framework.middleware.base import BaseMiddleware


@tag(Role.LEARNER, reads=["trajectories"])
class data_pusher(BaseMiddleware):
    """Adds each rollout to `buffer`, as transitions of `replay.nstep` steps."""

    def __init__(self, cfg: Any, buffer: ReplayBuffer) -> None:
        super().__init__(cfg)
        self._buffer = self.expect(buffer, ReplayBuffer, "a ReplayBuffer")
        self.holds = [buffer]
        self._nstep = NStep(cfg.replay.nstep) if cfg.replay.nstep > 1 else None
        if self._nstep:
            self.state_dict, self.load_state_dict = self._nstep.state_dict, self._nstep.load_state_dict

    def __call__(self, ctx: Any) -> None:
        rollout = self.read_tensors(ctx, "trajectories")
        if self._nstep is None or self._buffer.keeps_order:  # its sampler joins the steps
            self._buffer.push(rollout)
            return
        for transitions in self._nstep.add(rollout):
            self._buffer.push(transitions)
