"""Fills the replay."""

from typing import Any

from ding_like.config import has_agents
from ding_like.data import NStep, ReplayBuffer, WholeEpisodes
from ding_like.framework import Role, tag
from ding_like.framework.middleware.base import BaseMiddleware


@tag(Role.LEARNER, reads=["trajectories"])
class data_pusher(BaseMiddleware):
    """Adds each rollout to `buffer`, as transitions of `replay.nstep` steps."""

    def __init__(self, cfg: Any, buffer: ReplayBuffer) -> None:
        super().__init__(cfg)
        self._buffer = self.expect(buffer, ReplayBuffer, "a ReplayBuffer")
        self.holds = [buffer]
        self._episodes = WholeEpisodes() if has_agents(cfg) else None
        self._nstep = NStep(cfg.replay.nstep) if cfg.replay.nstep > 1 else None
        if waiting := self._episodes or self._nstep:
            self.state_dict, self.load_state_dict = waiting.state_dict, waiting.load_state_dict

    def setup(self, ctx: Any) -> None:
        self.expect_one_policy(ctx)
        self._buffer.has_pusher = True

    def __call__(self, ctx: Any) -> None:
        rollout, buffer = self.read_tensors(ctx, "trajectories"), self._buffer
        joins_here = self._nstep is not None and not buffer.keeps_order  # or else the buffer's sampler joins the steps
        if self._episodes and (joins_here or buffer.keeps_order):
            parts: Any = self._episodes.add(rollout, self.cfg.replay.nstep if joins_here else None)
        elif self._nstep and joins_here:
            parts = self._nstep.add(rollout)
        else:
            parts = [{key: leaf for key, leaf in rollout.items() if key != "restarted" or not self._episodes}]
        for part in parts:
            buffer.push(part)
