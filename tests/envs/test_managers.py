import errno
import logging
import os
import signal
import sys
import threading
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium.spaces import Box, MultiDiscrete

import ding_like
from ding_like.envs.managers import choice, worker_process
from ding_like.errors import PayloadError, PipelineError, RunError, UsageError
from ding_like.framework import Role, tag
from tests.envs.driving import collector_envs, drive, opened, seeds_of, specimen
from tests.envs.specimens import IMAGE_AND_TUPLE, ODD_KEYS, Sampling, Slow, Steps
from tests.pipelines import train
from tests.support import DITASK, ditask, read_json, read_metrics, run, short, started, write_config

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_worker_is_left(monkeypatch):
    monkeypatch.setattr(choice, "own_cores", lambda: 2)
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before


def notes(what):
    return [int(line.split()[1]) for line in Path("log").read_text().splitlines() if line.startswith(what)]


def failing(how, **kwargs):
    return specimen("Failing", how=how, seeds=seeds_of(2), **{"length": 1000, "log": "log", **kwargs})


def test_base_and_subprocess_give_the_same_data_though_the_env_reuses_its_dict():
    results = []
    for manager in ("base", "subprocess"):
        with opened(5, manager=manager, info_keys=["level"], **specimen("Steps")) as envs:
            results.append(drive(envs, 7))
    np.testing.assert_equal(*results)
    assert results[0][0]["obs"]["step"][:, 4, 0].tolist() == [0, 1, 2, 0, 1, 2, 0]
    assert results[0][0]["next_obs"]["step"][:, 4, 0].tolist() == [1, 2, 3, 1, 2, 3, 1]


@pytest.mark.parametrize(
    ("observation", "action"),
    [(ODD_KEYS, MultiDiscrete([[2, 3], [4, 5]], start=[[1, 0], [0, -2]])), (IMAGE_AND_TUPLE, Box(-1, 1, ()))],
    ids=["odd keys", "image and tuple"],
)
def test_odd_spaces_pass_through_workers_unchanged(observation, action):
    def weights(manager):
        config = short("ppo", max_env_step=128, env={"manager": manager, "per_worker": 8, "max_retry": 0})
        return train(config, env_fn=partial(Sampling, observation, action))["weights_sha256"]

    assert weights("base") == weights("subprocess")


def test_base_and_subprocess_give_the_same_weights_and_metrics_through_a_failure():
    def outcome(manager):
        env = {"manager": manager, "normalize": True, "per_worker": 8, **failing("raise", at=20, length=7)}
        summary = train(short("ppo", env=env))
        rows = [{**row, "wall_s": None} for row in read_metrics(summary["run_dir"])]
        return summary["env_step"], summary["weights_sha256"], rows

    assert (base := outcome("base")) == outcome("subprocess")
    assert base[0] == 6 * 128 - 1


@pytest.mark.parametrize("manager", ["subprocess", "base"])
def test_no_env_is_built_in_a_node_that_does_not_step_it(manager):
    config = short("ppo", env={"manager": manager, "per_worker": 8, **specimen("Steps", log="log")})
    console = ditask("train", "ppo", "--config", write_config(config), "--parallel-workers=3", "--run-dir=run").stderr
    built = notes("built")
    in_nodes = [built.count(node["pid"]) for node in read_json("run/nodes.json")]
    assert in_nodes == ([0, 0, 0] if manager == "subprocess" else [0, 2, 8])
    for role, count in (("collector", 8), ("evaluator", 2)):
        (pid,) = {pid for pid in built if built.count(pid) == count}
        assert any(f"The {role}'s envs" in line and f"(pid {pid})" in line for line in console.splitlines())


def test_workers_load_neither_torch_nor_the_script_but_know_what_it_registered():
    Path("script.py").write_text(
        "import gymnasium, torch, ding_like\n"
        "from tests.envs.specimens import Steps\n"
        "class Own(Steps):\n"
        "    def step(self, action):\n"
        "        assert not self.about()['torch']\n"
        "        return super().step(action)\n"
        "print('imported')\n"
        "gymnasium.register('Own-v0', '__main__:Own')\n"
        f"ding_like.train({short('ppo', env={'id': 'Own-v0', 'manager': 'subprocess', 'per_worker': 8})})\n"
    )
    assert run(sys.executable, "script.py").stdout == "imported\n"


def test_start_reset_and_step_have_their_own_timeouts():
    slow = {"manager": "subprocess", "step_timeout": 0.25, "max_retry": 0, **specimen("Slow", build_s=0.6, reset_s=0.5)}
    with opened(1, **slow) as envs:
        assert len(drive(envs, 3)[1]) == 1
    with pytest.raises(RunError, match=r"env\.reset_timeout \(0\.25 s\) in reset\(\)(.|\n)*time\.sleep"):
        collector_envs(**slow, reset_timeout=0.25).spaces  # noqa: B018
    with pytest.raises(RunError, match=r"env\.start_timeout \(0\.3 s\) while it was built"):
        collector_envs(start_timeout=0.3, max_retry=0, **specimen("Slow", build_s=100)).spaces  # noqa: B018


