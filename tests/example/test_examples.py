import sys

import pytest

from tests.support import EXAMPLES, ditask, read_json, read_metrics, run, short, write_config

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("algo", "workers"), [("a2c", 1), ("td3", 2), ("dqn", 3), ("ppo", 4), ("sac", 5), ("impala", 6)]
)
def test_the_examples_finish_on_any_worker_count(algo, workers, tmp_path):
    inside, topology = workers % 2 == 0, ("mesh", "star")[workers // 2 % 2]
    main = ["--package", ".", "--main", f"{algo}.main"] if inside else ["--main", f"ding_like.example.{algo}.main"]
    flags = ["--parallel-workers", workers, "--topology", topology, "--config", write_config(short(algo))]
    done = ditask(*main, *flags, "--run-dir", tmp_path / "run", cwd=EXAMPLES if inside else tmp_path)

    summary, nodes = read_json("run/summary.json"), read_json("run/nodes.json")
    assert (summary["status"], summary["env_step"]) == ("finished", 640)
    assert len({node["pid"] for node in nodes}) == workers
    assert done.stderr.count("max_env_step = 640") == 1
    assert "Warning" not in done.stderr


def test_the_examples_with_several_agents_run():
    brief = ["--set=max_env_step=256", "--set=collect.n_sample=128", "--set=eval.episodes=2"]
    ditask("--main", "ding_like.example.team.main", *brief, "--set=replay.warmup=64", "--run-dir=team")
    assert all(read_metrics("team", f"eval/{name}/team_return") for name in ("hunters", "prey"))
    ditask("train", "--config", EXAMPLES / "board_game.yaml", *brief, "--run-dir=nim")
    assert "against perfect" in ditask("eval", "nim").stdout


def test_the_ppo_example_solves_cartpole_as_a_script(tmp_path):
    run(sys.executable, EXAMPLES / "ppo.py")
    (folder,) = (tmp_path / "runs").iterdir()
    assert read_json(folder / "summary.json")["eval_return"] >= 475
