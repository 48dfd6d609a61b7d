"""Dict and Tuple actions reach the env as its space says, under a mask on any part."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Text, Tuple

import ding_like
from ding_like.envs import Spaces
from ding_like.envs.actions import action_adapter, batch_adapter
from ding_like.envs.contract import Breach, write_mask
from ding_like.errors import ConfigError
from ding_like.example.envs.orders import Orders
from ding_like.learning import distribution_for
from tests.pipelines import train
from tests.support import short

ACTION = Dict(amount=Box(10, 20, (2,)), choice=Tuple([Discrete(3, start=5), MultiBinary(2)]))
SPACES = Spaces(Discrete(2), ACTION, mask="info")


def test_a_row_has_the_discrete_components_first():
    rows = np.array([[2, 0, 1, -1, 0.5]], np.float32)
    (one,), batch = action_adapter(ACTION)(rows), batch_adapter(ACTION)(rows)
    assert ACTION.contains(one)
    assert (one["amount"].tolist(), one["choice"][0], one["choice"][1].tolist()) == ([10, 17.5], 7, [0, 1])
    assert gym.vector.utils.batch_space(ACTION, 1).contains(batch)


def test_the_learner_scores_an_action_as_it_was_drawn():
    actions, rng = distribution_for(SPACES), np.random.default_rng(0)
    out = {name: rng.standard_normal((50, *shape), np.float32) for name, shape in actions.outputs.items()}
    action, logp = actions.sample(out, actions.noise(rng, 50))
    out, action = {name: torch.from_numpy(it) for name, it in out.items()}, torch.from_numpy(action)
    parts = [torch.distributions.Categorical(logits=it) for it in out["logits"].split([3, 2, 2], 1)]
    normal = torch.distributions.Normal(out["mean"], out["log_std"].exp())
    wanted = sum(it.log_prob(action[:, n]) for n, it in enumerate(parts)) + normal.log_prob(action[:, 3:]).sum(1)
    entropy = (sum(it.entropy() for it in parts) + normal.entropy().sum(1)).mean()
    torch.testing.assert_close((torch.from_numpy(logp), *actions.score(out, action)), (wanted, wanted, entropy))


@pytest.mark.parametrize(
    "mask",
    [
        {"choice": ([0, 1, 1], None)},
        {"amount": None, "choice": [np.array([False, True, True]), np.ones(4)]},
        {"choice": [0, 1, 1, 1, 1, 1, 1]},
        np.array([0, 1, 1, 1, 1, 1, 1]),
    ],
)
def test_each_way_to_write_a_mask(mask):
    write_mask(flat := np.zeros(7, bool), mask, SPACES)
    assert flat.tolist() == [False] + [True] * 6


@pytest.mark.parametrize(
    ("mask", "message"), [({"chioce": [1]}, "has the key 'chioce'"), ({"amount": [1, 1]}, "only discrete actions")]
)
def test_a_wrong_mask_is_named(mask, message):
    with pytest.raises(Breach, match=message):
        write_mask(np.zeros(7, bool), mask, SPACES)


def test_a_part_that_is_not_supported_is_named():
    with pytest.raises(ConfigError, match=r"the action\['note'\].*ActionWrapper"):
        Spaces(Discrete(2), Dict(note=Text(3), choice=Discrete(2)))


class MaskInObs(gym.Wrapper):
    def __init__(self):
        super().__init__(Orders())
        self.observation_space = Dict({**self.env.observation_space, "action_mask": Dict(supplier=MultiBinary(3))})

    def reset(self, **kwargs):
        obs, info = self.env.reset(**kwargs)
        return obs | info, {}

    def step(self, action):
        obs, *outcome, info = self.env.step(action)
        return obs | info, *outcome, {}


@pytest.mark.slow
def test_every_manager_and_either_place_of_the_mask():
    def run(env_fn, manager):
        return train(short("ppo", max_env_step=256, env={"manager": manager, "max_retry": 0}), env_fn=env_fn)

    plain = [run(Orders, "base"), run(Orders, "subprocess"), in_obs := run(MaskInObs, "base")]
    assert len({it["weights_sha256"] for it in plain}) == 1
    vectors = [
        run(lambda num_envs, kind=it: gym.vector.SyncVectorEnv([kind] * num_envs), "native")
        for it in (Orders, MaskInObs)
    ]
    assert vectors[0]["weights_sha256"] == vectors[1]["weights_sha256"]
    ding_like.load_policy(in_obs["run_dir"]).export("policy.onnx")  # which compares it with the policy
