"""Games of several agents, on PettingZoo's own base classes."""

import random
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from pettingzoo import AECEnv, ParallelEnv
from torch import nn

from tests.support import short

NAMES = ["cat_0", "cat_1", "cat_2", "mouse"]


class _Chance:
    """Agents are born, die and are cut at random. Cats have a mask in their observation, and the mouse in its info."""

    metadata: ClassVar = {"render_fps": 4}

    def __init__(self, fails=0.0, render_mode=None, mouse_glides=False):
        self.possible_agents, self.fails, self.mouse_glides = list(NAMES), fails, mouse_glides
        self.log = []
        """Each reset's seed, and each step's actions."""

    def observation_space(self, agent):
        seen = Box(-99, 99, (2,))
        return seen if agent == "mouse" else Dict({"seen": seen, "action_mask": Box(0, 1, (3,), np.int8)})

    def action_space(self, agent):
        return Discrete(3) if agent != "mouse" else Box(2, 4, (2,)) if self.mouse_glides else Discrete(4, start=-1)

    def render(self):
        return np.zeros((8, 8, 3), np.uint8)

    def begin(self, seed):
        self.log.append(("reset", seed))
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents = [name for name in NAMES if name == "mouse" or self.rng.random() < 0.5]
        self.unborn = [name for name in NAMES if name not in self.agents]
        self.position, self.masks = self.rng.random(), {}
        self.draw_masks()

    def draw_masks(self):
        for name in NAMES:
            self.masks[name] = self.rng.permutation([1, 0, self.rng.integers(2), *[1] * (name == "mouse")])

    def look(self, agent):
        seen = np.float32([self.position, NAMES.index(agent)])
        return seen if agent == "mouse" else {"seen": seen, "action_mask": np.int8(self.masks[agent])}

    def info(self, agent):
        return {"depth": self.position} | ({"action_mask": self.masks[agent]} if agent == "mouse" else {})

    def move(self, actions, alive):
        """Return the rewards, who is terminated, who is truncated, and who is born."""
        self.log.append(("step", actions))
        if self.rng.random() < self.fails:
            raise OSError("the simulator is gone")
        for agent, action in actions.items():
            assert self.action_space(agent).contains(action)
            assert np.ndim(action) or self.masks[agent][action + (agent == "mouse")]
        self.position = self.rng.random() + sum(np.sum(it) for it in actions.values())
        self.draw_masks()
        fates = {name: self.rng.choice(3, p=[0.8, 0.1, 0.1]) for name in alive}
        born = [self.unborn.pop()] if self.unborn and self.rng.random() < 0.3 else []
        rewards = {name: float(self.rng.integers(-2, 3)) for name in [*alive, *born]}
        return rewards, *([name for name in alive if fates[name] == it] for it in (1, 2)), born


class AtOnce(_Chance, ParallelEnv):
    def reset(self, seed=None, options=None):
        self.begin(seed)
        return {it: self.look(it) for it in self.agents}, {it: self.info(it) for it in self.agents}

    def step(self, actions):
        assert list(actions) == sorted(self.agents)
        rewards, dead, cut, born = self.move(actions, self.agents)
        self.agents = [name for name in self.agents if name not in dead + cut] + born
        each = (self.look, rewards.get, dead.__contains__, cut.__contains__, self.info)
        return tuple({name: fn(name) for name in rewards} for fn in each)


class WithState(AtOnce):
    def state(self):
        return np.float32([self.position, len(self.agents)])


class InTurns(_Chance, AECEnv):
    def reset(self, seed=None, options=None):
        self.begin(seed)
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos, self.agent_selection = {it: self.info(it) for it in self.agents}, self.agents[0]

    def observe(self, agent):
        return self.look(agent)

    def step(self, action):
        if self.terminations[agent := self.agent_selection] or self.truncations[agent]:
            self._was_dead_step(action)
            return
        self._cumulative_rewards[agent] = 0
        self.rewards, dead, cut, born = self.move({agent: action}, self.agents)
        self.agents += born
        self._cumulative_rewards |= dict.fromkeys(born, 0)
        self.terminations, self.truncations = ({it: it in some for it in self.agents} for some in (dead, cut))
        self.infos = {it: self.info(it) for it in self.agents}
        self._accumulate_rewards()
        going_on = [it for it in self.agents if it not in dead + cut] or self.agents
        self.agent_selection = going_on[self.rng.integers(len(going_on))]
        self._deads_step_first()


