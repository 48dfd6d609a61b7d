import os
import shutil
import signal
import threading
import zlib
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch

import ding_like
from ding_like.config import compile_config
from ding_like.config.resuming import take_stored_config
from ding_like.data import ReplayBuffer
from ding_like.data.replay.files import ReplayFiles
from ding_like.envs import make_envs
from ding_like.errors import ConfigError, PayloadError, PipelineError, RunError, UsageError
from ding_like.framework import OnlineRLContext, Parallel, Role, tag, task
from ding_like.framework.middleware import CkptSaver
from ding_like.policy import PPOPolicy
from ding_like.run import read_checkpoint
from ding_like.run.folder import RunFolder
from ding_like.run.options import RunOptions, using_options
from ding_like.values.tensors import to_tree
from tests.envs.driving import specimen
from tests.nets import NormedNet
from tests.pipelines import Crash, crash_at, resume, train
from tests.support import DITASK, ROOT, ditask, read_json, read_metrics, run, short, started, write_config

pytestmark = pytest.mark.slow


def stored(algo, run_dir="run", **changes):
    return short(algo, **{"run_dir": run_dir, "checkpoint": {"every": 128}, **changes})


@tag(Role.COLLECTOR, writes=["trajectories", "env_step"])
def recite(ctx):
    """Rollouts that depend on the iteration alone, so that a resume loses no episode."""
    rng, shape = np.random.default_rng(ctx.total_step), (16, 8)
    floats = {
        name: rng.normal(3, 2, (*shape, *size)) for name, size in [("obs", [4]), ("next_obs", [4]), ("reward", [])]
    }
    rollout = {name: torch.from_numpy(values).float() for name, values in floats.items()}
    rollout |= {"action": torch.from_numpy(rng.integers(2, size=shape)), "logp": torch.full(shape, -0.7)}
    rollout |= {"terminated": torch.arange(16)[:, None].expand(shape) % 8 == 7, "truncated": torch.zeros(shape).bool()}
    ctx.trajectories = to_tree(rollout)
    ctx.env_step += 128


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_a_resumed_learner_ends_with_the_weights_of_one_that_never_stopped(algo):
    def config(run_dir):
        learn = {"learning_rate": {"start": 1e-2, "end": 0}} | (
            {"target_update": 300, "tau": 0.5} if algo == "dqn" else {}
        )
        sizes = {"replay": {"size": 300, "warmup": 200}, "collect": {"n_sample": 128}, "max_env_step": 1280}
        return stored(algo, run_dir, env={"normalize": True}, learn=learn, **sizes)

    def reciting(*more):
        def edit(steps, policy):
            steps[algo == "dqn"] = recite
            steps += more

        return edit

    whole = train(config("whole"), reciting(), NormedNet)
    with pytest.raises(Crash):
        train(config("run"), reciting(crash_at(512)), NormedNet)
    with pytest.raises(Crash):
        resume(config("run"), reciting(crash_at(1024)), NormedNet)
    resumed = resume(config("run"), reciting(), NormedNet)

    same = ["weights_sha256", "env_step", "train_iter", "eval_return", "best_eval_return"]
    assert [resumed[key] for key in same] == [whole[key] for key in same]
    best, wanted = (read_checkpoint(f"{name}/ckpt/best.safetensors") for name in ("run", "whole"))
    assert best["env_step"] == wanted["env_step"]
    assert [row["env_step"] for row in read_metrics("run", "resumed")] == [384, 896]


@pytest.mark.parametrize("algo", ["sac", "td3"])
def test_so_do_several_optimisers_a_temperature_and_priorities(algo):
    @tag(Role.COLLECTOR, writes=["trajectories", "env_step"])
    def steer(ctx):
        recite(ctx)
        rollout = ctx.trajectories
        rollout.obs, rollout.next_obs = rollout.obs[..., :3], rollout.next_obs[..., :3]
        rollout.action = rollout.reward[..., None].sin()

    def run_of(start, run_dir, *more):
        replay = {"size": 300, "prioritized": True, "nstep": 3}
        config = stored(algo, run_dir, collect={"n_sample": 128}, learn={"tau": 0.5, "compile": False}, replay=replay)
        return start(config, lambda steps, policy: steps.__setitem__(slice(None), [steer, *steps[1:], *more]))

    with pytest.raises(Crash):
        run_of(train, "run", crash_at(512))
    assert run_of(resume, "run")["weights_sha256"] == run_of(train, "whole")["weights_sha256"]


