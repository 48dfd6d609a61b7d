import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import ding_like
from ding_like.errors import ConfigError, PipelineError, RunError
from ding_like.framework import middleware as stock
from ding_like.learning import RenormMlp
from ding_like.policy import PPOPolicy
from ding_like.run import read_checkpoint
from tests.nets import NormedNet
from tests.pipelines import build_policy, train, weights_of
from tests.support import read_metrics, short
from tests.toys import Echo

FROM_REPLAY = {"learn": {"updates": 64, "tau": 0.1, "actor_learning_rate": 1e-3}, "replay": {"warmup": 500}}


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_the_ratio_is_one_before_the_first_update(env):
    summary = train(short("ppo", env={"id": env}, learn={"epochs": 1, "batch_size": 128}, log={"every": 1}))
    divergences = [row["learn/approx_kl"] for row in read_metrics(summary["run_dir"], "learn/approx_kl")]
    assert divergences == pytest.approx([0] * 5, abs=1e-6)


@pytest.mark.parametrize(
    ("algo", "env", "least", "changes"),
    [
        ("ppo", "Echo", 1, {}),
        ("ppo", "Aim", -0.3, {"max_env_step": 4000, "model": {"log_std": -2}}),
        ("a2c", "Echo", 1, {}),
        ("a2c", "Detour", 4, {"max_env_step": 4000}),
        ("impala", "Detour", 4, {"max_env_step": 4000, "collect": {"max_policy_lag": 8}}),
        ("impala", "Aim", -0.3, {"max_env_step": 6000, "model": {"log_std": -2}}),
        ("dqn", "Echo", 1, {}),
        ("dqn", "Detour", 4, {"replay": {"nstep": 3, "prioritized": True}}),
        ("pqn", "Detour", 4, {"max_env_step": 4000}),
        ("qrdqn", "Detour", 4, {"learn": {"updates": 16, "target_update": 64}}),
        ("rainbow", "Detour", 4, {"learn": {"updates": 16, "target_update": 64}}),
        ("sac", "Detour", 4, {"learn": {"updates": 16, "tau": 0.1}}),
        ("sac", "Steer", 3.6, FROM_REPLAY),
        ("tqc", "Steer", 3.6, FROM_REPLAY),
        ("crossq", "Steer", 3.6, {"learn": {"updates": 64, "policy_delay": 1}, "replay": {"warmup": 500}}),
        ("td3", "Steer", 3.6, FROM_REPLAY),
    ],
)
@pytest.mark.slow
def test_it_finds_a_toy_envs_optimum(algo, env, least, changes):
    config = short(algo, **{"max_env_step": 2000, **changes}, env={"id": f"tests.toys:{env}", "manager": "base"})
    config["learn"] = {**config.get("learn", {}), "learning_rate": {"start": 5e-3, "end": 0}}
    assert ding_like.train(config | {"eval": {"episodes": 20, "every": None}})["eval_return"] >= least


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


class OwnCritic(nn.Module):
    def __init__(self, arrange=lambda q: q.unbind(-1)):
        super().__init__()
        self.body, self.arrange = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)), arrange

    def forward(self, obs, action):
        return self.arrange(self.body(torch.cat([obs, action], -1)))


class OwnQ(nn.Module):
    def __init__(self, critic):
        super().__init__()
        self.head, self.critic, self.log_std = nn.Linear(3, 1), critic, nn.Parameter(torch.zeros(1))

    def forward(self, obs):
        return {"mean": self.head(obs), "log_std": self.log_std}


@pytest.mark.parametrize(("algo", "unused"), [("sac", set()), ("td3", {"log_std"})])
def test_a_users_actor_and_critic_both_train(algo, unused):
    after = weights_of(train(short(algo, max_env_step=192), model=lambda: OwnQ(OwnCritic())))
    torch.manual_seed(0)
    assert {name for name, it in OwnQ(OwnCritic()).state_dict().items() if np.array_equal(it, after[name])} == unused


@pytest.mark.parametrize("shared", [False, True])
def test_a_shared_encoder_learns_from_the_critic_alone_and_the_actor_has_its_own_rate(shared):
    encoder, batch = nn.Linear(3, 5), {name: torch.randn(8, 3) for name in ("obs", "next_obs")}
    learn = {"learning_rate": 0, "actor_learning_rate": 0.1}
    policy = build_policy(short("sac", model={"shared": shared}, learn=learn), encoder=encoder)
    before = {name: it.clone() for name, it in policy.model.state_dict().items()}
    batch |= {"action": torch.zeros(8, 1), "reward": torch.ones(8), "terminated": torch.zeros(8, dtype=torch.bool)}
    policy.learn_mode.update([batch], 0)
    moved = {name.partition(".")[0] for name, it in policy.model.state_dict().items() if not it.equal(before[name])}
    assert moved == ({"actor"} if shared else {"actor", "encoder"})


