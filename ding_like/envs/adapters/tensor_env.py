"""Batched envs that take and give tensors, under each library's convention, as one kind of env."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Dict
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from ding_like.envs import contract
from ding_like.envs.attributes import call_attribute, get_attribute, has_attribute
from ding_like.errors import ConfigError
from ding_like.values import tensors
from ding_like.values.tree import map_leaves

_ACTOR_GROUPS, _PRIVILEGED_GROUPS = ("policy", "actor"), {"critic", "teacher", "privileged"}
"""Isaac Lab and rsl_rl give groups of observations. A deployed policy has only the actor's."""
_FINAL_KEYS = ("final_obs", "final_observation")


class TensorStep(NamedTuple):
    """Its tensors may be the env's own, which the next step overwrites."""

    next_obs: Any
    """Where an episode has ended, its final observation."""
    reward: Any
    terminated: Any
    truncated: Any
    valid: Any
    """False for a step that only reset its env."""
    info: Mapping[str, Any]


def as_tensor_env(env: Any, build: Callable[[], Any]) -> Any:
    """Wrap a batched env that has a `device` and gives tensors. Any other is returned as it is."""
    if not (has_attribute(env, "num_envs") and has_attribute(env, "device")):
        return env
    if not (_is_of_rsl_rl(env) or has_attribute(env, "single_action_space")):
        return env
    first = _plain(env.get_observations() if _is_of_rsl_rl(env) else contract.reset_result(env.reset())[0])
    return TensorEnv(env, first, build) if tensors.is_tensor(_first_leaf(first)) else env


class TensorEnv(VectorEnv[Any, Any, Any]):
    """`advance` and `obs` stay on the env's device, and read nothing back from it.

    `reset` and `step` are Gymnasium's, with arrays, for evaluation and for whatever else works on the host.
    """

    obs: Any
    _ended: Any
    _none: Any

    def __init__(self, env: Any, first: Any, build: Callable[[], Any]) -> None:
        self.env, self._build = env, build
        self.num_envs, self.device = get_attribute(env, "num_envs"), _first_leaf(first).device
        self._is_of_rsl_rl = _is_of_rsl_rl(env)
        self._group = _actor_group(first)
        self._mode = AutoresetMode.SAME_STEP if self._is_of_rsl_rl else _autoreset_mode(env)
        self.metadata = {**getattr(env, "metadata", {}), "autoreset_mode": self._mode}
        self.render_mode = getattr(env, "render_mode", None)
        if self._is_of_rsl_rl:
            observation, action = _space_of(first), Box(-np.inf, np.inf, (env.num_actions,))
        else:
            observation, action = (get_attribute(env, f"single_{it}_space") for it in ("observation", "action"))
        self.single_observation_space = observation[self._group] if self._group else observation
        self.single_action_space = action
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(action, self.num_envs)
        self._begin(first)

    def advance(self, action: Any) -> TensorStep:
        if self._is_of_rsl_rl:
            obs, reward, done, info = self.env.step(action)
            done = self._flags(done, "dones")
            truncated = done & self._flags(info.get("time_outs", self._none), "time_outs")
            terminated = done & ~truncated
        else:
            obs, reward, terminated, truncated, info = contract.step_result(self.env.step(action))
            terminated, truncated = self._flags(terminated, "terminated"), self._flags(truncated, "truncated")
        before, self.obs, reward = self.obs, self._own(obs), self._checked(reward, "reward")
        if self._mode is AutoresetMode.NEXT_STEP:
            valid, self._ended = ~self._ended, (terminated | truncated) & ~self._ended
            return TensorStep(self.obs, reward.where(valid, 0), terminated & valid, truncated | ~valid, valid, info)
        # Without a final observation, a time limit bootstraps from the one before the step, as in rsl_rl.
        final = next((self._seen(info[key]) for key in _FINAL_KEYS if info.get(key) is not None), before)
        next_obs = _where(terminated | truncated, final, self.obs)
        return TensorStep(next_obs, reward, terminated, truncated, ~self._none, info)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        info: dict[str, Any] = {}
        if not self._is_of_rsl_rl:
            obs, info = contract.reset_result(self.env.reset(seed=seed))
        else:
            if hasattr(self.env, "reset"):
                self.env.reset()
            else:  # its interface has no other way to begin new episodes
                self.close_extras()
                self.env = self._build()
            obs = self.env.get_observations()
        self._begin(obs)
        return _on_host(self.obs), _on_host(_without_finals(info))

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        step = self.advance(map_leaves(lambda it: tensors.torch_module().as_tensor(it, device=self.device), actions))
        info = _without_finals(step.info)
        if self._mode is AutoresetMode.SAME_STEP:
            info["final_obs"] = step.next_obs
        return _on_host((self.obs, step.reward, step.terminated, step.truncated, info))  # type: ignore[no-any-return]

    def render(self) -> Any:
        """The first copy's picture."""
        frames = _on_host(self.env.render())
        return frames[0] if np.ndim(frames) == 4 else frames

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """One result for the whole batch. ManiSkill's own `call` cannot read an attribute."""
        return [call_attribute(self, name, args, kwargs)]

    def close_extras(self, **kwargs: Any) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def _begin(self, obs: Any) -> None:
        torch = tensors.torch_module()
        self.obs = self._own(obs)
        self._ended = self._none = torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)

    def _seen(self, obs: Any) -> Any:
        obs = _plain(obs)
        return obs[self._group] if self._group else obs

    def _own(self, obs: Any) -> Any:
        return map_leaves(lambda leaf: leaf.detach().clone(), self._seen(obs))

    def _flags(self, value: Any, name: str) -> Any:
        return self._checked(value, name).bool()

    def _checked(self, value: Any, name: str) -> Any:
        if not tensors.is_tensor(value) or value.shape != (self.num_envs,):
            raise contract.Breach(f"its {name} must be a tensor of [{self.num_envs}], not {tensors.shapes_of([value])}")
        return value.detach()


