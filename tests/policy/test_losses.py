"""Each algorithm's loss on numbers worked by hand."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch import tensor

from ding_like.learning.distributions import squashed_sample
from tests.pipelines import build_policy
from tests.support import short

START = torch.zeros(())
ROLLOUT = {
    "obs": None,
    "action": torch.zeros(3, dtype=torch.long),
    "logp": tensor([0.25, 0.5, 1 / 3]).log(),  # ratios of 2, 1 and 1.5
    "adv": tensor([7.0, 5.0, 3.0]),  # 1, 0 and -1 once normalised
    "ret": tensor([1.0, 2.0, 6.0]),
}
REPLAYED = {
    "obs": tensor([1.0, 2.0]),
    "action": tensor([[0.5], [-0.5]]),
    "reward": tensor([1.0, 2.0]),
    "next_obs": tensor([4.0, 8.0]),
    "terminated": tensor([False, True]),
}


PULL_BACK = (2 - 1 - math.log(2) - 0.2) / 3
"""Only the ratio of 2 is beyond `learn.max_kl`."""


@pytest.mark.parametrize(
    ("algo", "policy_loss"),
    [("ppo", -(1.2 - 1.5) / 3 + PULL_BACK), ("a2c", 5 * math.log(2)), ("impala", 5 * math.log(2))],
)
def test_the_policy_gradients(algo, policy_loss):
    policy = build_policy(short(algo, learn={"entropy_weight": 0.1}))
    policy.model = lambda obs: {"logits": torch.zeros(3, 2), "value": tensor([1.0, 2.0, 3.0])}
    assert policy.loss(ROLLOUT, START)[0].item() == pytest.approx(policy_loss + 0.5 * 3 - 0.1 * math.log(2))


@pytest.mark.parametrize(("max_kl", "pulls"), [(0.2, True), (None, False)])
def test_ppo_pulls_an_action_back_that_has_lost_nearly_all_its_probability(max_kl, pulls):
    policy = build_policy(short("ppo", learn={"max_kl": max_kl}))
    logits = tensor([[-12.0, 0.0]] * 3, requires_grad=True)
    policy.model = lambda obs: {"logits": logits, "value": ROLLOUT["ret"]}
    (grad,) = torch.autograd.grad(policy.loss(ROLLOUT, START)[0], logits)
    assert grad[:, 0].tolist() == pytest.approx([-pulls / 3] * 3, abs=1e-4)


def test_impala_weights_each_step_by_the_learners_probability_over_the_collectors():
    policy = build_policy(short("impala", learn={"discount": 0.5}))
    steps = {"logits": tensor([[1.0, 3.0]] * 2).log(), "action": tensor([0, 1]), "logp": tensor([0.5, 0.5]).log()}
    steps |= {"reward": tensor([1.0, 4.0]), "value": torch.zeros(2), "next_value": torch.zeros(2)}
    steps |= dict.fromkeys(["terminated", "truncated"], torch.zeros(2, dtype=torch.bool))
    # The ratios are 0.5 and 1.5, and the second is clipped to 1.
    torch.testing.assert_close(policy.estimate_advantages(steps, envs=1), (tensor([0.5 * (1 + 4 / 2), 4]),) * 2)


def test_dqn_with_importance_weights():
    policy = build_policy(short("dqn", learn={"discount": 0.5, "double_q": False}))
    policy.model = lambda obs: {"q": torch.stack([obs, obs * 1.25], -1)}
    policy.stock_target = SimpleNamespace(model=policy.model)
    batch = {**REPLAYED, "action": tensor([0, 1])}
    # The values are 1 and 2.5, and the targets 1 + 5 / 2 and 2. Huber's loss of 2.5 is 2, and that of 0.5 is 0.125.
    assert policy.loss(batch, START)[0].item() == (2 + 0.125) / 2
    loss, measured = policy.loss({**batch, "importance": tensor([0.25, 1.0])}, START)
    assert (loss.item(), measured["td_error"].tolist()) == ((0.5 + 0.125) / 2, [2.5, 0.5])


class Simple:
    """Its actor has a mean of 0 and a deviation of 1. Its critics give `obs + action` and `2 obs`, times `scale`."""

    def __init__(self, scale):
        self.critic = lambda obs, action: [scale * (obs + action[:, 0]), scale * 2 * obs]

    def __call__(self, obs):
        return dict.fromkeys(["mean", "log_std"], torch.zeros(len(obs), 1))


def simple(algo, monkeypatch, noise, **learn):
    policy = build_policy(short(algo, learn={"discount": 0.5, **learn}))
    policy.model, policy.stock_target = Simple(1), SimpleNamespace(model=Simple(2))
    monkeypatch.setattr(torch, "randn_like", lambda like: torch.full_like(like, noise))
    return policy


def test_td3(monkeypatch):
    policy = simple("td3", monkeypatch, noise=10, target_noise=0.2, target_noise_clip=0.5)
    # The next action is 0 + 0.5, so the target's critics give 9 and 16, and the targets are 1 + 9 / 2 and 2.
    # The first critic gives 1.5 and 1.5, and the second 2 and 4.
    assert policy.loss(REPLAYED, START)[0].item() == (4**2 + 0.5**2) / 2 + (3.5**2 + 2**2) / 2
    assert policy.loss({**REPLAYED, "importance": tensor([1, 1])}, START)[1]["td_error"].tolist() == [3.75, 1.25]
    assert policy.actor_loss(REPLAYED, START)[0].item() == -1.5


def test_sac(monkeypatch):
    policy = simple("sac", monkeypatch, noise=math.log(2))
    policy._log_temperature = tensor(math.log(0.5), requires_grad=True)
    # Each action is tanh(log 2) = 0.6. Its log-probability is -0.24023 - 0.91894 - log(1 - 0.36) = -0.71288.
    # The first target is 1 + (2 * 4.6 + 0.5 * 0.71288) / 2 = 5.77822, and the second 2.
    errors = (4.27822**2 + 0.5**2) / 2 + (3.77822**2 + 2**2) / 2
    assert policy.loss(REPLAYED, START)[0].item() == pytest.approx(errors / 2, abs=1e-4)
    loss, measured = policy.actor_loss(REPLAYED, START)
    assert measured["policy_loss"].item() == pytest.approx(-(1.6 + 2.6) / 2 - 0.5 * 0.71288, abs=1e-5)
    assert torch.autograd.grad(loss, policy._log_temperature)[0].item() == pytest.approx(0.71288 + 1, abs=1e-5)


def test_a_saturated_action_keeps_a_finite_probability_and_a_way_back():
    mean = tensor([[30.0]], requires_grad=True)
    action, logp = squashed_sample(mean, torch.zeros(1, 1), torch.zeros(1, 1))
    assert (action.item(), logp.item()) == (1, pytest.approx(60 - math.log(4) - 0.91894, abs=1e-4))
    assert torch.autograd.grad(logp, mean)[0].item() == 2