@pytest.mark.parametrize(("algo", "lag"), [("ppo", 1), ("dqn", 0)])
def test_a_checkpoint_resumes_alike_on_any_worker_count(algo, lag):
    ding_like.train(stored(algo, max_env_step=384, collect={"max_policy_lag": lag}))
    before = Path("run/metrics.jsonl").read_bytes()
    shutil.copytree("run", "copy")
    here = ding_like.train({"run_dir": "copy", "max_env_step": 640}, resume=True)
    ditask("train", "--resume", "--run-dir=run", "--set=max_env_step=640", "--parallel-workers=4")

    assert read_json("run/summary.json")["weights_sha256"] == here["weights_sha256"]
    assert (here["env_step"], here["train_iter"]) == (640, train(short(algo))["train_iter"])
    assert Path("run/metrics.jsonl").read_bytes().startswith(before)
    times = [row["wall_s"] for row in read_metrics("run")]
    assert times == sorted(times)


def test_episodes_that_are_not_restored_start_from_new_seeds_and_set_attributes_stay():
    starts, levels = [], []

    def edit(steps, policy):
        @tag(Role.COLLECTOR, reads=["env_step"])
        def level(ctx):
            levels.append(steps[0]._envs.call("level")[0])
            if ctx.env_step == 128:
                steps[0]._envs.set_attr("level", 7)

        steps[1:1] = [level, lambda ctx: starts.append(ctx.trajectories.obs["luck"][0].flatten().tolist())]

    env = specimen("Steps") | {"restore_timeout": 0}
    train(stored("ppo", max_env_step=128, env=env), edit)
    for total in (256, 384):
        resume(stored("ppo", max_env_step=total, env=env), edit)
    assert levels == [0, 7, 7]
    assert len(set(np.ravel(starts))) == 24


class Tally:
    def __init__(self, role):
        self.calls = 0
        tag(role)(self)

    def __call__(self, ctx):
        self.calls += 1
        task.log({f"{'own' if task.seat.size == 1 else 'shared'}/{task.seat.rank}": self.calls})

    def state_dict(self):
        return {"calls": torch.tensor(self.calls)}

    def load_state_dict(self, state):
        self.calls = int(state["calls"])


def test_users_state_and_kept_fields_are_those_of_one_iteration_though_the_collectors_run_ahead():
    def edit(steps, policy):
        def count(ctx):
            ctx.seen += [ctx.total_step]

        task.field("seen", default=[], keep=True)
        steps[1:1] = [Tally(Role.COLLECTOR), task.parallel(Tally(Role.LEARNER)), count]

    def main(go, total):
        go(stored("ppo", max_env_step=total, collect={"max_policy_lag": 2}), edit)
        return task.ctx.seen

    Parallel.runner(4)(main, train, 384)
    with pytest.raises(UsageError, match=r"Tally saved a state on each of 2 collector node.*this launch has 1"):
        main(resume, 640)
    assert read_json("run/summary.json")["status"] == "finished"
    assert Parallel.runner(3, roles="learner+evaluator,collector*2")(main, resume, 640)[0] == [0, 1, 2, 3, 4]
    for name in ("shared/0", "shared/1", "own/0"):
        assert [row[name] for row in read_metrics("run", name)] == [1, 2, 3, 4, 5]


def test_state_that_cannot_be_saved_is_named_before_the_first_step(caplog):
    def having(**hooks):
        return lambda steps, policy: steps.append(type("Odd", (), {"__call__": lambda self, ctx: 1 / 0, **hooks})())

    with pytest.raises(PipelineError, match="Odd needs both"):
        train(short("ppo"), having(state_dict=lambda self: {}))
    with pytest.raises(PayloadError, match=r"Odd\.guard is a lock"):
        train(short("ppo"), having(state_dict=lambda self: {"guard": threading.Lock()}, load_state_dict=print))
    train(stored("ppo"), lambda steps, policy: task.field("thing", default=print, keep=True))
    assert caplog.text.count("Checkpoints leave out ctx.thing") == 1