def _is_of_rsl_rl(env: Any) -> bool:
    return hasattr(env, "get_observations") and hasattr(env, "num_actions")


def _actor_group(obs: Any) -> str | None:
    names = obs.keys() if isinstance(obs, dict) else set()
    if (found := next((name for name in _ACTOR_GROUPS if name in names), None)) or not names & _PRIVILEGED_GROUPS:
        return found
    raise ConfigError(f"the env's observation has the groups {list(names)}. Name the one to act on 'policy'.")


def _autoreset_mode(env: Any) -> AutoresetMode:
    """It is never guessed: the wrong one would join episodes, or drop steps, without a sign."""
    mode = getattr(env, "metadata", {}).get("autoreset_mode")
    if has_attribute(env, "auto_reset"):  # ManiSkill's vector wrapper
        mode = AutoresetMode.SAME_STEP if get_attribute(env, "auto_reset") else None
    elif mode is None and has_attribute(env, "is_vector_env"):  # Isaac Lab and mjlab
        mode = AutoresetMode.SAME_STEP
    if mode is None or AutoresetMode(mode) is AutoresetMode.DISABLED:
        raise ConfigError(
            "an env of tensors must reset its copies itself, and say when: set its metadata['autoreset_mode'] to "
            "SAME_STEP or NEXT_STEP. Wrap a ManiSkill env in ManiSkillVectorEnv."
        )
    return AutoresetMode(mode)


def _plain(obs: Any) -> Any:
    """A TensorDict as dicts."""
    return {key: _plain(it) for key, it in obs.items()} if hasattr(obs, "items") else obs


def _first_leaf(tree: Any) -> Any:
    if isinstance(tree, dict | tuple) and tree:
        return _first_leaf(next(iter(tree.values() if isinstance(tree, dict) else tree)))
    return tree


def _space_of(obs: Any) -> Any:
    if isinstance(obs, dict):
        return Dict({key: _space_of(it) for key, it in obs.items()})
    if obs.dtype is tensors.torch_module().uint8:
        return Box(0, 255, tuple(obs.shape[1:]), np.uint8)
    return Box(-np.inf, np.inf, tuple(obs.shape[1:]))


def _where(rows: Any, these: Any, others: Any) -> Any:
    if isinstance(others, dict):
        return {key: _where(rows, these[key], it) for key, it in others.items()}
    if isinstance(others, tuple):
        return tuple(_where(rows, *pair) for pair in zip(these, others, strict=True))
    if not tensors.is_tensor(these) or these.shape != others.shape:
        wanted, given = tensors.shapes_of([others]), tensors.shapes_of([these])
        raise contract.Breach(f"its final observation must have a row for every env, as {wanted}, but is {given}")
    return these.detach().where(rows.view(-1, *[1] * (others.dim() - 1)), others)


def _without_finals(info: Mapping[str, Any]) -> dict[str, Any]:
    return {key: it for key, it in info.items() if key.lstrip("_") not in _FINAL_KEYS}


def _on_host(tree: Any) -> Any:
    return map_leaves(lambda leaf: tensors.as_array(leaf) if tensors.is_tensor(leaf) else leaf, tree)
