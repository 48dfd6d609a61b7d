import numpy as np
import pytest
import torch
from torch import nn

import ding_like
from ding_like.errors import ConfigError, RunError
from ding_like.policy import PPOPolicy
from ding_like.run import read_checkpoint
from tests.pipelines import build_policy, train
from tests.support import read_metrics, short
from tests.toys import NormedNet


def test_ppos_loss_by_hand():
    policy = build_policy(short("ppo", learn={"clip_ratio": 0.2, "entropy_weight": 0.1}))
    policy.model = lambda obs: {"logits": torch.zeros(3, 2), "value": torch.tensor([1.0, 2.0, 3.0])}
    batch = {
        "obs": None,
        "action": torch.zeros(3, dtype=torch.long),
        "logp": torch.tensor([0.25, 0.5, 1 / 3]).log(),  # ratios of 2, 1 and 1.5
        "adv": torch.tensor([7.0, 5.0, 3.0]),  # 1, 0 and -1 once normalised
        "ret": torch.tensor([1.0, 2.0, 6.0]),
    }
    assert policy.loss(batch, torch.zeros(()))[0].item() == pytest.approx(-(1.2 - 1.5) / 3 + 0.5 * 3 - 0.1 * np.log(2))


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_the_ratio_is_one_before_the_first_update(env):
    summary = train(short("ppo", env={"id": env}, learn={"epochs": 1, "batch_size": 128}, log={"every": 1}))
    divergences = [row["learn/approx_kl"] for row in read_metrics(summary["run_dir"], "learn/approx_kl")]
    assert divergences == pytest.approx([0] * 5, abs=1e-6)


@pytest.mark.parametrize(("algo", "env", "least"), [("ppo", "Echo", 1), ("dqn", "Echo", 1), ("ppo", "Aim", -0.3)])
def test_it_finds_a_toy_envs_optimum(algo, env, least):
    config = short(algo, max_env_step=4000, env={"id": f"tests.toys:{env}"}, eval={"episodes": 20, "every": None})
    config["learn"]["learning_rate"] = 3e-3
    assert ding_like.train(config)["eval_return"] >= least


@pytest.mark.parametrize(("size", "model", "updates"), [(64, NormedNet, 4), (1, None, 260)])
def test_a_minibatch_of_one_keeps_the_weights_finite(size, model, updates):
    config = short("ppo", max_env_step=130, env={"num": 5}, collect={"n_sample": 65}, learn={"batch_size": size})
    assert train(config, model=model)["train_iter"] == updates


def test_weights_that_diverge_end_the_run_before_a_save(tmp_path):
    with pytest.raises(RunError, match="no longer finite"):
        train(short("ppo", run_dir="run", learn={"learning_rate": 1e30}, checkpoint={"every": 1}))
    assert not (tmp_path / "run" / "ckpt").exists()


def test_dqns_target_follows_every_so_many_env_steps():
    same = []

    def edit(steps, policy):
        def compare(ctx):
            before = policy.learn_mode.state_dict()["model"]
            yield
            target = policy.state_dict()["target"]
            same.append(all(np.array_equal(before[name], target[name]) for name in before))

        steps.insert(0, compare)

    train(short("dqn", learn={"target_update": 192}, replay={"warmup": 0}), edit)
    assert [index for index, copied in enumerate(same) if copied] == [0, 2, 5, 8]


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_a_users_module_trains_all_but_its_frozen_parts(algo):
    summary = train(short(algo), model=NormedNet)
    torch.manual_seed(0)
    before, after = NormedNet().state_dict(), read_checkpoint(summary["run_dir"] + "/ckpt/latest.safetensors")["model"]
    unchanged = {name for name in before if np.array_equal(before[name], after[name])}
    assert unchanged == {"frozen.weight", "frozen.bias", "unused"}


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_a_users_encoder_gets_the_stock_heads(algo):
    policy = build_policy(short(algo), encoder=nn.Linear(4, 7))
    assert {name: out.shape[1:] for name, out in policy.model(torch.zeros(5, 4)).items()} == policy.outputs


class WideValue(NormedNet):
    def forward(self, obs):
        return {**super().forward(obs), "value": obs[:, :1]}


@pytest.mark.parametrize(
    ("algo", "env", "parts", "message"),
    [
        ("ppo", "CartPole-v1", {"model": WideValue()}, r"value \[B\], but for B = 3 its value is \[3, 1\]"),
        ("ppo", "CartPole-v1", {"model": nn.Linear(4, 2)}, "returns a dict with logits"),
        ("ppo", "CartPole-v1", {"model": NormedNet}, "an instance of nn.Module"),
        ("ppo", "CartPole-v1", {"encoder": nn.Flatten(0)}, r"must return \[B, F\]"),
        ("dqn", "Pendulum-v1", {}, "DQN needs Discrete actions, but the env has Box"),
    ],
)
def test_a_misfit_is_named_when_the_policy_is_built(algo, env, parts, message):
    with pytest.raises(ConfigError, match=message):
        build_policy(short(algo, env={"id": env}), **parts)


class Motionless(PPOPolicy):
    def loss(self, batch, progress):
        return super().loss(batch, progress)[0] * 0, {"progress": progress}


def test_a_users_algorithm_is_chosen_by_name_and_told_the_progress():
    summary = ding_like.train({**short("ppo", log={"every": 1}), "algo": "tests.policy.test_algorithms:Motionless"})
    rows = read_metrics(summary["run_dir"], "learn/progress")
    assert [row["learn/progress"] for row in rows] == pytest.approx([0, 0.2, 0.4, 0.6, 0.8])


def test_a_policy_refuses_another_algorithms_config():
    other = build_policy(short("dqn"))
    with pytest.raises(ConfigError, match="builds PPOPolicy, but the config's algo is 'dqn'"):
        PPOPolicy(other.cfg, other.spaces)