def test_a_late_reply_never_answers_a_later_request():
    with opened(1, per_worker=1, **specimen("Slow")) as envs:
        timer = threading.Timer(0.1, signal.pthread_kill, [threading.get_ident(), signal.SIGINT])
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            timer.start()
            envs.call("nap", 1)
        assert envs.call("length") == [3]


@pytest.mark.parametrize(
    ("how", "settings", "reason", "place"),
    [
        ("raise", {"manager": "base"}, r"raised ValueError('the solver diverged') in step()", "raise_error"),
        ("raise", {"per_worker": 4}, r"raised ValueError('the solver diverged') in step()", "raise_error"),
        ("block", {"per_worker": 4, "step_timeout": 0.5}, "took longer than env.step_timeout (0.5 s)", "Event().wait"),
        ("segfault", {"per_worker": 1}, "was killed by SIGSEGV in step()", "in string_at"),
    ],
)
def test_an_env_that_fails_is_rebuilt_alone_and_its_cut_episode_joins_no_other(how, settings, reason, place, caplog):
    with opened(3, **settings, **failing(how, again=9), max_retry=1) as envs:
        before = len(notes("built"))
        arrays, episodes = drive(envs, 60)
        assert len(notes("built")) == before + 1
        assert np.argwhere(~arrays["valid"]).tolist() == np.argwhere(arrays["truncated"]).tolist() == [[49, 2]]
        assert arrays["obs"]["step"][50, :, 0].tolist() == [50, 50, 0]
        assert (arrays["reward"][49, 2], episodes) == (0, [])
        assert f"collector env 2, at its step 50, with the seed {seeds_of(2)[0]}, {reason}" in caplog.text
        with pytest.raises(RunError) as failure:
            drive(envs, 60)
    for part in (
        f"collector env 2, at its step 100, with the seed {seeds_of(2)[1]}, {reason}",
        "max_retry is 1",
        place,
    ):
        assert part in str(failure.value)


@pytest.mark.parametrize(
    ("how", "reason"),
    [("exit", "ended its process with code 3"), ("swallow", "env.step_timeout"), ("hold", "env.step_timeout")],
)
def test_an_env_that_takes_its_worker_down_gets_one_to_itself(how, reason, caplog, monkeypatch):
    monkeypatch.setattr(worker_process, "GRACE_S", 0.3)
    with opened(3, per_worker=3, step_timeout=0.5, **failing(how, at=2, again=how == "exit")) as envs:
        arrays, _ = drive(envs, 5)
        assert np.argwhere(~arrays["valid"]).tolist() == [[1, 0], [1, 1], [1, 2], *[[3, 2]] * (how == "exit")]
        assert len({about["pid"] for about in envs.call("about")}) == 2
    assert reason in caplog.text
    assert caplog.text.count("went down with it are rebuilt too: 0, 1.") == 1


def test_a_finished_episode_clears_an_envs_failures():
    with opened(manager="base", max_retry=1, **failing("raise", at=5, again=9, length=3)) as envs:
        assert np.count_nonzero(~drive(envs, 20)[0]["valid"]) == 4


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_the_step_before_a_failure_is_truncated_and_the_failed_one_is_not_trained_on(algo):
    seen = []

    def edit(steps, policy):
        def note(ctx):
            data = ctx.train_data.reward if algo == "ppo" else steps[2]._buffer
            seen.append((ctx.trajectories.truncated.nonzero().tolist(), len(data), ctx.env_step))

        steps.append(note)

    train(short(algo, max_env_step=1, env=failing("raise", at=4), collect={"n_sample": 64}), edit)
    assert seen == [([[2, 2], [3, 2]], 63, 63)]


def test_too_little_shared_memory_is_one_warning(monkeypatch, caplog):
    def fallocate(file, offset, size, real=os.posix_fallocate):
        if os.fstat(file).st_dev == Path("/dev/shm").stat().st_dev:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(file, offset, size)

    monkeypatch.setattr(os, "posix_fallocate", fallocate)
    with opened(per_worker=4, **specimen("Steps")) as envs:
        assert len(drive(envs, 3)[1]) == 4
    assert caplog.text.count("raise --shm-size") == 1


@pytest.mark.parametrize("manager", ["base", "subprocess", "native"])
def test_an_env_with_a_child_process_and_the_global_generator(manager):
    def starts(seed):
        env = specimen("vector", mode="SameStep", kind="Parent") if manager == "native" else specimen("Parent")
        with opened(seed=seed, manager=manager, **env) as envs:
            return drive(envs, 4)[0]["obs"]["luck"][[0, 3]].ravel().tolist()

    assert len(set(first := starts(0))) == 8
    assert first == starts(0)


