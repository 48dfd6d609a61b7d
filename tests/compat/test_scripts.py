import pickle
import sys
from pathlib import Path

import gymnasium as gym
import pytest

import ding_like
from tests.support import ditask, read_json, read_metrics, run

pytestmark = pytest.mark.slow

SCRIPTS = Path(__file__).with_name("scripts")


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_a_script_solves_cartpole_alike_in_one_process_and_on_four(algo, tmp_path):
    one = run(sys.executable, "-c", f"import ported; ported.{algo}()", env={"PYTHONPATH": str(SCRIPTS)})
    four = ditask("--package", SCRIPTS, "--main", f"ported.{algo}", "--parallel-workers", 4, "--topology", "mesh")

    first, second = sorted(tmp_path.glob(f"pole_{algo}*"))
    summaries = [read_json(folder / "summary.json") for folder in (first, second)]
    assert first.name == f"pole_{algo}"
    assert summaries[0]["eval_return"] >= 195
    assert summaries[0]["weights_sha256"] == summaries[1]["weights_sha256"]
    roles = [node["roles"] for node in read_json(second / "nodes.json")]
    assert roles == [["learner"], ["evaluator"], ["collector"], ["collector"]]
    assert four.stderr.count("ContextExchanger has no effect") == 1
    assert ding_like.load_policy(first).act(gym.make("CartPole-v1").reset(seed=0)[0]) in (0, 1)
    if algo == "dqn":
        assert one.stderr.count("env.replay_path has no effect") == four.stderr.count("env.replay_path has") == 1
        assert "Evaluation after" in one.stderr
        result = pickle.loads((second / "result.pkl").read_bytes())
        assert (result["eval_value"], result["env_step"]) == (summaries[1]["eval_return"], summaries[1]["env_step"])


def test_sac_solves_a_pendulum_that_scales_its_own_actions_across_a_resume():
    script = ["--package", SCRIPTS, "--main", "ported.sac", "--run-dir", "swing"]
    ditask(*script, "--seed", 3, "--set", "max_env_step=1600", "--set", "eval.every=320")
    assert read_json("swing/summary.json")["env_step"] == 1600
    ditask(*script, "--resume", "--set", "max_env_step=1e5")

    assert read_json("swing/summary.json")["eval_return"] >= -250
    assert [row["env_step"] for row in read_metrics("swing", "resumed")] == [1600]
    assert [row["env_step"] for row in read_metrics("swing", "eval/return")][2:6] == [1280, 1600, 1920, 2240]


def test_an_envs_module_loads_no_torch():
    check = "import sys, own_envs, ding_like.compat.adapter; assert not {'torch', 'pydantic'} & set(sys.modules)"
    assert not run(sys.executable, "-c", check, env={"PYTHONPATH": str(SCRIPTS)}).stderr