def test_a_kill_at_each_step_of_a_save_leaves_a_run_that_resumes(monkeypatch):
    """The folder is copied before each rename and removal, which is what a kill there would leave."""
    config, copies = stored("dqn", max_env_step=256, replay={"size": 150}, eval={"every": 128}), []

    def copying(real):
        def call(path, *args, **kwargs):
            if "status" not in str(path):
                copies.append(shutil.copytree("run", f"copy-{len(copies)}", ignore=shutil.ignore_patterns("status")))
            return real(path, *args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        patch.setattr("ding_like.data.replay.files.PART_BYTES", 4000)
        patch.setattr(os, "replace", copying(os.replace))
        patch.setattr(os, "unlink", copying(os.unlink))
        whole = train(config)
    assert len(copies) > 10
    for copy in copies:
        with (Path(copy) / "metrics.jsonl").open("a") as file:
            file.write('{"env_step": 1')
        resumed = resume({**config, "run_dir": copy})
        assert (resumed["env_step"], resumed["train_iter"]) == (whole["env_step"], whole["train_iter"])
        assert read_metrics(copy, "resumed")
        assert not list(Path(copy).glob("ckpt/**/*.partial"))


def test_a_finished_run_trains_no_further_and_says_why(caplog):
    first = train(stored("ppo"))
    assert resume(stored("ppo"))["weights_sha256"] == first["weights_sha256"]
    assert "already reached max_env_step" in caplog.text
    solved = train(stored("ppo", "solved", eval={"stop_value": 1}))
    assert resume(stored("ppo", "solved", eval={"stop_value": 1}))["env_step"] == solved["env_step"] == 256
    assert "already reached eval.stop_value" in caplog.text
    assert len(read_metrics("solved", "eval/return")) == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": {"activation": "tanh"}}, "model.activation is 'relu' there, and 'tanh' here"),
        ({"seed": 1, "replay": {"size": 5000}}, "seed is 0 there.*replay.size"),
        ({"env": {"kwargs": {"map_name": "8x8"}}}, r"had an env with observations Discrete\(16\)"),
    ],
)
def test_a_change_that_does_not_fit_is_refused_and_nothing_is_touched(changes, message):
    ding_like.train(stored("dqn", max_env_step=128, env={"id": "FrozenLake-v1"}))
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    with pytest.raises(ConfigError, match=message):
        ding_like.train({"run_dir": "run", "max_env_step": 256, **changes}, resume=True)
    assert {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()} == before


def test_another_module_or_a_damaged_file_is_refused():
    train(config := stored("dqn", max_env_step=128))
    with pytest.raises(ConfigError, match=r"does not fit the checkpoint: unused is .2. here, and missing there"):
        resume(config, model=NormedNet)
    with pytest.raises(UsageError, match="no CkptSaver"):
        resume(config, lambda steps, policy: steps.pop(-3))
    for path in [*Path("run/ckpt").rglob("*.safetensors")]:
        whole = path.read_bytes()
        path.write_bytes(whole[:-1])
        with nullcontext() if path.stem == "best" else pytest.raises(UsageError, match=f"{path.name}: it is cut short"):
            resume(config)
        path.write_bytes(whole)


@pytest.mark.parametrize(
    ("flags", "message"), [([], "Name its folder with --run-dir"), (["--run-dir=nowhere"], "nowhere does not exist")]
)
def test_resume_needs_a_run(flags, message):
    assert message in ditask("train", "ppo", "--env=CartPole-v1", "--resume", *flags, code=2).stderr
    assert list(Path().iterdir()) == []


def test_two_launchers_cannot_write_one_folder_but_the_next_can_after_a_kill():
    config = write_config(stored("ppo", max_env_step=10**9))
    with started(DITASK, "train", "--config", config) as first:
        assert any("steps" in line for line in first.stderr)
        with pytest.raises(UsageError, match="another launcher is writing"):
            ding_like.train({"run_dir": "run"}, resume=True)
        first.kill()
        first.wait()
    step = read_checkpoint("run/ckpt/latest.safetensors")["env_step"]
    assert ding_like.train({"run_dir": "run", "max_env_step": step + 128}, resume=True)["env_step"] == step + 128


@pytest.mark.parametrize(("place", "role"), [(1, Role.COLLECTOR), (4, Role.EVALUATOR)])
def test_an_interrupt_in_a_section_saves_a_whole_iteration(place, role):
    def edit(steps, policy):
        def stop(ctx):
            if not counters[:-2]:
                signal.raise_signal(signal.SIGINT)

        def count(ctx):
            ctx.walks += 1

        stop.due = lambda ctx: ctx.total_step == 3
        counters.extend([Tally(Role.LEARNER), Tally(Role.LEARNER)])
        task.field("walks", default=0, keep=True)
        steps.insert(place, tag(role)(stop))
        steps[:] = [counters[-2], count, *steps, counters[-1]]

    counters = []
    with pytest.raises(KeyboardInterrupt):
        train(config := stored("ppo", checkpoint={"every": None}), edit)
    assert resume(config, edit)["env_step"] == 640
    assert (counters[2].calls, counters[3].calls, task.ctx.walks) == (5, 5, 5)


def script():
    cfg = compile_config(short("ppo", max_env_step=128, learn={"learning_rate": 1.0}))
    cfg.learn.learning_rate /= 1000
    with task.start(ctx=OnlineRLContext()):
        task.use(recite).use(lambda ctx: None).use(CkptSaver(cfg, PPOPolicy(cfg, make_envs(cfg)[0].spaces))).run(1)


