"""The env managers. They only note how to build the envs, which the native managers then step."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from easydict import EasyDict

from ding_like.compat.checking import flattened, values_of
from ding_like.compat.keys import MANAGER
from ding_like.compat.notices import LOADING, NO_VIDEO, notice
from ding_like.errors import ConfigError

_PREFIX = "env.manager."


class BaseEnvManagerV2:
    """An env for each function in `env_fn`, stepped in the node's own process."""

    _kind: ClassVar[str] = "base"

    def __init__(self, env_fn: Sequence[Callable[[], Any]], cfg: Mapping[str, Any] | None = None) -> None:
        if not isinstance(env_fn, list | tuple) or not env_fn or not all(map(callable, env_fn)):
            raise ConfigError("env_fn is a list with a function for each env, such as [lambda: MyEnv(cfg.env)] * 8")
        self.env_fn, self.env_num = list(env_fn), len(env_fn)
        self.first_seed: int | None = None
        self.dynamic_seed = True
        keys = {_PREFIX + name: key for name, key in MANAGER.items()}
        given = values_of(flattened(cfg or {}, _PREFIX), keys)
        named = {key.native: given[name] for name, key in keys.items() if key.native and given[name] is not None}
        self.settings = {"env.manager": self._kind, **named}

    @classmethod
    def default_config(cls) -> EasyDict:
        return EasyDict({name: key.default for name, key in MANAGER.items()})

    def seed(self, seed: int | Sequence[int], dynamic_seed: bool | None = None) -> None:
        """Without `dynamic_seed`, each of a collector's envs plays the same episode again and again."""
        self.first_seed = seed[0] if isinstance(seed, Sequence) else seed
        self.dynamic_seed = dynamic_seed is not False

    def enable_save_replay(self, replay_path: object = None) -> None:
        notice("enable_save_replay", NO_VIDEO)

    def close(self) -> None:
        """Do nothing, since the task has already closed the envs."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"an env manager has no {name} here: only the middleware step its envs. {LOADING}")


class SubprocessEnvManagerV2(BaseEnvManagerV2):
    """An env for each function in `env_fn`, stepped in worker processes."""

    _kind = "subprocess"


def create_env_manager(manager_cfg: Mapping[str, Any], env_fn: Sequence[Callable[[], Any]]) -> BaseEnvManagerV2:
    """Create the env manager that `cfg.env.manager.type` names."""
    kind = SubprocessEnvManagerV2 if "subprocess" in manager_cfg.get("type", "") else BaseEnvManagerV2
    return kind(env_fn, manager_cfg)
