"""The base class of the collector and the evaluator."""

from typing import Any

from ding_like.envs import EnvBatch
from ding_like.errors import PipelineError
from ding_like.framework.middleware.base import BaseMiddleware


class EnvUser(BaseMiddleware):
    """Holds a role's envs, so that the runtime saves and restores them, and closes them at the end."""

    def __init__(self, cfg: Any, envs: EnvBatch, role: str) -> None:
        super().__init__(cfg)
        self._envs = self.expect(envs, EnvBatch, f"the {role}'s envs from make_envs")
        if envs.name != role:
            raise PipelineError(
                f"{type(self).__name__} got the {envs.name}'s envs. make_envs returns (collector_env, evaluator_env)."
            )
        self.holds: list[Any] = [envs]

    def close(self) -> None:
        self._envs.close()
