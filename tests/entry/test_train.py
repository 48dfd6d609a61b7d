import copy
import os
import sys
from importlib import import_module
from pathlib import Path

import pytest

import ding_like
from ding_like.config import compile_config
from ding_like.envs import make_envs
from ding_like.policy import DQNPolicy
from ding_like.run.options import RunOptions, using_options
from tests.support import read_json, run, short


class Enough(Exception):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 3])
def test_it_returns_the_summary_and_calls_back_in_the_caller(workers):
    seen = []
    summary = ding_like.train(short("ppo"), workers, lambda row: seen.append((os.getpid(), row["env_step"])))
    assert seen == [(os.getpid(), step) for step in (256, 512, 640)]
    assert {**read_json(summary["run_dir"] + "/summary.json"), "run_dir": summary["run_dir"]} == summary
    assert None not in summary.values()


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 3])
def test_the_callbacks_exception_ends_the_run_and_keeps_its_type(workers):
    def stop(row):
        raise Enough

    with pytest.raises(Enough):
        ding_like.train(short("dqn", max_env_step=10**9, run_dir="run"), workers, stop)
    assert read_json("run/summary.json")["status"] == "failed"


@pytest.mark.slow
def test_a_script_needs_no_guard_and_its_registered_env_reaches_the_nodes():
    Path("script.py").write_text(f"""
import gymnasium, ding_like
from tests.toys import Counting
class Own(Counting): ...
gymnasium.register("Own-v0", Own, kwargs={{"length": 7}})
print(ding_like.train({short("ppo", env={"id": "Own-v0"})}, workers=2)["eval_return"])
""")
    assert run(sys.executable, "script.py").stdout == "7.0\n"


@pytest.mark.parametrize(
    ("env", "normalize", "shared"),
    [
        ({"id": "tests.toys:Echo"}, "auto", False),
        ({"id": "tests.toys:Aim"}, True, False),
        ({"id": "tests.toys:Aim", "normalize": False}, False, False),
        ({"id": "Pendulum-v1"}, "auto", False),
        ({"id": "tests.toys:Screen"}, "auto", True),
    ],
)
def test_an_env_without_a_preset_gets_the_defaults_of_its_kind_and_the_config_wins(env, normalize, shared):
    run_dir = ding_like.train(short("ppo", env={**env, "manager": "base"}, max_env_step=8, collect={"n_sample": 8}))[
        "run_dir"
    ]
    ding_like.train({"run_dir": run_dir, "max_env_step": 16}, resume=True)
    cfg = ding_like.load_policy(run_dir).config
    assert (cfg.env.normalize, cfg.model.shared) == (normalize, shared)


@pytest.mark.parametrize(("given", "rate"), [({}, {"start": 1e-3, "end": 0}), ({"learning_rate": 0.5}, 0.5)])
def test_such_a_default_may_be_a_schedule(given, rate):
    run_dir = ding_like.train(short("dqn", env={"id": "FrozenLake-v1"}, max_env_step=192, learn=given))["run_dir"]
    assert ding_like.load_policy(run_dir).config.learn.learning_rate == rate


@pytest.mark.parametrize(
    ("algo", "env"),
    [
        ("ppo", "Aim"),
        ("a2c", "Aim"),
        ("impala", "Screen"),
        ("dqn", "Echo"),
        ("dqn", None),
        ("sac", "Aim"),
        ("td3", "Aim"),
    ],
)
def test_an_example_script_gives_the_weights_of_the_stock_pipeline(algo, env):
    env = {"id": f"tests.toys:{env}" if env else "MountainCar-v0", "manager": "base"}
    config = short(algo, env=env, max_env_step=256, eval={"every": None, "episodes": 1})
    with using_options(RunOptions(run_dir="script", overrides=[("--config", config)])):
        import_module(f"ding_like.example.{algo}").main()
    assert read_json("script/summary.json")["weights_sha256"] == ding_like.train(config)["weights_sha256"]


def test_a_value_that_a_script_assigns_wins_even_if_it_is_the_default():
    cfg = compile_config({"algo": "dqn", "env": {"id": "FrozenLake-v1"}})
    cfg.learn.target_update = 1000
    cfg = copy.deepcopy(cfg)
    DQNPolicy(cfg, make_envs(cfg)[0].spaces)
    assert (cfg.learn.target_update, cfg.learn.learning_rate) == (1000, {"start": 1e-3, "end": 0})


def test_a_stored_config_from_before_a_key_existed_does_not_get_it():
    config = short("dqn", env={"id": "MountainCar-v0"}, max_env_step=64, replay={"nstep": 1}, run_dir="run")
    ding_like.train(config)
    (stored := Path("run/config.yaml")).write_text(stored.read_text().replace("  nstep: 1\n", ""))
    assert "nstep" not in stored.read_text()
    assert ding_like.train({"run_dir": "run", "max_env_step": 128}, resume=True)["env_step"] == 128