def test_a_scripts_run_keeps_its_own_changes_once_and_is_refused_by_the_stock_pipeline():
    with using_options(RunOptions("run")):
        script()
    for _ in range(2):
        take_stored_config(options := RunOptions("run"))
        with using_options(options):
            script()
        assert read_checkpoint("run/ckpt/latest.safetensors")["config"]["learn"]["learning_rate"] == 0.001
    with pytest.raises(UsageError, match="a pipeline of its own, with <lambda>, recite"):
        ding_like.train({"run_dir": "run"}, resume=True)


def test_a_run_without_a_checkpoint_refuses_changes_too():
    shutil.rmtree(Path(train(stored("ppo", max_env_step=128))["run_dir"]) / "ckpt")
    assert "seed is 0 there" in ditask("train", "--resume", "--run-dir=run", "--seed=4", code=2).stderr


def test_a_full_disk_is_one_clear_error_and_the_last_checkpoint_stays():
    train(config := stored("dqn", max_env_step=128, checkpoint={"every": 1024}, model={"hidden": [2]}))
    limited = ["sh", "-c", 'ulimit -f 80; exec "$@"', "-", DITASK]
    done = run(*limited, "train", "--resume", "--run-dir=run", "--set=max_env_step=2000", "--auto-recover", code=1)
    assert done.stderr.splitlines()[-1].startswith("ditask: cannot write ")
    assert "Traceback" not in done.stderr
    assert "retry" not in done.stderr
    assert read_checkpoint("run/ckpt/latest.safetensors")["env_step"] == 192  # the save of the changed settings
    assert resume({**config, "max_env_step": 256})["env_step"] == 256


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / ".lock").mkdir()  # root may write anywhere, but not into this
    with pytest.raises(UsageError, match=f"cannot write the run folder {tmp_path}"):
        RunFolder(tmp_path).lock()
    with pytest.raises(RunError, match=r"cannot write .*nodes.json"):
        RunFolder(tmp_path / "gone" / "too").write_nodes([])


@pytest.mark.parametrize("name", ["format-1-frames", "format-2"])
def test_a_replay_of_frames_comes_back_from_each_format(name):
    shutil.copytree(ROOT / "tests/run" / name, "run")
    ReplayFiles(buffer := ReplayBuffer(12), Path("run/ckpt/replay-0")).load(
        read_checkpoint("run/ckpt/latest.safetensors")["replays"][0]
    )
    rows = buffer.rows(4, 16)
    assert zlib.crc32(rows["obs"].tobytes() + rows["next_obs"].tobytes()) == 932621836
    assert ding_like.train({"run_dir": "run", "max_env_step": 24}, resume=True)["env_step"] == 24
    assert ding_like.train({"run_dir": "run", "max_env_step": 32}, resume=True)["env_step"] == 32


def test_a_run_of_format_3_opens_acts_and_resumes_with_all_its_state():
    shutil.copytree(ROOT / "tests/run/format-3", "run")
    assert ding_like.load_policy("run").act([1, 0, 0]).shape == (1,)
    before = read_checkpoint("run/ckpt/latest.safetensors")
    ding_like.train({"run_dir": "run", "max_env_step": 24, "learn": {"learning_rate": 0}}, resume=True)
    after = read_checkpoint("run/ckpt/latest.safetensors")
    assert (after["optimizer"]["steps"], after["actor_optimizer"]["steps"], after["replays"][0]["parts"]) == (
        3,
        3,
        [[0, 20]],
    )
    assert after["algorithm"]["log_temperature"] == before["algorithm"]["log_temperature"] != 0
    priorities = [it["task"]["middleware"]["learner"][0]["OffPolicyLearner"]["priorities"] for it in (before, after)]
    assert len(set(priorities[0]) & set(priorities[1]) - {1}) >= 2


def test_a_run_of_format_1_opens_acts_and_resumes():
    shutil.copytree(ROOT / "tests/run/format-1", "run")
    saved = read_checkpoint("run/ckpt/latest.safetensors")
    assert (saved["env_step"], saved["train_iter"], saved["optimizer"]["steps"]) == (256, 9, 9)
    assert ding_like.load_policy("run").act([0, 0, 0.1, 1]) in (0, 1)
    summary = ding_like.train({"run_dir": "run", "max_env_step": 384}, resume=True)
    assert (summary["env_step"], summary["train_iter"]) == (384, 15)
    assert read_checkpoint("run/ckpt/latest.safetensors")["normalizer"]["return"]["count"] == 384
