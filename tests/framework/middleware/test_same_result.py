"""The weights, and every metric but the time, are the same on any layout."""

from functools import cache

import pytest
import torch
from torch import nn

from ding_like.framework import Parallel, Role, tag
from ding_like.learning.returns import gae
from tests.nets import NormedNet
from tests.pipelines import outcome, train
from tests.support import short

CONFIGS = {
    f"{algo}, lag {lag}": short(algo, collect={"max_policy_lag": lag}) for algo in ("ppo", "dqn") for lag in (0, 1)
}
CONFIGS |= {
    f"{algo}, captured": short(algo, env={"normalize": True}, learn={"compile": True}) for algo in ("ppo", "dqn")
}
CONFIGS["continuous"] = short("ppo", env={"id": "Pendulum-v1"}, eval={"lag": 1, "stop_value": 0})
SHORTER = {"max_env_step": 384, "eval": {"every": None}}
CONFIGS |= {
    "a2c": short("a2c", **SHORTER),
    "impala": short("impala", **SHORTER),
    "sac": short("sac", **SHORTER, learn={"compile": True}),
    "td3": short("td3", **SHORTER, collect={"max_policy_lag": 1}, replay={"nstep": 3, "prioritized": True}),
    "lstm": short("ppo", **SHORTER, model={"rnn": "lstm"}),
    "lstm, uneven shards": short("ppo", **SHORTER, model={"rnn": "lstm"}, env={"shards": 3}),
    "reinforce": short("a2c", **SHORTER) | {"algo": "ding_like.example.reinforce:Reinforce"},
}


def train_all():
    return {name: (summary := train(config)) and outcome(summary) for name, config in CONFIGS.items()}


alone = cache(train_all)


@pytest.mark.parametrize(("workers", "topology"), [(2, "mesh"), (4, "mesh"), (5, "star")])
@pytest.mark.slow
def test_any_worker_count_and_topology(workers, topology):
    assert Parallel.runner(workers, topology=topology)(lambda: train_all())[0] == alone()


@pytest.mark.slow
def test_the_seed_and_the_lag_change_the_weights():
    hashes = {train({**config, "seed": 1})["weights_sha256"] for config in CONFIGS.values()}
    assert len(hashes | {weights for weights, _ in alone().values()}) == 2 * len(CONFIGS)


class NoisyNet(NormedNet):
    def forward(self, obs):
        return super().forward(obs + 0.1 * torch.randn_like(obs))


class Pictures(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.head = nn.Conv2d(1, 16, 3), nn.Linear(16 * 6 * 6, 3)

    def forward(self, obs):
        picture = (obs[:, :, None] * obs[:, None]).repeat(1, 2, 2)[:, None]
        out = self.head(self.convolution(picture).relu().flatten(1))
        return {"logits": out[:, :2], "value": out[:, 2]}


class Centring(NormedNet):
    def forward(self, obs):
        return super().forward(obs - obs.mean(0))


@pytest.mark.slow
def test_a_users_module_gives_one_result_on_any_worker_count(capfd):
    def train_each():
        config = short("ppo", **SHORTER, learn={"threads": 2})
        return [(summary := train(config, model=it)) and outcome(summary) for it in (NoisyNet, Pictures, Centring)]

    assert Parallel.runner(5)(train_each)[0] == train_each()
    assert capfd.readouterr().err.count("depends on the other envs in its batch") == 1


@pytest.mark.slow
def test_a_collector_without_envs_idles_with_one_warning(capfd):
    def edit(steps, policy):
        steps.insert(
            1, tag(Role.COLLECTOR, ["trajectories"], ["trajectories"])(lambda ctx: ctx.trajectories.reward.mul_(2))
        )

    config = short("ppo", env={"num": 1})
    summary = Parallel.runner(5)(train, config, edit)[0]
    assert capfd.readouterr().err.count("env.num is 1, so 2 of the 3 collectors idle") == 1
    assert outcome(summary) == outcome(train(config, edit))


@pytest.mark.slow
def test_a_gae_step_without_a_role_trains_on_four_workers_as_in_one_process():
    def edit(steps, policy):
        def own_gae(ctx):
            rollout = ctx.trajectories
            value, next_value = (
                policy.learn_mode.value(obs.flatten(0, 1)).view_as(rollout.reward)
                for obs in (rollout.obs, rollout.next_obs)
            )
            rollout.adv = gae(rollout.reward, value, next_value, rollout.terminated, rollout.truncated, 0.98, 0.8)
            rollout.ret = torch.add(rollout.adv, value)
            ctx.train_data = rollout.flatten(0, 1)

        steps[1] = own_gae

    single = train(short("ppo"), edit)
    assert single["train_iter"] == 30
    assert outcome(Parallel.runner(4)(train, short("ppo"), edit)[0]) == outcome(single)
