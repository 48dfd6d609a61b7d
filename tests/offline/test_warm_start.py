import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.wrappers import TransformObservation

import ding_like
from ding_like.config.algorithms import STOCK
from ding_like.errors import ConfigError
from ding_like.example import from_a_heuristic
from ding_like.run import read_checkpoint
from tests.agents import games
from tests.offline.test_learning import HERE, aims, exact, offline
from tests.pipelines import Crash, build_policy, outcome, train, weights_of
from tests.support import short

AIM = {"id": f"{HERE}:Aim"}
STILL = {"learning_rate": 1e-12}


def config_for(algo):
    if algo in ("bc", "td3bc", "iql"):
        ding_like.record("Pendulum-v1", lambda obs, rng: rng.uniform(-2, 2, 1), 1, "rec")
        return offline(algo, data="rec", max_train_iter=20, env={"id": "Pendulum-v1"}, eval={"episodes": 2})
    config = games.config(algo, "AtOnce") if algo in ("mappo", "qmix") else short(algo)
    return config | {"max_env_step": 320, "eval": config["eval"] | {"every": None}}


@pytest.mark.parametrize(
    "algo", [it if it in ("ppo", "dqn", "sac") else pytest.param(it, marks=pytest.mark.slow) for it in STOCK]
)
def test_at_a_rate_near_zero_it_scores_what_its_source_did(algo):
    config = config_for(algo)
    source = ding_like.train(config | {"env": config["env"] | {"normalize": algo != "sac" or "auto"}})
    del config["model"]
    warm = ding_like.train(config | {"init_from": source["run_dir"], "learn": config.get("learn", {}) | STILL})
    assert warm["train_iter"]
    assert warm["eval_return"] == pytest.approx(
        source["eval_return"], rel=1e-3 if algo == "crossq" else 1e-4
    )  # its layers' statistics move


def test_target_networks_and_the_temperature_come_along_but_not_the_old_clock():
    source = ding_like.train(short("sac", learn={"learning_rate": 1e-2}))["run_dir"]
    then = read_checkpoint(f"{source}/ckpt/latest.safetensors")["algorithm"]
    for run, has_target in ((f"{source}:latest", True), (source, False)):
        (policy := build_policy(short("sac"))).init_from(run)
        now = policy.learn_mode.state_dict()["algorithm"]
        assert now["log_temperature"] == then["log_temperature"] != 0
        assert all((it == then["target"][name]).all() for name, it in now["target"].items()) == has_target
    first = ding_like.train(short("dqn"))["run_dir"]
    second = ding_like.train(short("dqn", init_from=f"{first}:latest", max_env_step=256))["run_dir"]
    saved = read_checkpoint(f"{second}/ckpt/latest.safetensors")
    assert (saved["algorithm"]["target_step"], saved["config"]["collect"]["eps"]["start"]) == (256, 0.04)


@pytest.mark.slow
@pytest.mark.parametrize(("first", "second"), [("bc", "ppo"), ("iql", "sac")])
def test_a_critic_catches_up_before_the_actor_moves_also_across_a_resume(first, second, caplog):
    source = ding_like.train(offline(first, env=AIM, run_dir="source", max_train_iter=50), data=aims(exact))
    config = short(second, env=AIM, init_from="source", max_env_step=1600, checkpoint={"every": 64})
    del config["model"]
    whole = ding_like.train(config)
    assert {"bc": "start afresh: critic_encoder, critic.", "iql": "are not used: state_value."}[first] in caplog.text

    def stop(row):
        raise Crash

    with pytest.raises(Crash):
        ding_like.train(config | {"run_dir": "run"}, on_eval=stop)
    before, early = weights_of(source), weights_of({"run_dir": "run"})
    actor = [name for name in before if name.startswith(("actor.", "encoder."))]
    assert all((before[name] == early[name]).all() for name in actor)
    shutil.rmtree("source")
    assert outcome(ding_like.train({"run_dir": "run"}, resume=True)) == outcome(whole)
    assert any((before[name] != weights_of(whole)[name]).any() for name in actor)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": {"hidden": [32, 8]}}, r"encoder.layers.1.weight is \[8, 32\] here, and \[32, 32\] there"),
        ({"model": {"hidden": [32]}}, r"encoder.layers.1.weight is missing here"),
        ({"env": {"id": "CartPole-v1", "normalize": False}}, "trained on normalised observations"),
        ({"env": {"id": "Acrobot-v1"}}, r"it has the actions Discrete\(2\), and this env Discrete\(3\)"),
        ({"model": {"hidden": [32, 32], "activation": "relu"}}, "its model.activation is tanh, and here it is relu"),
        ({"init_from": "nowhere"}, "init_from 'nowhere'.*does not exist"),
    ],
)
def test_what_does_not_fit_is_named(changes, message):
    ding_like.train(short("ppo", env={"normalize": True}, run_dir="source", max_env_step=1))
    with pytest.raises(ConfigError, match=message):
        ding_like.train(short("ppo", init_from="source") | changes)


def keyed(first):
    env, space = gym.make("CartPole-v1"), gym.spaces.Box(-np.inf, np.inf, (2,))
    return TransformObservation(
        env, lambda obs: {first: obs[:2], "m": obs[2:]}, gym.spaces.Dict({first: space, "m": space})
    )


def test_observations_under_other_keys_are_refused():
    env = {"id": f"{__name__}:keyed"}
    ding_like.train(short("ppo", env=env | {"kwargs": {"first": "a"}}, run_dir="source", max_env_step=1))
    with pytest.raises(ConfigError, match=r"it observes .*'a'.* this env gives .*'z'"):
        build_policy(short("ppo", env=env | {"kwargs": {"first": "z"}}, init_from="source"))


def test_an_actor_whose_output_means_another_action_is_refused():
    ding_like.train(short("ppo", env={"id": "Pendulum-v1"}, run_dir="source", max_env_step=1))
    with pytest.raises(ConfigError, match="only one of ppo and sac puts its actor's output through a tanh"):
        build_policy(short("sac", init_from="source"))


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_weights_from_read_checkpoint_bring_their_statistics(env_id):
    env = {"id": env_id, "normalize": True}
    source = ding_like.train(short("ppo", env=env))
    saved = read_checkpoint(f"{source['run_dir']}/ckpt/latest.safetensors")

    def load(steps, policy):
        policy.model.load_state_dict({name: torch.from_numpy(it) for name, it in saved["model"].items()})

    again = train(short("ppo", env=env, max_env_step=128), load)
    assert (
        read_checkpoint(f"{again['run_dir']}/ckpt/latest.safetensors")["normalizer"]["obs"]["0"]["count"] == 640 + 128
    )
    with pytest.raises(ConfigError, match="has loaded a checkpoint's weights, but they were trained on normalised"):
        train(short("ppo", env={"id": env_id}), load)


@pytest.mark.parametrize("number", [1, 2, 3, 4])
def test_from_every_stored_format(number):
    stored = Path(__file__).parents[1] / f"run/format-{number}"
    saved = read_checkpoint(stored / "ckpt/latest.safetensors")
    config = {
        "algo": saved["config"]["algo"],
        "env": {"id": saved["config"]["env"]["id"]},
        "init_from": f"{stored}:latest",
    }
    weights = build_policy(config).learn_mode.state_dict()["model"]
    assert all((it == saved["model"][name]).all() for name, it in weights.items())


@pytest.mark.slow
def test_from_a_heuristic_through_cloning_to_ppo():
    rule, scores = from_a_heuristic.main(Path("example"))
    assert min(scores) > 1.1 * rule
    assert scores[-1] > 0.9 * rule
