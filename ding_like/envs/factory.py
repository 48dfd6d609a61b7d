"""From `env.id` to one env."""

import traceback
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym

from ding_like.config.names import find_callable, import_named
from ding_like.errors import ConfigError

Env = gym.Env[Any, Any]


def make_env(env_id: str | None, kwargs: Mapping[str, Any], env_fn: Callable[..., Env] | None) -> Env:
    """`env_id` is a Gymnasium id, `module:Id` or `module:callable`. `env_fn` takes its place."""
    what = "env_fn" if env_fn else f"env.id {env_id!r}"
    try:
        env = (env_fn or _maker(env_id, what))(**kwargs)
    except (gym.error.UnregisteredEnv, gym.error.DeprecatedEnv, gym.error.DependencyNotInstalled) as error:
        hint = " For a function of your own, write module:callable." if "." in (env_id or "") else ""
        raise ConfigError(f"{what}: {error}{hint}") from None
    except TypeError as error:
        if "unexpected keyword argument" not in str(error) and "required positional argument" not in str(error):
            raise
        raise ConfigError(
            f"{what} does not take env.kwargs {dict(kwargs)}: {str(error).split(' was raised')[0]}"
        ) from None
    if not isinstance(env, gym.Env):
        raise ConfigError(f"{what} gave a {type(env).__name__}, but one gymnasium.Env is needed")
    return env


def _maker(env_id: str | None, what: str) -> Callable[..., Env]:
    if not env_id:
        raise ConfigError("the config needs env.id, such as 'CartPole-v1' or 'module:callable'")
    module_name, _, name = env_id.rpartition(":")
    if module_name:
        module = import_named(module_name, what)
        if hasattr(module, name) or (name.isidentifier() and name not in {spec.name for spec in gym.registry.values()}):
            found: Callable[..., Env] = find_callable(module_name, name, what)
            return found
    try:
        gym.envs.registration.parse_env_id(name)
    except gym.error.Error:
        raise ConfigError(f"{what} is no Gymnasium id, such as 'CartPole-v1', and no 'module:callable'") from None
    return partial(_make_registered, name, what)


def _make_registered(name: str, what: str, /, **kwargs: Any) -> Env:
    try:
        # Gymnasium's checker only warns, once for each env. EnvBatch raises errors instead.
        return gym.make(name, **{"disable_env_checker": True, **kwargs})
    except (ImportError, LookupError, ValueError, AssertionError) as error:
        # In Gymnasium's own envs these mean a retired id or a bad argument. In a user's, they need their traceback.
        deepest = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
        if not deepest.is_relative_to(Path(gym.__file__).parent):
            raise
        raise ConfigError(f"{what} cannot be made with env.kwargs {kwargs}: {error!r}") from None