@pytest.mark.parametrize("algo", ["sac", "td3"])
def test_actions_are_uniform_during_the_warm_up_and_the_policys_after_it(algo):
    def edit(steps, policy):
        steps.append(lambda ctx: spreads.append(ctx.trajectories.action.std().item()))

    def model():
        still = OwnQ(OwnCritic())
        still.head.weight.data.zero_(), still.log_std.data.fill_(-3)
        return still

    spreads = []
    train(short(algo, max_env_step=256), edit, model)
    assert spreads == pytest.approx([3**-0.5] * 2 + [0.07] * 2, abs=0.08)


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
        ("dqn", "Pendulum-v1", {}, "DQN needs Discrete actions, since .* but the env has Box"),
        ("sac", "CartPole-v1", {"model": NormedNet()}, r"critic\(obs\) gives a list of \[B, 2\] tensors"),
        ("td3", "CartPole-v1", {}, r"TD3 needs a Box of actions, since .* but the env has Discrete\(2\)"),
        ("sac", "Pendulum-v1", {"model": OwnQ(None)}, "module `critic`.* but it has none"),
        ("td3", "Pendulum-v1", {"model": OwnQ(OwnCritic(lambda q: q[:, 0]))}, r"for B = 3 it gave no list, but \[3\]"),
        ("td3", "Pendulum-v1", {"model": OwnQ(OwnCritic(lambda q: [q]))}, r"for B = 3 it gave \[3, 2\]"),
    ],
)
def test_a_misfit_is_named_when_the_policy_is_built(algo, env, parts, message):
    with pytest.raises(ConfigError, match=message):
        build_policy(short(algo, env={"id": env}), **parts)


def test_a_policy_refuses_another_algorithms_config():
    other = build_policy(short("dqn"))
    with pytest.raises(ConfigError, match="builds PPOPolicy, but the config's algo is 'dqn'"):
        PPOPolicy(other.cfg, other.spaces)


@pytest.mark.slow
@pytest.mark.parametrize("compile_", [False, True])
def test_sacs_temperature_moves_at_its_own_rate(compile_):
    def moved(**rates):
        learn = {"temperature": 0.5, "target_entropy": -50, "compile": compile_, **rates}
        summary = train(short("sac", max_env_step=256, learn=learn))
        assert summary["train_iter"] == 9
        return read_checkpoint(summary["run_dir"] + "/ckpt/latest.safetensors")["algorithm"]["log_temperature"]

    # Under a steady gradient each of Adam's steps is the rate.
    assert moved(temperature_learning_rate=0.01) == pytest.approx(np.log(0.5) - 0.09, abs=1e-3)
    assert moved(temperature_learning_rate=0) == pytest.approx(np.log(0.5))
    assert moved(actor_learning_rate=0.002) == pytest.approx(np.log(0.5) - 0.018, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("rnn", [None, "gru"])
def test_recomputing_advantages_is_a_fresh_estimate_before_each_pass(rnn):
    def second_pass(steps, policy):
        steps[3:3] = [stock.gae_estimator(policy.cfg, policy.learn_mode), steps[2]]

    def weights(edit=None, **learn):
        return train(short("ppo", max_env_step=256, model={"rnn": rnn}, learn=learn), edit)["weights_sha256"]

    assert weights(epochs=2, recompute_advantage=True) == weights(second_pass, epochs=1) != weights(epochs=2)


def test_recomputing_advantages_refuses_rewards_that_it_would_not_see():
    def bonus(ctx):
        ctx.train_data.reward = ctx.train_data.reward + 1

    with pytest.raises(PipelineError, match="recompute_advantage goes back to"):
        train(short("ppo", learn={"recompute_advantage": True}), lambda steps, policy: steps.insert(2, bonus))


@pytest.mark.parametrize(("unit", "offset"), [(1, 20), (1e-4, 0), (1e4, -2e4)])
@pytest.mark.slow
def test_rainbows_atoms_suit_rewards_in_any_unit(unit, offset):
    config = short("rainbow", max_env_step=1500, model={"atoms": 51})
    config["learn"] |= {"updates": 32, "learning_rate": {"start": 1e-2, "end": 0}}
    summary = train(
        config | {"env": {"manager": "base"}, "eval": {"episodes": 20, "every": None}},
        env_fn=lambda: gym.wrappers.TransformReward(Echo(), lambda reward: reward * unit + offset),
    )
    assert summary["eval_return"] == pytest.approx(unit + offset)


def renormed_encoder():
    return RenormMlp([4, 8], "relu")


def test_batch_renorm_in_an_on_policy_model_gets_its_statistics_after_the_steps():
    summary = train(
        short(
            "ppo",
            max_env_step=128,
            model={"encoder": f"{__name__}:renormed_encoder"},
            log={"every": 1},
            learn={"learning_rate": 0},
        )
    )
    assert read_metrics(summary["run_dir"], "learn/approx_kl")[0]["learn/approx_kl"] == pytest.approx(0, abs=1e-6)
    assert weights_of(summary)["encoder.norms.0.batches"] == 6
