"""Learning from data alone, and beside a collector."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import ding_like
from ding_like.entry import evaluation
from ding_like.errors import ConfigError, UsageError
from ding_like.framework import Role, tag
from ding_like.run import read_checkpoint
from tests.pipelines import Crash, outcome
from tests.support import ditask, read_json, read_metrics, short

HERE = "tests.offline.test_learning"
SMALL = {"model": {"hidden": [32, 32]}, "learn": {"batch_size": 64, "updates": 50, "learning_rate": 3e-3}}


class Aim(gym.Env):
    """One step, which pays for being near 15 + 3 * obs."""

    observation_space, action_space = Box(-1, 1, (1,)), Box(10, 20, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = np.float32(self.np_random.uniform(-1, 1, 1))
        return self.obs, {}

    def step(self, action):
        return self.obs, -abs(action - 15 - 3 * self.obs).item(), True, False, {}


def aims(noise, count=2000):
    rng = np.random.default_rng(0)
    obs = rng.uniform(-1, 1, (count, 1))
    actions = (15 + 3 * obs + noise(rng, count)).clip(10.5, 19.5)
    return {
        "observations": obs,
        "actions": actions,
        "rewards": -abs(actions - 15 - 3 * obs),
        "terminals": np.ones(count),
    }


def exact(rng, count):
    return 0


def too_high(rng, count):
    return rng.uniform(-1.5, 3.5, (count, 1))


def offline(algo, **changes):
    config = {"algo": algo, "max_train_iter": 400, "eval": {"every": 100}, **SMALL}
    return config | {key: config.get(key, {}) | it if isinstance(it, dict) else it for key, it in changes.items()}


@pytest.mark.slow
def test_on_mixed_data_the_critics_do_better_than_cloning():
    def score(algo):
        config = offline(algo, env={"id": f"{HERE}:Aim"}, eval={"every": None, "episodes": 50}, max_train_iter=800)
        config["learn"] = config["learn"] | {"iql": {"advantage_weight": 3}, "td3bc": {"q_weight": 2.5}}.get(algo, {})
        return ding_like.train(config, data=aims(too_high))["eval_return"]

    assert score("bc") == pytest.approx(-0.95, abs=0.25)
    assert min(score("iql"), score("td3bc")) > -0.5


@pytest.mark.slow
def test_without_an_env_held_out_episodes_choose_best_and_the_policy_acts_in_the_datas_units():
    summary = ding_like.train(offline("bc", run_dir="run"), data=aims(exact))
    rows, best = read_metrics("run", "eval/loss"), read_checkpoint("run/ckpt/best.safetensors")
    assert [row["train_iter"] for row in rows] == [100, 200, 300, 400]
    assert best["train_iter"] == min(rows, key=lambda row: row["eval/loss"])["train_iter"]
    assert (summary["train_iter"], sorted(it.name for it in Path("run/ckpt").iterdir())) == (
        400,
        ["best.safetensors", "latest.safetensors"],
    )
    assert ding_like.load_policy("run").act([0.5]) == pytest.approx(16.5, abs=0.15)
    flags = {
        "episodes": 20,
        "seed": None,
        "video": False,
        "as_json": True,
        "which": "best",
        "model": None,
        "encoder": None,
    }
    assert json.loads(evaluation.command("run", env=f"{HERE}:Aim", **flags))["mean_return"] > -0.15
    with pytest.raises(UsageError, match=r"the run had no env\. Name one"):
        evaluation.command("run", env=None, **flags)
    with pytest.raises(ConfigError, match=r"trained for the actions Box.*but the env has Box"):
        evaluation.command("run", env="Pendulum-v1", **flags)


def test_discrete_iql_joins_parts_of_episodes_under_a_mask():
    """Only action 1 at the start and then action 0 pays. The masked action 2 was never tried."""
    first, second = np.random.default_rng(0).integers(2, size=(2, 300))
    data = {
        "observations": np.stack([0 * first, 1 + first], 1).ravel(),
        "actions": np.stack([first, second], 1).ravel(),
        "rewards": np.stack([0 * first, first * (1 - second)], 1).ravel(),
        "terminals": np.tile([0, 1], 300),
        "action_masks": np.tile([1, 1, 0], (600, 1)),
    }
    policy = ding_like.load_policy(ding_like.train(offline("iql"), data=data)["run_dir"], "latest")
    assert (policy.spaces.action, policy.act(0, [1, 1, 0]), policy.act(2, [1, 1, 0])) == (Discrete(3), 1, 0)


def test_cloning_with_a_memory_recalls_an_episodes_first_observation():
    signs = np.random.default_rng(0).integers(2, size=200)
    obs = np.stack([signs, *[2 + 0 * signs] * 4], 1).ravel()
    data = {
        "observations": obs,
        "actions": signs.repeat(5),
        "rewards": 0.0 * obs,
        "terminals": np.arange(1000) % 5 == 4,
    }
    config = offline(
        "bc",
        model={"rnn": "gru", "rnn_size": 8},
        learn={"sequence_length": 2, "learning_rate": 2e-2},
        replay={"burn_in": 4},
        max_train_iter=150,
    )
    policy = ding_like.load_policy(ding_like.train(config, data=data)["run_dir"])
    for sign in (0, 1):
        policy.reset()
        assert [policy.act(it) for it in (sign, 2, 2, 2, 2)] == [sign] * 5


@tag(Role.LEARNER, reads=["train_iter"])
def stop_once(ctx):
    if ctx.train_iter >= 15 and Path("stop").exists():
        Path("stop").unlink()
        raise Crash


BRIEF = {"max_train_iter": 25, "learn": {"updates": 5}, "eval": {"every": 10}}
BY_PRIORITY = {"nstep": 2, "prioritized": True}
RESUMED = {
    "bc": offline("bc", **BRIEF),
    "iql": offline("iql", **BRIEF, env={"id": "Pendulum-v1", "normalize": True}, replay=BY_PRIORITY),
    "mixed": short("sac", replay=BY_PRIORITY),
    "mixed memory": short("td3", model={"rnn": "gru"}, learn={"sequence_length": 4}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RESUMED)
def test_a_resume_is_exact_and_needs_the_same_data(name):
    for seed in (0, 1):
        ding_like.record(
            "Pendulum-v1", lambda obs, rng: rng.uniform(-2, 2, 1), 3, f"rec-{seed}", seed=seed, max_episode_steps=20
        )
    config = RESUMED[name] | {"data": "rec-0", "use": f"{HERE}:stop_once", "checkpoint": {"every_s": 1e-9}}
    config["eval"] = config["eval"] | {"max_episode_steps": 5, "episodes": 1}
    whole = ding_like.train(config)
    Path("stop").touch()
    with pytest.raises(Crash):
        ding_like.train(config | {"run_dir": "run"})
    with pytest.raises(UsageError, match="the data differs"):
        ding_like.train({"run_dir": "run", "data": "rec-1"}, resume=True)
    assert outcome(ding_like.train({"run_dir": "run"}, resume=True)) == outcome(whole)


SEEN = []


def spy(policy):
    loss = policy.loss
    policy.loss = lambda batch, progress: SEEN.append(batch["reward"].tolist()) or loss(batch, progress)
    return tag(Role.LEARNER)(lambda ctx: None)


@pytest.mark.slow
def test_data_fills_its_share_of_each_minibatch():
    config = short("td3", env={"id": f"{HERE}:Aim"}, replay={"data_share": 0.25}, use=f"{HERE}:spy", max_env_step=192)
    ding_like.train(config, data=aims(exact) | {"rewards": np.full(2000, 7.0)})
    assert {(len(rewards), rewards.count(7)) for rewards in SEEN} == {(64, 16)}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"algo": "bc", "env": {"id": "CartPole-v1"}}, "Name them with --data"),
        ({"algo": "bc", "data": "x.npz", "max_env_step": 5}, "max_env_step would change nothing"),
        ({"algo": "bc", "data": "x.npz"}, "cannot read x.npz"),
        ({"algo": "ppo", "data": "x.npz", "env": {"id": "CartPole-v1"}}, "train bc on the data"),
    ],
)
def test_what_cannot_work_is_refused(config, message):
    with pytest.raises(ConfigError, match=message):
        ding_like.train(config)


@pytest.mark.slow
def test_from_the_command_line_on_any_layout():
    ding_like.train(short("sac", run_dir="source"))
    assert "3 episodes" in ditask("record", "source", "--episodes=3", "--sample", "-o", "rec").stdout
    train = ["train", "iql", "--data=rec", "--env=Pendulum-v1", "--set=max_train_iter=20", "--set=eval.episodes=1"]
    ditask(*train, "--run-dir=one")
    ditask(*train, "--run-dir=two", "--parallel-workers=2")
    assert read_json("one/summary.json")["weights_sha256"] == read_json("two/summary.json")["weights_sha256"]
    ditask("train", "--resume", "--run-dir=one", "--set=max_train_iter=30")
    assert "from step 30" in ditask("export", "one", "--which=latest").stdout
    assert "curves.png" in ditask("plot", "one").stdout
