"""From `env.id` to an env."""

import copy
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, load_env_creator, parse_env_id
from gymnasium.vector import VectorEnv

from ding_like.envs.adapters.agent_apis import as_joint_env, is_pettingzoo
from ding_like.envs.adapters.atari import make_game
from ding_like.envs.adapters.env_pool import adapt_pool
from ding_like.envs.adapters.legacy_gym import LegacyEnv, is_legacy, legacy_spec
from ding_like.envs.adapters.tensor_env import TensorEnv, as_tensor_env
from ding_like.envs.adapters.wrappers import take_over_normalizing
from ding_like.envs.agents import Agents
from ding_like.envs.global_generators import same_in_every_process
from ding_like.envs.sharing import give_own_spaces
from ding_like.errors import ConfigError
from ding_like.system.import_by_name import find_callable, import_named

_EXTRAS = {"box2d": "box2d", "mujoco": "mujoco", "opencv": "atari", "namespace ale": "atari", "noframeskip": "atari"}


class InTurn(tuple[Callable[..., Any], ...]):
    """A tuple of env functions that build the envs in turn. Calling it calls the first."""

    def __call__(self, **kwargs: Any) -> Any:
        return self[0](**kwargs)


@dataclass(frozen=True)
class Recipe:
    """`env_id` is a Gymnasium or gym id, `module:Id` or `module:callable`. `source` takes its place."""

    env_id: str | None
    kwargs: dict[str, Any]
    source: Callable[..., Any] | EnvSpec | None = None
    training: bool = True
    takes_over_wrappers: bool = True
    agents: Agents | None = None
    """What the first env has shown of its agents, if it has several."""
    trial_count: int = 2
    """The size of the vector env that is built to read the spaces."""

    def for_env(self, index: int) -> "Recipe":
        return replace(self, source=self.source[index % len(self.source)]) if isinstance(self.source, InTurn) else self

    def make(self) -> Any:
        if isinstance(env := self.make_any(), VectorEnv):
            env.close()
            raise ConfigError(f"{self._what} gave a vector env. Set env.manager to native or auto.")
        return env

    def make_any(self) -> Any:
        """Build a single env, or a vector env if the user's function returns one."""
        with self._explaining():
            source, kwargs = self._resolve(), copy.deepcopy(self.kwargs)
            if not isinstance(source, EnvSpec):
                env = adapt_pool(source(**kwargs), self.training)
            elif source.entry_point is None:
                env = gym.make_vec(source, 1, **kwargs)
            elif _is_atari(source):
                env = make_game(source, kwargs, self.training)
            else:  # Gymnasium's checker only warns, once for each env. We raise errors instead.
                # Each wrapper slows every step, and our envs are always reset first.
                env = gym.make(replace(source, order_enforce=False), **{"disable_env_checker": True, **kwargs})
        if is_pettingzoo(env):
            return as_joint_env(env, self.agents)
        if isinstance(env := as_tensor_env(env, self._builder(source, {})), TensorEnv):
            if isinstance(source, EnvSpec):
                raise ConfigError(
                    f"{self._what} is an env of tensors. Build it in a function with a parameter `num_envs`, and name "
                    "that as module:callable."
                )
            return env
        if is_legacy(env):
            env = LegacyEnv(env)
        elif isinstance(env, gym.Env | VectorEnv):
            give_own_spaces(env)
        else:
            raise ConfigError(
                f"{self._what} gave a {type(env).__name__}, but a Gymnasium, gym or PettingZoo env is needed"
            )
        return env if self.agents is None else as_joint_env(env, self.agents)

    def make_vector(self, count: int) -> Any:
        if isinstance(self.source, InTurn):
            raise ConfigError("a list of env functions is for plain envs, with env.manager base, subprocess or auto")
        with self._explaining():
            build = self._builder(self._resolve(), {"num_envs": count} if self.takes_count() else {}, count)
            env = as_tensor_env(adapt_pool(build(), self.training), build)
        if not isinstance(env, VectorEnv):
            raise ConfigError(
                f"env.manager is native, so {self._what} must give a gymnasium.vector.VectorEnv, "
                f"but it gave a {type(env).__name__}"
            )
        return env

    def import_modules(self) -> None:
        """Import the env's modules early, so that an import does not draw from the first env's random numbers."""
        with suppress(Exception, SystemExit), same_in_every_process():  # building the env will report the failure
            if isinstance(source := self._resolve(), EnvSpec) and isinstance(source.entry_point, str):
                load_env_creator(source.entry_point)

    def take_over_wrappers(self, env: Any) -> tuple[str, ...]:
        return take_over_normalizing(env) if self.takes_over_wrappers else ()

    def has_vector_form(self) -> bool:
        """False for an id without a vector env, and for Atari, whose vector env treats lives, FIRE and rewards
        differently.
        """
        with self._explaining():
            source = self._resolve()
        return not isinstance(source, EnvSpec) or (source.vector_entry_point is not None and not _is_atari(source))

    def may_give_one_env_twice(self) -> bool:
        source = self.for_env(0)._resolve()
        return not isinstance(source, EnvSpec | type)

    def takes_count(self) -> bool:
        """Whether the recipe is a function with a `num_envs` parameter, which makes a vector env of any size."""
        with self._explaining():
            source = self._resolve()
        with suppress(ValueError, TypeError):  # a built-in has no signature
            return not isinstance(source, EnvSpec) and "num_envs" in inspect.signature(source).parameters
        return False

    def sets_count(self) -> bool:
        """Whether `make_vector` gives the size that it is asked for."""
        return isinstance(self._resolve(), EnvSpec) or self.takes_count()

    def portable(self) -> "Recipe":
        """Return a recipe that works in a fresh process, which lacks this script and the envs that it registered."""
        module, _, name = (self.env_id or "").rpartition(":")
        known = module == "__main__" or (not module and (name in gym.registry or "gym" in sys.modules))
        if self.source is not None or not known:
            return self
        with self._explaining():
            source = self._resolve()
        if isinstance(source, EnvSpec) and str(source.entry_point).startswith("__main__:"):
            creator: Any = load_env_creator(str(source.entry_point))
            source = replace(source, entry_point=creator)
        return replace(self, source=source)

    def _builder(self, source: Any, further: dict[str, Any], count: int = 1) -> Callable[[], Any]:
        make = partial(gym.make_vec, source, count) if isinstance(source, EnvSpec) else source
        return lambda: make(**copy.deepcopy(self.kwargs) | further)

    @property
    def _what(self) -> str:
        return f"env.id {self.env_id!r}" if self.env_id else "env_fn"

    def _resolve(self) -> Callable[..., Any] | EnvSpec:
        if self.source is not None:
            return self.source
        if not self.env_id:
            raise ConfigError("the config needs env.id, such as 'CartPole-v1' or 'module:callable'")
        module_name, _, name = self.env_id.rpartition(":")
        if module_name:
            module = import_named(module_name, self._what)
            if hasattr(module, name) or (name.isidentifier() and all(it.name != name for it in gym.registry.values())):
                found: Callable[..., Any] = find_callable(module_name, name, self._what)
                return found
        try:
            namespace, stem, version = parse_env_id(re.sub(r"-V(\d+)$", r"-v\1", name))
        except gym.error.Error:
            raise ConfigError(
                f"{self._what} is no Gymnasium id, such as 'CartPole-v1', and no 'module:callable'"
            ) from None
        if name not in gym.registry and find_spec("ale_py"):
            import_module("ale_py")  # which registers the games
        if alike := [known for known in gym.registry.values() if known.name.lower() == stem.lower()]:
            spelled = [(it.namespace, it.name) for it in alike if str(it.namespace).lower() == str(namespace).lower()]
            namespace, stem = (namespace, stem) if (namespace, stem) in spelled or not spelled else spelled[0]
            name = get_env_id(namespace, stem, version)
        if version is None:
            name = get_env_id(namespace, stem, find_highest_version(namespace, stem))
        return gym.registry.get(name) or legacy_spec(name) or gym.spec(name)  # the last raises, with a suggestion

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (gym.error.UnregisteredEnv, gym.error.DeprecatedEnv, gym.error.DependencyNotInstalled) as error:
            extra = next((extra for word, extra in _EXTRAS.items() if word in str(error).lower()), None)
            hint = " For a function of your own, write module:callable." if "." in (self.env_id or "") else ""
            if re.fullmatch(r"[\w.]+_v\d+", self.env_id or ""):
                hint = f" For a PettingZoo env, write {self.env_id}:parallel_env or {self.env_id}:env."
            if extra and not (extra == "atari" and find_spec("ale_py") and find_spec("cv2")):
                hint = f" Install ding_like's `{extra}` extra: in its clone, pip install '.[{extra}]'"
            raise ConfigError(f"{self._what}: {str(error).rstrip('.')}.{hint}") from None
        except TypeError as error:
            if "unexpected keyword argument" not in str(error) and "required positional argument" not in str(error):
                raise
            raise ConfigError(
                f"{self._what} does not take env.kwargs {self.kwargs}: {str(error).split(' was raised')[0]}"
            ) from None
        except (ImportError, LookupError, ValueError, AssertionError) as error:
            # In Gymnasium's own envs these mean a retired id or a bad argument. In a user's, they need their traceback.
            deepest = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
            if not deepest.is_relative_to(Path(gym.__file__).parent):
                raise
            raise ConfigError(f"{self._what} cannot be made with env.kwargs {self.kwargs}: {error!r}") from None


def _is_atari(spec: EnvSpec) -> bool:
    return str(spec.entry_point).startswith("ale_py.")
