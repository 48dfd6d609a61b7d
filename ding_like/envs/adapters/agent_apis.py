"""PettingZoo's two APIs, and Gymnasium envs with a tuple of agents. They are known by their attributes."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np

from ding_like.envs import contract
from ding_like.envs.adapters.joint_env import FirstLook, JointEnv
from ding_like.envs.agents import APPEARED, TERMINATED, TRUNCATED, Agents
from ding_like.envs.contract import Breach
from ding_like.envs.spaces import MASK
from ding_like.errors import ConfigError

_STEP_RESULTS = ("observations", "rewards", "terminations", "truncations", "infos")
_HIDDEN_LIMITS = {"lbforaging": "_max_episode_steps", "rware": "max_steps"}
"""These packages report their time limit as a termination. This attribute of the env holds the limit."""


def is_pettingzoo(env: Any) -> bool:
    if isinstance(env, type | gym.vector.VectorEnv):
        return False
    has_agents = not isinstance(env, gym.Env) and hasattr(env, "possible_agents")
    return has_agents or callable(getattr(env, "action_space", None))


def has_tuple_of_agents(env: Any) -> bool:
    """Whether a Gymnasium env gives a reward for each part of its spaces. This steps it, so pass a throwaway env."""
    spaces: Any = [getattr(env, name, None) for name in ("observation_space", "action_space")]
    if not (isinstance(env, gym.Env) and all(isinstance(it, gym.spaces.Tuple) for it in spaces)):
        return False
    if (count := len(spaces[0])) == len(spaces[1]):
        with suppress(Exception):  # the run will report an env that fails
            env.reset(seed=0)
            env.action_space.seed(0)
            reward: Any = env.step(env.action_space.sample())[1]
            return bool(np.shape(reward) == (count,))
        return getattr(env.unwrapped, "n_agents", None) == count
    return False


def as_joint_env(env: Any, agents: Agents | None) -> JointEnv:
    if not is_pettingzoo(env):
        return _TupleOfAgents(env, agents)
    return (_InTurns if hasattr(type(env), "last") else _AllAtOnce)(env, agents)


class _PettingZoo(JointEnv):
    def _declared_spaces(self) -> dict[Any, tuple[Any, Any]]:
        env = self.env
        if not (hasattr(env, "possible_agents") and callable(getattr(env, "observation_space", None))):
            raise ConfigError(
                "a PettingZoo env needs `possible_agents`, and the methods observation_space(agent) and "
                "action_space(agent), since the policies are built before the first step"
            )
        return {it: (env.observation_space(it), env.action_space(it)) for it in env.possible_agents}


class _AllAtOnce(_PettingZoo):
    def _begin(self, seed: int | None) -> FirstLook:
        result = self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and all(isinstance(it, Mapping) for it in result)):
            raise ConfigError("a parallel env's reset() must return (observations, infos), each a dict by agent")
        return {it: (result[0].get(it), result[1].get(it)) for it in self.env.agents}

    def _advance(self, actions: list[Any], acting: list[int]) -> None:
        given = {self._ids[agent]: actions[agent] for agent in acting}
        acted, result = list(given), self.env.step(given)
        if not (isinstance(result, tuple) and len(result) == 5 and all(isinstance(it, Mapping) for it in result)):
            raise ConfigError(f"a parallel env's step() must return ({', '.join(_STEP_RESULTS)}), each a dict by agent")
        obs, rewards, terminations, truncations, infos = result
        self._read_state()
        for it in acted:
            if not (it in rewards and it in terminations and it in truncations):
                lacking = next(name for name, part in zip(_STEP_RESULTS, result, strict=True) if it not in part)
                raise Breach(f"its agent {it!r} has acted, but is missing from the {lacking} that step() returned")
        listed = list(self.env.agents)
        present = acted if listed == acted else list(dict.fromkeys([*acted, *listed]))
        ended = [it for it in present if terminations.get(it) or truncations.get(it)]
        if ended or listed != acted or len(rewards) != len(acted):
            _check_presence(present, listed, ended, rewards)
        for it in present:
            flags = terminations.get(it, False), truncations.get(it, False)
            self._report(it, obs.get(it), rewards.get(it, 0.0), *flags, infos.get(it))


def _check_presence(present: list[Any], listed: list[Any], ended: list[Any], rewards: Mapping[Any, Any]) -> None:
    for it in present:
        if it not in listed and it not in ended:
            raise Breach(f"its agent {it!r} has left env.agents, but is neither terminated nor truncated")
        if it in listed and it in ended and len(ended) < len(present):
            raise Breach(f"its agent {it!r} is terminated or truncated, but is still in env.agents")
    for it, reward in rewards.items():
        if it not in present and reward:
            raise Breach(
                f"it gives the reward {reward} to {it!r}, which has not acted and is not in env.agents. "
                "Keep an agent in the episode until its last reward."
            )


class _InTurns(_PettingZoo):
    """A step is one agent's move, followed by the empty steps of the agents that have ended."""

    takes_turns = True

    def _begin(self, seed: int | None) -> FirstLook:
        self.env.reset(seed=seed)
        self._earned = [0.0] * len(self._ids)
        """The sum of each agent's `env.rewards` since its last turn."""
        if not self.env.agents:
            return {}
        self._add_rewards()
        obs, *_, info = self.env.last()
        return {self.env.agent_selection: (obs, info)}

    def _first_reward(self, agent_id: Any) -> Any:
        return self._checked(agent_id, self.env.last(False)[1])

    def _advance(self, actions: list[Any], acting: list[int]) -> None:
        env, status = self.env, self._arrays["status"]
        before = list(env.agents)
        env.step(actions[acting[0]])
        self._read_state()
        while listed := env.agents:
            self._add_rewards()
            agent = self._agent(it := env.agent_selection)
            if status[TERMINATED, agent] or status[TRUNCATED, agent] or it not in listed:
                raise Breach(f"its agent {it!r} has ended, but is selected again. Its step(None) must remove it.")
            obs, reward, terminated, truncated, info = env.last()
            self._report(it, obs, self._checked(it, reward), terminated, truncated, info)
            if not (terminated or truncated):
                break
            env.step(None)
        for it in before if listed != before else ():
            if it not in listed and not status[TERMINATED:APPEARED, self._agent(it)].any():
                raise Breach(
                    f"its agent {it!r} has left env.agents without a last turn, so its last reward would be lost. "
                    "An agent that has ended stays listed until its step(None)."
                )

    def _add_rewards(self) -> None:
        for it, reward in self.env.rewards.items():
            if reward:
                self._earned[self._agent(it)] += contract.number(reward, f"reward for {it!r}")

    def _checked(self, agent_id: Any, reward: Any) -> Any:
        agent = self._agent(agent_id)
        earned, self._earned[agent] = self._earned[agent], 0.0
        if reward != earned and math.isfinite(given := contract.number(reward, f"reward for {agent_id!r}")):
            if math.isclose(given, earned, rel_tol=1e-4, abs_tol=1e-4):
                return given
            raise Breach(
                f"its last() gives {agent_id!r} the reward {reward}, but env.rewards has given it {earned} since its "
                "last turn. In step(), set _cumulative_rewards[agent] = 0 for the agent that moves, set all of "
                "self.rewards, and then call _accumulate_rewards()."
            )
        return reward


