"""An env of several agents as one Gymnasium env, so that every manager steps, rebuilds and restores it as any other."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

from ding_like.envs import contract
from ding_like.envs.actions import action_adapter, action_layout
from ding_like.envs.adapters.legacy_gym import converted_space
from ding_like.envs.agents import ACTS, APPEARED, RETURN, REWARD, TERMINATED, TRUNCATED, Agents
from ding_like.envs.contract import Breach
from ding_like.envs.spaces import MASK, MaskSource, Spaces
from ding_like.errors import ConfigError
from ding_like.values.tree import Tree

FirstLook = dict[Any, tuple[Any, Mapping[str, Any]]]
"""The observation and the info of each agent that acts after a reset."""


class JointEnv(gym.Env[Any, Any]):
    """Its observation and action are those that `envs/agents.py` describes. A subclass speaks the inner env's API."""

    takes_turns = False

    def __init__(self, env: Any, agents: Agents | None) -> None:
        """Without `agents`, it resets the env to find out where the masks are, and whether there is a state."""
        self.env, self.metadata = env, getattr(env, "metadata", {})
        declared = self._declared_spaces()
        self._ids = tuple(declared)
        self._index = {it: agent for agent, it in enumerate(self._ids)}
        own = {str(it): _spaces_of(it, *pair) for it, pair in declared.items()}
        if len(own) < len(declared) or not own:
            raise ConfigError(f"an env needs agents whose names differ as text, but has {list(declared)!r:.200}")
        self.joined_agents = agents = self._examined(own) if agents is None else _confirmed(agents, own)
        joined = agents.joined()
        self.observation_space, self.action_space = joined.observation, joined.action
        self._adapters = tuple(
            (it, action_adapter(it.spaces.action), *action_layout(it.spaces.action)) for it in agents.kinds
        )
        self._blank = tuple(agents.blank().items())
        self._arrays = agents.blank()
        self._info: dict[str, Any] = {}

    def _declared_spaces(self) -> dict[Any, tuple[Any, Any]]:
        """Each agent's observation space and action space."""
        raise NotImplementedError

    def _begin(self, seed: int | None) -> FirstLook:
        raise NotImplementedError

    def _advance(self, actions: list[Any], acting: list[int]) -> None:
        """Step the env, call `_read_state`, and `_report` each agent that acts next or has ended."""
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Tree, dict[str, Any]]:
        self._arrays, self._info = {key: array.copy() for key, array in self._blank}, {}
        self._returns = [0.0] * len(self._ids)
        if not (first := self._begin(seed)):
            raise Breach("it has no agents after reset()")
        self._read_state()
        for it, (obs, info) in first.items():
            self._report(it, obs, self._first_reward(it), False, False, info)
        return self._arrays, self._info

    def step(self, action: Any) -> tuple[Tree, float, bool, bool, dict[str, Any]]:
        status, self._info = self._arrays["status"], {}
        actions: list[Any] = [None] * len(self._ids)
        for kind, adapt, shape, dtype in self._adapters:
            own = adapt(action[kind.columns].reshape(-1, *shape).astype(dtype))
            for agent, chosen in zip(kind.agents, own, strict=True):
                actions[agent] = chosen
        acts, terminated, truncated, _ = status.tolist()
        if any(terminated) or any(truncated):
            self._forget(np.flatnonzero(status[TERMINATED] | status[TRUNCATED]).tolist())
        status[:APPEARED], self._arrays["rewards"][REWARD] = False, 0
        self._advance(actions, [agent for agent, flag in enumerate(acts) if flag])
        return self._arrays, 0.0, not any(status[ACTS].tolist()), False, self._info

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def _first_reward(self, agent_id: Any) -> Any:
        return 0.0

    def _report(self, agent_id: Any, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> None:
        agent, arrays = self._agent(agent_id), self._arrays
        try:
            if type(terminated) is not bool or type(truncated) is not bool:
                terminated = bool(contract.number(terminated, "termination"))
                truncated = bool(contract.number(truncated, "truncation"))
            if not isinstance(reward, float | int):
                reward = contract.number(reward, "reward")
            if obs is not None:
                self._write(agent, obs, info or {}, terminated or truncated)
            elif not terminated:
                raise Breach("it has no observation" + ", which a time limit needs to bootstrap from" * bool(truncated))
        except Breach as breach:
            raise Breach(f"for its agent {agent_id!r}, {breach}") from None
        status, rewards = arrays["status"], arrays["rewards"]
        status[TERMINATED if terminated else TRUNCATED if truncated else ACTS, agent] = status[APPEARED, agent] = True
        self._returns[agent] += float(reward)
        rewards[REWARD, agent], rewards[RETURN, agent] = reward, self._returns[agent]
        if info:  # `env.info_keys` finds a key under the agent's name, or else in the first agent's info that has it
            self._info = {**info, **self._info, str(agent_id): info}

    def _write(self, agent: int, obs: Any, info: Mapping[str, Any], has_ended: bool) -> None:
        kind, row = self.joined_agents.places[agent]
        spaces, arrays = kind.spaces, [self._arrays[key] for key in kind.keys]
        contract.write_observation(arrays, row, spaces, obs)
        if not spaces.mask:
            contract.refuse_late_mask(spaces, info)
            return
        mask = arrays[-1][row]
        if has_ended and spaces.mask == "info" and info.get(MASK) is None:
            mask.fill(False)
        else:
            contract.write_mask(mask, contract.find_mask(spaces, obs, info), spaces)
        if not all(np.logical_or.reduceat(mask, spaces.mask_starts).tolist()):
            if not has_ended:
                raise Breach(f"its {MASK} allows no action, but it has to act")
            mask.fill(True)  # an empty mask only says that it is not the agent's turn. Its value still counts

    def _agent(self, agent_id: Any) -> int:
        if agent_id not in self._index:
            raise Breach(f"its agent {agent_id!r} is not among its possible_agents")
        return self._index[agent_id]

    def _forget(self, agents: list[int]) -> None:
        blank = dict(self._blank)
        for kind, row in (self.joined_agents.places[agent] for agent in agents):
            for key in kind.keys:
                self._arrays[key][row] = blank[key][row]

    def _read_state(self) -> None:
        if self.joined_agents.state is not None:
            contract.write(self._arrays["state"], self._state(), "state()")

    def _state(self) -> Any:
        state = self.env.state()
        is_nested = isinstance(state, Mapping | tuple) and hasattr(self.env, "state_space")
        return gym.spaces.flatten(self.env.state_space, state) if is_nested else state

    def _examined(self, own: dict[str, Spaces]) -> Agents:
        try:
            first = {self._agent(it): look for it, look in self._begin(0).items()}
            state = self._state_space()
            # An agent that waits for its turn may already have its mask.
            infos = self.env.infos if self.takes_turns else {}
            first = {self._agent(it): (None, info) for it, info in infos.items() if info and MASK in info} | first
        except Breach as breach:
            raise ConfigError(f"the env cannot be used, since {breach}") from None
        spaces = {name: replace(it, mask=_mask_source(it, list(own.values()), first)) for name, it in own.items()}
        return Agents(spaces, self.takes_turns, state)

    def _state_space(self) -> gym.spaces.Box | None:
        try:  # a wrapper has the method also where the env keeps a plain value under that name
            has_method = all(callable(getattr(it, "state", None)) for it in (self.env, _core_of(self.env)))
            state = self._state() if has_method else None
        except NotImplementedError:
            return None
        if state is None:
            return None
        shape = contract.numeric(state, "state()").shape
        if isinstance(declared := getattr(self.env, "state_space", None), gym.spaces.Box) and declared.shape == shape:
            return declared
        return gym.spaces.Box(-np.inf, np.inf, shape)


def _core_of(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def _spaces_of(agent_id: Any, observation: Any, action: Any) -> Spaces:
    try:
        return Spaces(converted_space(observation), converted_space(action))
    except ConfigError as error:
        raise ConfigError(f"for the agent {agent_id!r}, {error}") from None


def _confirmed(expected: Agents, own: dict[str, Spaces]) -> Agents:
    if tuple(own) != expected.names or not all(it.fits(expected.spaces[name]) for name, it in own.items()):
        raise ConfigError(f"an env has {Agents(own)}, but the policies were built for {expected}")
    return expected


def _mask_source(spaces: Spaces, every: list[Spaces], first: FirstLook) -> MaskSource:
    """An agent that does not act after the reset is taken to be like those with its spaces, or else like the others."""
    if not spaces.choices:
        return None
    if isinstance(spaces.observation, gym.spaces.Dict) and MASK in spaces.observation.spaces:
        return "obs"
    alike = [look for agent, look in first.items() if every[agent].fits(spaces)]
    if any(isinstance(obs, Mapping) and MASK in obs for obs, _ in alike):
        return "obs"
    return "info" if any(MASK in (info or ()) for _, info in alike or first.values()) else None
