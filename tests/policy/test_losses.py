"""Each algorithm's loss on numbers worked by hand."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn, tensor

from ding_like.learning import BatchRenorm, Noisy, projected, quantile_huber, squashed_sample, training_rows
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


def test_the_quantile_huber_loss_and_its_slope():
    quantiles = tensor([[[0.0, 2.0]]], requires_grad=True)  # at the levels 1/4 and 3/4
    # The gaps from 0 are 0.5 and 4, with Huber losses of 0.125 and 3.5. Those from 2 are -1.5 and 2, with 1 and 1.5.
    loss = quantile_huber(quantiles, tensor([[0.5, 4.0]]))
    assert loss.tolist() == [((0.125 + 3.5) / 4 + 1 / 4 + 1.5 * 3 / 4) / 4]
    assert torch.autograd.grad(loss, quantiles)[0].tolist() == [[[-(0.5 + 1) / 4 / 4, (1 / 4 - 3 / 4) / 4]]]


@pytest.mark.parametrize(("double_q", "loss"), [(False, 1.5 / 4 + 1.5 / 4), (True, 0.125 / 4 + 3 / 4)])
def test_qrdqn(double_q, loss):
    def network(*by_action):
        return lambda obs: {"quantiles": (quantiles := tensor([by_action])), "q": quantiles.mean(-1)}

    policy = build_policy(short("qrdqn", model={"quantiles": 2}, learn={"discount": 0.5, "double_q": double_q}))
    policy.model, delayed = network([1.0, 5.0], [0.0, 0.0]), network([1.0, 1.0], [4.0, 4.0])
    policy.stock_target = SimpleNamespace(model=delayed)
    batch = {name: it[:1] for name, it in REPLAYED.items()} | {"action": tensor([0])}
    # The target network's choice gives targets of 3, two away from both quantiles. The model's own gives 1.5.
    assert policy.loss(batch, START)[0].item() == loss


def test_the_projection_on_the_atoms_0_1_and_2():
    p, returns = tensor([[0.5, 0.25, 0.25]] * 2), tensor([[-3.0, 0.25, 9.0], [1.0, 2.0, 1.5]])
    assert projected(p, returns, 0, 2).tolist() == [[0.5 + 0.1875, 0.0625, 0.25], [0, 0.5 + 0.125, 0.25 + 0.125]]


def test_rainbow():
    def network(*by_action):
        return lambda obs: {"log_p": (p := tensor([by_action] * 2)).log(), "noisy_q": p @ tensor([0.0, 1, 2])}

    model = {"atoms": 3, "lowest_return": 0, "highest_return": 2}
    policy = build_policy(short("rainbow", model=model, learn={"discount": 0.5}, replay={"nstep": 1}))
    policy.model = network([0.5, 0.25, 0.25], [0.25, 0.25, 0.5])
    policy.stock_target = SimpleNamespace(model=network([0.0, 0.0, 1.0], [0.5, 0.5, 0.0]))
    batch = {**REPLAYED, "action": tensor([0, 1]), "importance": tensor([1.0, 0.5])}
    # The model chooses action 1, whose returns 0 and 1 become 1 and 1.5. The targets are [0, 3/4, 1/4] and [0, 0, 1].
    loss, measured = policy.loss(batch, START)
    assert measured["td_error"].tolist() == pytest.approx([0.75 * math.log(3), math.log(2)])
    assert loss.item() == pytest.approx((0.75 * math.log(3) + 0.5 * math.log(2)) / 2)


@pytest.mark.parametrize("training", [True, False])
def test_a_noisy_layer(training, monkeypatch):
    layer = Noisy(1, 1, sigma=0.5).train(training)
    layer.mean.weight.data.fill_(1), layer.mean.bias.data.fill_(10)
    monkeypatch.setattr(torch, "randn", lambda *shape, device: tensor([4.0, -9.0]).expand(shape))
    # The input's noise is 2 and the output's -3, so the weight is 1 - 3 and the bias 10 - 1.5.
    assert layer(tensor([[5.0]])).item() == -2 * 5 + 8.5


class Doubling(nn.Module):
    """Its two actions are worth the observation, and twice that."""

    def __init__(self):
        super().__init__()
        self.factors = nn.Parameter(tensor([1.0, 2.0]))

    def forward(self, obs):
        return {"q": obs[:, :1] * self.factors}


def test_pqn_regresses_on_the_lambda_return_of_the_best_legal_actions():
    config = short("pqn", learn={"discount": 0.5, "gae_lambda": 0.25, "device": "cpu"})
    policy, seen = build_policy(config, model=Doubling()), tensor([1.0, 2.0, 8.0]).view(3, 1, 1).expand(3, 1, 4)
    masks = tensor([[[True, True]], [[True, True]], [[True, False]]])
    rollout = {"obs": seen[:2], "next_obs": seen[1:], "action_mask": masks[:2], "next_action_mask": masks[1:]}
    rollout |= {"action": tensor([[0], [1]]), "reward": tensor([[1.0], [2.0]])}
    rows = training_rows(policy.learn_mode, rollout | dict.fromkeys(["terminated", "truncated"], tensor([[False]] * 2)))
    assert rows["ret"].tolist() == [1 + 0.5 * (0.25 * 6 + 0.75 * 4), 2 + 0.5 * 8]
    assert policy.loss(rows, START)[0].item() == ((3.25 - 1) ** 2 + (6 - 4) ** 2) / 2


class Choosing:
    """Its actor takes three actions with equal chance. Its critics give `obs` times 1, 2 and 9, and `obs + 2`."""

    def __call__(self, obs):
        return {"logits": torch.zeros(len(obs), 3)}

    def critic(self, obs):
        return [obs[:, None] * tensor([1.0, 2.0, 9.0]), (obs + 2)[:, None].expand(-1, 3)]


def test_discrete_sac_sums_over_the_legal_actions():
    policy = build_policy(short("sac", env={"id": "Acrobot-v1"}, learn={"discount": 0.5}))
    policy.model, policy.stock_target = Choosing(), SimpleNamespace(model=Choosing())
    policy._log_temperature, mask = tensor(math.log(0.5), requires_grad=True), tensor([[True, True, False]] * 2)
    batch = {**REPLAYED, "action": tensor([0, 1]), "action_mask": mask, "next_action_mask": mask}
    # After the first row the lower values are 4 and 6. The critics give 1 and 3 for it, and 4 twice for the second.
    target = 1 + 0.5 * (5 + 0.5 * math.log(2))
    errors = ((target - 1) ** 2 + 2**2) / 2 + ((target - 3) ** 2 + 2**2) / 2
    assert policy.loss(batch, START)[0].item() == pytest.approx(errors / 2)
    loss, measured = policy.actor_loss(batch, START)
    assert measured["policy_loss"].item() == pytest.approx(-(1.5 + 3) / 2 - 0.5 * math.log(2))
    assert torch.autograd.grad(loss, policy._log_temperature)[0].item() == pytest.approx((1 - 0.3) * math.log(2))


def test_tqc_drops_the_highest_quantiles_of_all_critics_together():
    policy = build_policy(short("tqc", model={"quantiles": 2}, learn={"discount": 0.5, "dropped_quantiles": 1}))
    policy.model, policy.stock_target = Simple(1), SimpleNamespace(model=Simple(1))
    policy.model.critic = lambda obs, action: [tensor([[2.0, 2.0]]), tensor([[0.0, 8.0]])]
    policy.stock_target.model.critic = lambda obs, action: [tensor([[6.0, 2.0]]), tensor([[7.0, 9.0]])]
    policy._log_temperature, batch = tensor(-math.inf), {name: it[:1] for name, it in REPLAYED.items()}
    # 2 and 6 remain, so the targets are 2 and 4. These are the Huber losses from each quantile, times its weight.
    losses = [(0 + 1.5) / 4, (0 + 1.5) * 3 / 4, (1.5 + 3.5) / 4, (5.5 + 3.5) / 4]
    assert policy.loss(batch, START)[0].item() == sum(losses) / 8
    assert policy.actor_loss(batch, START)[1]["policy_loss"].item() == -3


def test_batch_renorm_starts_as_batch_norm_and_then_follows_its_running_statistics():
    layer, x = BatchRenorm(1, momentum=0.5, eps=0, warmup=1), tensor([[2.0], [6.0]])
    assert layer(x).flatten().tolist() == [-1, 1]
    # The running mean is now 2 and the variance 2.5, and within its limits the correction gives what those would.
    assert layer(x).flatten().tolist() == pytest.approx([0, 4 / 2.5**0.5], abs=1e-6)
    assert layer.eval()(x).flatten().tolist() == pytest.approx([-1 / 3.25**0.5, 3 / 3.25**0.5])
    assert layer.train()(1000 * x).flatten().tolist() == [5 - 3, 5 + 3]


def test_batch_renorm_has_the_gradient_of_batch_norm():
    ours, torchs, x = BatchRenorm(3), nn.BatchNorm1d(3, eps=1e-3), torch.randn(5, 3, requires_grad=True)
    ours.weight.data.copy_(torchs.weight.data.normal_())
    grads = [torch.autograd.grad((layer(x) ** 3).sum(), [x, layer.weight, layer.bias]) for layer in (ours, torchs)]
    torch.testing.assert_close(*grads, atol=1e-3, rtol=1e-3)


class Renormed(nn.Module):
    """Its one critic gives the normalised observation."""

    class Critic(BatchRenorm):
        def forward(self, obs, action):
            return [super().forward(obs[:, None])[:, 0]]

    def __init__(self):
        super().__init__()
        self.critic, self.norm = self.Critic(1, momentum=1, eps=0), BatchRenorm(1)

    def forward(self, obs):
        return dict.fromkeys(["mean", "log_std"], self.norm(obs[:, None]))


def test_crossq_normalises_both_observations_together_and_each_part_only_in_its_own_loss():
    policy = build_policy(short("crossq", learn={"discount": 0.5}))
    model = policy.model = Renormed()
    policy._log_temperature = tensor(-math.inf)
    batch = {**REPLAYED, "obs": tensor([1.0, 1.0]), "next_obs": tensor([5.0, 5.0])}
    # Together the observations become -1 and the next ones 1, so the targets are 1.5 and 2.
    loss = policy.loss(batch, START)[0]
    assert loss.item() == (2.5**2 + 3**2) / 4
    assert torch.autograd.grad(loss, model.critic.bias)[0].item() == -(2.5 + 3) / 2  # none through the target
    assert (model.critic.batches, model.norm.batches) == (1, 0)
    assert policy.actor_loss(batch, START)[1]["policy_loss"].item() == 1
    assert (model.critic.batches, model.norm.batches) == (1, 1)
