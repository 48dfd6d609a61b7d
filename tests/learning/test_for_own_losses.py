"""What the learner gives an algorithm of the user's."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from ding_like.errors import ConfigError
from ding_like.learning.distributions import Categorical
from ding_like.learning.loss_batch import LossBatch
from ding_like.policy import DQNPolicy, Objective, PPOPolicy
from tests.pipelines import build_policy, train, weights_of
from tests.quizzes import Delivery, quiz
from tests.support import read_metrics, short

ROWS = {"next_obs": torch.zeros(3), "terminated": torch.tensor([False, False, True])}
ONE_STEP = ROWS | {"reward": torch.tensor([1.0, 2, 3])}
TWO_STEPS = ROWS | {"nstep_reward": torch.tensor([[1.0, 4], [2, 0], [3, 2]]), "nstep_length": torch.tensor([2, 1, 2])}


@pytest.mark.parametrize(
    ("rows", "nstep", "reward", "discount"),
    [(ONE_STEP, 1, [1, 2, 3], [0.5, 0.5, 0]), (TWO_STEPS, 2, [3, 2, 4], [0.25, 0.5, 0])],
)
def test_a_replay_batch_has_reward_and_discount_and_targets_of_any_shape(rows, nstep, reward, discount):
    batch, next_value = LossBatch(rows, 0.5), torch.arange(18.0).view(3, 2, 3)
    assert (batch["reward"].tolist(), batch["discount"].tolist()) == (reward, discount)
    assert not batch.was_taken_for_one_step()
    policy = build_policy(short("dqn", learn={"discount": 0.5}, replay={"nstep": nstep}))
    wanted = batch["reward"].view(3, 1, 1) + batch["discount"].view(3, 1, 1) * next_value
    assert policy.bootstrapped(batch, next_value).equal(wanted)
    batch["reward"] = batch["reward"] + 1
    assert policy.bootstrapped(batch, next_value).equal(wanted + 1)


class WithEntropyAgain(PPOPolicy):
    def loss(self, batch, progress):
        loss, measured = super().loss(batch, progress)
        entropy = torch.distributions.Categorical(logits=batch["outputs"]["logits"], validate_args=False).entropy()
        return loss - 0.5 * entropy.mean(), measured


def test_an_auxiliary_loss_trains_through_the_outputs_of_the_first_pass():
    config = short("ppo", env=quiz("Guess"), learn={"learning_rate": 3e-3})
    own = weights_of(train(config | {"algo": f"{__name__}:WithEntropyAgain"}))
    stock = weights_of(train(config | {"learn": config["learn"] | {"entropy_weight": 0.5}}))
    assert all(np.allclose(own[name], stock[name], atol=1e-4) for name in own)


class Quantiles(DQNPolicy):
    masked_outputs = ("quantiles",)


def test_a_mask_applies_to_an_output_of_any_name_and_shape():
    policy = build_policy(short("dqn") | {"algo": f"{__name__}:Quantiles"})
    policy.outputs = {"quantiles": (2, 3), "q": (2,)}
    out = policy.only_legal({"quantiles": np.ones((1, 2, 3)), "q": np.ones((1, 2))}, np.array([[0, 1]]), np.where)
    assert (out["quantiles"].tolist(), out["q"].tolist()) == ([[[-np.inf] * 3, [1] * 3]], [[1, 1]])


class Idle(PPOPolicy):
    def loss(self, batch, progress):
        return self.model.actor.bias.sum() * 0, {}


@pytest.mark.parametrize("capture", [False, True])
def test_weight_decay_shrinks_the_weights_by_the_scheduled_rate(capture):
    learn = {"weight_decay": 2, "learning_rate": [[0.3, 0.1], [0.3, 0.05]], "compile": capture, "batch_size": None}
    config = short("ppo", learn=learn) | {"algo": f"{__name__}:Idle"}
    first = build_policy(config).model.critic.weight.detach().numpy()
    assert np.allclose(weights_of(train(config))["critic.weight"], first * 0.8**4 * 0.9**6)


@pytest.mark.parametrize("shape", ["cosine", "exponential"])
def test_a_captured_loss_follows_a_schedule(shape):
    learn = {"clip_ratio": {"start": 0.01, "end": 1e-4, "shape": shape, "warmup": 0.3}, "learning_rate": 3e-3}
    eager, captured = (weights_of(train(short("ppo", learn=learn | {"compile": it}))) for it in (False, True))
    assert all(np.allclose(eager[name], captured[name], atol=1e-4) for name in eager)


def test_ppo_logs_what_it_clips_and_what_its_critic_explains():
    def note(ctx):
        explained.append(1 - (ctx.train_data.ret - ctx.train_data.value).var().item() / ctx.train_data.ret.var().item())

    explained = []
    config = short("ppo", log={"every": 1}, learn={"clip_ratio": [[0.1, 9], [0.1, 0]], "batch_size": None})
    rows = read_metrics(train(config, lambda steps, _: steps.append(note))["run_dir"], "learn/loss")
    assert [row["learn/explained_variance"] for row in rows] == pytest.approx(explained, abs=1e-4)
    assert rows[0]["learn/clip_fraction"] == 0
    assert rows[-1]["learn/clip_fraction"] >= 0.45


WEIGHT = nn.Parameter(torch.zeros(1))


@pytest.mark.parametrize(
    "wrong",
    [
        {"loss": torch.zeros(())},
        {"parameters": nn.Linear(1, 1)},
        {"parameters": WEIGHT},
        {"parameters": [WEIGHT * 2]},
        {"parameters": [WEIGHT, WEIGHT]},
        {"name": 1e-3},
        {"every": 0},
        {"learning_rate": {"start": 1}},
        {"then": 3},
        {"weight_decay": -1},
    ],
)
def test_a_wrong_objective_is_refused_when_it_is_built(wrong):
    with pytest.raises(ConfigError, match=f"an objective's `{next(iter(wrong))}` must be"):
        Objective(**{"loss": print, "parameters": [WEIGHT]} | wrong)


def vector(mode):
    return lambda num_envs: gym.wrappers.vector.ClipReward(
        gym.vector.SyncVectorEnv([Delivery] * num_envs, autoreset_mode=mode), -9, 9
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env_fn", "manager"),
    [(Delivery, "base"), (Delivery, "subprocess"), (vector("SameStep"), "auto"), (vector("Disabled"), "auto")],
)
@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_chosen_info_keys_reach_the_rollout_and_the_evaluation(algo, env_fn, manager):
    def note(ctx):
        fuel.extend(ctx.trajectories.info["cost.fuel"][:, 0].tolist())
        minutes.extend(ctx.eval_output["info"]["minutes"] if ctx.eval_output else ())

    fuel, minutes = [], []
    env = {"step_info_keys": "cost.fuel", "info_keys": "minutes", "manager": manager, "eval_num": 1}
    config = short(algo, max_env_step=384, env=env, eval={"episodes": 4}, replay={"nstep": 1 + (algo == "dqn")})
    train(config, lambda steps, _: steps.append(note), env_fn=env_fn)
    np.testing.assert_equal(fuel[:40], ([np.nan] * 19 + [3]) * 2)
    np.testing.assert_equal(minutes, [np.nan] * 3 + [7])


class KeepsTheValue(PPOPolicy):
    def explore(self, out, noise):
        return super().explore(out, noise) | {"acting_value": out["value"]}


def test_leaving_the_value_out_of_acting_changes_no_bit_and_an_own_explore_still_gets_it(monkeypatch):
    names, sample = set(), Categorical.sample
    monkeypatch.setattr(Categorical, "sample", lambda self, out, noise: names.update(out) or sample(self, out, noise))
    config = short("ppo", env=quiz("Guess"))
    stock = train(config)["weights_sha256"]
    assert names == {"logits"}
    assert train(config | {"algo": f"{__name__}:KeepsTheValue"})["weights_sha256"] == stock
    assert names == {"logits", "value"}