class _TupleOfAgents(JointEnv):
    """The flags, and the values in `info`, hold for all agents. The flags and a mask may be a list with each one's."""

    def _declared_spaces(self) -> dict[Any, tuple[Any, Any]]:
        pairs = zip(self.env.observation_space, self.env.action_space, strict=True)
        return {f"agent_{place}": pair for place, pair in enumerate(pairs)}

    def _begin(self, seed: int | None) -> FirstLook:
        core, self._steps = self.env.unwrapped, 0
        package = type(core).__module__.partition(".")[0]
        # Its reset avoids the places where the last episode ended, so a resume could not repeat it.
        for player in core.players if package == "lbforaging" else ():
            player.position = None
        obs, info = contract.reset_result(self.env.reset(seed=seed))
        self._limit = getattr(core, _HIDDEN_LIMITS.get(package, ""), None)
        return dict(zip(self._ids, zip(self._each(obs, "observation"), self._infos(info), strict=True), strict=True))

    def _advance(self, actions: list[Any], acting: list[int]) -> None:
        obs, reward, terminated, truncated, info = contract.step_result(self.env.step(tuple(actions)))
        self._steps += 1
        self._read_state()
        if self._steps == self._limit:
            terminated, truncated = False, True
        flags = [[it] * len(actions) if np.ndim(it) == 0 else self._each(it, "flags") for it in (terminated, truncated)]
        parts = self._each(obs, "observation"), self._each(reward, "reward"), *flags, self._infos(info)
        for agent in acting:
            self._report(self._ids[agent], *(part[agent] for part in parts))

    def _infos(self, info: Any) -> list[Any]:
        if MASK not in info:
            return [info] * len(self._ids)
        return [{**info, MASK: own} for own in self._each(info[MASK], MASK)]

    def _each(self, values: Any, name: str) -> Any:
        if not hasattr(values, "__len__") or len(values) != len(self._ids):
            raise Breach(f"its {name} must have an entry for each of its {len(self._ids)} agents, not {values!r:.80}")
        return values