class Relay(AECEnv):
    """a, b, a, b move, and nothing that they choose matters. Each is paid during the other's turns.

    A time limit shows each agent its first observation again.
    """

    metadata: ClassVar = {}
    PAID = ({}, {"a": 1}, {"b": 2}, {"a": 4, "b": 8})

    def __init__(self, is_cut):
        self.possible_agents, self.is_cut = ["a", "b"], is_cut

    def observation_space(self, agent):
        return Discrete(2)

    def action_space(self, agent):
        return Discrete(2)

    def observe(self, agent):
        return self.moves // 2 % 2

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.moves = ["a", "b"], "a", 0
        self.rewards, self._cumulative_rewards = {"a": 0, "b": 0}, {"a": 0, "b": 0}
        self.terminations, self.truncations = {"a": False, "b": False}, {"a": False, "b": False}
        self.infos = {"a": {}, "b": {}}

    def step(self, action):
        if self.moves == 4:
            self._was_dead_step(action)
            return
        self._cumulative_rewards[self.agent_selection] = 0
        self.rewards = {"a": 0, "b": 0} | self.PAID[self.moves]
        self._accumulate_rewards()
        self.moves += 1
        self.agent_selection = "ab"[self.moves % 2]
        if self.moves == 4:
            (self.truncations if self.is_cut else self.terminations).update(a=True, b=True)


class TwoSteps(gym.Env):
    """The game of Rashid et al. (2018), in which VDN settles for 7 and QMIX finds 8. Each agent gets half."""

    observation_space, action_space = Tuple([Discrete(3)] * 2), Tuple([Discrete(2)] * 2)

    def reset(self, *, seed=None, options=None):
        self.stage = 0
        return (0, 0), {}

    def step(self, actions):
        if is_over := self.stage > 0:
            reward = 7 if self.stage == 1 else [0, 1, 8][sum(actions)]
        else:
            self.stage, reward = 1 + actions[0], 0
        return (self.stage, self.stage), [reward / 2] * 2, is_over, False, {}


class Signal(ParallelEnv):
    """Each agent sees a sign in its first step alone. The team earns 0.5 for each that repeats its own later."""

    metadata: ClassVar = {}

    def __init__(self):
        self.possible_agents, self.spaces = [0, 1], (Discrete(3), Discrete(2))

    def observation_space(self, agent):
        return self.spaces[0]

    def action_space(self, agent):
        return self.spaces[1]

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.signs, self.steps = [0, 1], self.rng.integers(2, size=2), 0
        return dict(enumerate(self.signs)), {0: {}, 1: {}}

    def step(self, actions):
        self.steps += 1
        is_over = self.steps == 3
        reward = is_over * sum(actions[it] == self.signs[it] for it in (0, 1)) / 2
        self.agents = [] if is_over else [0, 1]
        return tuple(dict.fromkeys((0, 1), it) for it in (2, reward, is_over, False, {}))


class Broken(AtOnce):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def step(self, actions):
        obs, rewards, dead, cut, infos = super().step(actions)
        goes_on = "mouse" in actions and "mouse" in self.agents and len(self.agents) > 1
        match self.how if goes_on else "":
            case "vanishes":
                self.agents.remove("mouse")
            case "stays":
                dead["mouse"] = True
            case "unpaid":
                del rewards["mouse"]
            case "blind":
                del obs["mouse"]
            case "shape":
                obs["mouse"] = np.zeros(3)
            case "nan":
                obs["mouse"] = np.full(2, np.nan)
            case "infinite":
                rewards["mouse"] = np.inf
            case "stuck":
                infos["mouse"]["action_mask"] = np.zeros(4)
            case "stranger":
                self.agents.append("mouse_2")
        if self.how == "late" and "mouse" not in rewards:
            rewards["mouse"] = 1
        return obs, rewards, dead, cut, infos


class BrokenTurns(Relay):
    def __init__(self, how):
        super().__init__(False)
        self.how = how

    def step(self, action):
        kept = dict(self._cumulative_rewards)
        if self.how == "lingers" and self.moves == 4:
            return
        super().step(action)
        if self.how == "hoards" and self.moves == 3:
            self._cumulative_rewards["a"] += kept["a"]
        if self.how == "vanishes" and self.moves == 4:
            self.agents = []


def first_legal(obs, action_mask, agent):
    return int(action_mask.argmax()) - (agent == "mouse")


def any_legal(obs, action_mask, agent):
    return random.choice(np.flatnonzero(action_mask).tolist()) - (agent == "mouse")


def illegal(obs, action_mask):
    return int(action_mask.argmin()) - 1


def outside(obs):
    return 9


class Net(nn.Module):
    """For any of these games' policies."""

    def __init__(self, cfg, spaces, peeks=False):
        super().__init__()
        self.key = "seen" if "seen" in spaces.observation.spaces else "observation"
        self.actor, self.critic = nn.Linear(2, int(spaces.action.n)), nn.Linear(2, 1)
        self.peeks = peeks

    def forward(self, obs):
        out = self.actor(obs[self.key] + (obs["team_state"][:, :2] if self.peeks else 0))
        return {"logits": out, "q": out, "value": self.critic(obs["team_state"][:, :2])[:, 0]}


def peeking(cfg, spaces):
    return Net(cfg, spaces, peeks=True)


def config(algo, game, **changes):
    base = short({"mappo": "ppo", "qmix": "dqn"}.get(algo, algo), **changes) | {"algo": algo}
    env_id = game if ":" in game else f"{__name__}:{game}"
    return base | {"env": {"manager": "base"} | changes.get("env", {}) | {"id": env_id}}
