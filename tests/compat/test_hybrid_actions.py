import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from torch import nn

import ding_like
from ding_like import compat
from ding_like.errors import ConfigError
from tests.compat.support import Counting, compiled, train

HYBRID = {
    "policy.action_space": "hybrid",
    "policy.model.action_space": "hybrid",
    "policy.model.action_shape": {"action_type_shape": 3, "action_args_shape": 2},
}
CHOICE, ARGS = Discrete(3), Box(10, 20, (2,))


class Steering(Counting):
    def __init__(self, notes=None, space=None):
        super().__init__(notes=notes)
        self.action_space = space or Tuple([CHOICE, ARGS])


class GymSteering(gym.Env):
    observation_space = Box(0, 1, (2,))

    def __init__(self, space, actions):
        self.action_space, self.actions = space, actions

    def reset(self, seed=None, options=None):
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.actions.append(action)
        return np.zeros(2, np.float32), 1.0, True, False, {}


class FixedSigma(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 6)

    def forward(self, obs, mode):
        logit, mu, value = self.layer(obs).split([3, 2, 1], -1)
        args = {"mu": mu.tanh(), "sigma": torch.full_like(mu, 0.3)}
        return {"logit": {"action_type": logit, "action_args": args}, "value": value}


def test_an_env_gets_di_engines_dict_with_unscaled_arguments():
    notes = {"seeds": [], "actions": []}
    train(compiled("ppo", HYBRID), env=lambda: Steering(notes))
    actions = notes["actions"]
    assert {(it["action_type"].shape, it["action_args"].shape) for it in actions} == {((1,), (2,))}
    assert {it["action_type"].item() for it in actions} == {0, 1, 2}
    assert 1 < max(abs(it["action_args"]).max() for it in actions) < 10
    assert ding_like.load_policy("run").act(Steering().reset()).keys() == {"action_type", "action_args"}


@pytest.mark.parametrize("space", [Tuple([CHOICE, ARGS]), Dict(amount=ARGS, kind=CHOICE)])
def test_a_wrapped_gym_env_gets_actions_of_its_own_space(space):
    actions = []
    env = compat.DingEnvWrapper(GymSteering(space, actions), {"act_scale": True})
    env.reset()
    env.step({"action_type": np.array([2]), "action_args": np.array([-1, 0.5], np.float32)})
    env.step(env.random_action())
    choice, args = actions[0] if isinstance(space, Tuple) else (actions[0]["kind"], actions[0]["amount"])
    assert (choice, args.tolist()) == (2, [10, 17.5])
    assert space.contains(actions[1])


def test_an_own_module_with_a_fixed_sigma_trains_all_its_heads():
    before = (model := FixedSigma()).layer.bias.detach().clone()
    train(compiled("ppo", HYBRID), env=Steering, model=model)
    assert (model.layer.bias != before).all()


@pytest.mark.parametrize(
    ("changes", "space", "message"),
    [
        ({"policy.model.sigma_type": "fixed"}, None, "sigma_type='fixed'. Remove it.*nn.Module of your own"),
        ({"policy.model.action_shape": {"action_type_shape": 2, "action_args_shape": 2}}, None, "action_shape is"),
        ({"policy.model.action_shape": 3}, None, "action_shape is 3"),
        ({"policy.action_space": "discrete"}, None, "action_space is 'discrete', but the env has Dict"),
        ({}, Discrete(3), "has hybrid actions, but the env has Discrete"),
        ({}, Tuple([CHOICE, ARGS, ARGS]), "one Discrete and one Box.*native PPO"),
    ],
)
def test_a_misfit_is_named(changes, space, message):
    with pytest.raises(ConfigError, match=message):
        train(compiled("ppo", HYBRID | changes), env=lambda: Steering(space=space))