@pytest.mark.parametrize(
    ("signum", "how"), [(signal.SIGINT, "block"), (signal.SIGTERM, "hold"), (signal.SIGKILL, "hold")]
)
def test_a_signal_ends_workers_that_are_stuck(signum, how):
    os.mkfifo("log")
    config = short("ppo", env={"manager": "subprocess", "per_worker": 8, **failing(how, at=2)})
    with open(os.open("log", os.O_RDWR)) as log:  # noqa: PTH123
        with started(DITASK, "train", "ppo", "--config", write_config(config)) as launcher:
            next(line for line in log if line.startswith("failing"))
            launcher.send_signal(signum)
            launcher.communicate(timeout=10)
        assert launcher.returncode == (-9 if signum == signal.SIGKILL else 128 + signum)


def test_a_slow_close_completes():
    with opened(2, per_worker=2, step_timeout=0.2, **specimen("Slow", close_s=0.7, log="log")) as envs:
        drive(envs, 1)
    assert sorted(notes("closed")) == sorted(notes("built"))


@pytest.mark.parametrize("settings", [{"manager": "base"}, {"per_worker": 2}])
def test_call_and_set_attr_reach_the_envs_and_survive_a_rebuild(settings):
    def wrapped(**kwargs):
        from tests.envs.specimens import Failing

        return gym.wrappers.TimeLimit(Failing(**kwargs), 100)

    envs = collector_envs(wrapped, **settings, kwargs=failing("raise", at=2)["kwargs"], info_keys="level")
    envs.set_attr("length", 4)
    with pytest.raises(PipelineError, match="exist only while the task runs"):
        envs.call("about")
    envs.open(range(1, 3))
    try:
        envs.reset()
        envs.set_attr("level", 7)
        assert [(env, length, info) for env, _, length, info, _ in drive(envs, 6)[1]] == [
            (1, 4, {"level": 7}),
            (2, 4, {"level": 7}),
        ]
        assert [about["extra"] for about in envs.call("about", [1])] == [[1], [1]]
        with pytest.raises(UsageError, match="Did you mean 'about'"):
            envs.call("abuot")
        with pytest.raises(RunError, match=r"collector env 1.* raised TypeError"):
            envs.call("about", 1, 2)
        assert envs.call("level") == [7, 7]
    finally:
        envs.close()


def test_set_attr_from_another_role_fails_in_one_process_too():
    def edit(steps, policy):
        steps.append(tag(Role.LEARNER)(lambda ctx: steps[0]._envs.set_attr("level", 1)))

    with pytest.raises(PipelineError, match="Give it the role 'collector'"):
        train(short("ppo"), edit)


LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("env", "chosen"),
    [
        (specimen("Steps"), "base manager, because a step takes"),
        (specimen("Slow", step_s=0.002), "subprocess manager, because a step takes"),
        ({"env_fn": lambda lock=LOCK: Slow(step_s=0.002)}, "base manager, because the env's function cannot be sent"),
        ({"id": "CartPole-v1", "manager": "base"}, "base manager, as env.manager says"),
        ({**specimen("Steps"), "step_timeout": 5}, "subprocess manager, because env.step_timeout is set"),
        (specimen("vector", mode="Disabled"), "native manager, because it is a vector env"),
    ],
)
def test_auto_chooses_and_says_why(env, chosen, caplog):
    with caplog.at_level(logging.INFO, "ding_like"), opened(2, **env):
        assert f"The collector's envs 0 to 1 have the {chosen}" in caplog.text


def test_a_function_that_cannot_travel_is_refused_by_subprocess():
    with pytest.raises(PayloadError, match="the env's function cannot be sent"):
        collector_envs(lambda lock=LOCK: Steps(), manager="subprocess").spaces  # noqa: B018


def test_info_keys_reach_the_metrics(caplog):
    summary = ding_like.train(short("ppo", env={**specimen("Steps"), "info_keys": ["level", "absent"]}))
    for role in ("collect", "eval"):
        rows = read_metrics(summary["run_dir"], f"{role}/return")
        assert {row[f"{role}/info/level"] for row in rows} == {0}
    assert caplog.text.count("No evaluation episode ended with 'absent'") == 1


@pytest.mark.parametrize("key", [{"step_timeout": 60}, {"start_timeout": 300.0}])
def test_a_time_out_holds_though_it_equals_the_usual_one(key):
    with opened(2, id="CartPole-v1", **key) as envs:
        assert envs._choice.manager == "subprocess"


@pytest.mark.parametrize("has_used_cuda", [False, True])
def test_once_cuda_is_in_use_the_spaces_are_read_in_a_fresh_interpreter(has_used_cuda, monkeypatch):
    def make():
        import sys

        import gymnasium

        return gymnasium.make("CartPole-v1" if "torch" in sys.modules else "Pendulum-v1")

    monkeypatch.setattr("torch.cuda.is_initialized", lambda: has_used_cuda)
    assert bool(collector_envs(make, per_worker=1).spaces.choices) != has_used_cuda
