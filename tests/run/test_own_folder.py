"""A run writes only to its own folder, whatever happens to that folder's name."""

import os
import shutil
import signal
from contextlib import closing
from pathlib import Path
from subprocess import PIPE

import pytest

from ding_like.run import files, read_checkpoint
from ding_like.run.checkpoint import write_checkpoint
from ding_like.run.folder import RunFolder
from tests.long_runs import assert_saved, goes_on, launched, light, stock
from tests.pipelines import resume, train
from tests.support import read_json, read_metrics, short, until


def content(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def rename():
    Path("home/run").rename("home/old")
    return "home/old"


def rename_parent():
    Path("home").resolve().rename("elsewhere")
    Path("home").resolve().mkdir()
    return "elsewhere/run"


def retarget_link():
    Path("home").unlink()
    Path("other").mkdir()
    Path("home").symlink_to("other")
    return "disk/run"


def delete():
    shutil.rmtree("home/run")
    return "disk/run-rescued-*"


def empty():
    for path in Path("home/run").iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    return "disk/run-rescued-*"


@pytest.fixture
def home():
    Path("disk").mkdir()
    Path("home").symlink_to("disk")


@pytest.mark.slow
@pytest.mark.usefixtures("home")
@pytest.mark.parametrize("change", [rename, rename_parent, retarget_link, delete, empty])
def test_a_run_keeps_to_its_folder_when_another_takes_the_name(change, monkeypatch):
    monkeypatch.setattr("ding_like.data.replay.files.PART_BYTES", 4096)
    config, after = short("dqn", checkpoint={"every": 128}), {}
    other = train({**config, "run_dir": "other-run", "seed": 1})

    def meddle(ctx):
        if ctx.env_step == 448:
            after["pattern"] = change()
            shutil.copytree(other["run_dir"], "home/run", dirs_exist_ok=True)

    summary = train({**config, "run_dir": "home/run"}, lambda steps, policy: steps.append(meddle))
    (own,) = Path().glob(after["pattern"])
    assert content("home/run") == content(other["run_dir"])
    assert own.samefile(summary["run_dir"])
    assert read_json(own / "summary.json")["env_step"] == read_checkpoint(own / "ckpt/latest.safetensors")["env_step"]
    assert read_checkpoint(own / "ckpt/best.safetensors")["eval_return"] == summary["best_eval_return"]
    assert len(read_metrics(own, "eval/return")) == len(read_metrics(other["run_dir"], "eval/return"))
    assert [path.read_bytes().count(b"eval/return_std") for path in own.glob("tensorboard/*")] == [
        len(read_metrics(own, "eval/return"))
    ]
    log = (own / "logs/node-0.log").read_text()
    assert "has the pid" in log
    assert "Finished after" in log
    assert read_json(own / "status/node-0.json")["ended"]
    assert (own / "config.yaml").exists()
    assert resume({**config, "run_dir": str(own), "max_env_step": 704})["env_step"] == 704


@pytest.mark.usefixtures("home")
@pytest.mark.parametrize("change", [rename, delete])
def test_a_change_in_the_middle_of_a_write(change, monkeypatch):
    def sync(descriptor):
        if not patterns:
            patterns.append(change())
            RunFolder.create("home/run", "")

    patterns = []
    with closing(RunFolder.create("home/run", "")) as folder:
        folder.lock()
        monkeypatch.setattr(files.os, "fsync", sync)
        write_checkpoint(folder.checkpoint("latest"), {"step": 1})
    assert list(content("home/run")) == [Path("metrics.jsonl")]
    assert read_checkpoint(next(Path().glob(patterns[0])) / "ckpt/latest.safetensors") == {"step": 1}


@pytest.mark.usefixtures("home")
@pytest.mark.parametrize("change", [rename, delete])
def test_a_change_between_two_calls_of_run(change):
    with closing(folder := RunFolder.create("home/run", "")):
        folder.lock()
        folder.append_metrics([{"step": 1}])
    pattern = change()
    RunFolder.create("home/run", "")
    with closing(folder):
        folder.lock()
        folder.write_summary({"status": "finished"})
    assert list(content("home/run")) == [Path("metrics.jsonl")]
    assert folder.path.samefile(next(Path().glob(pattern)))


@pytest.mark.slow
@pytest.mark.parametrize("is_deleted", [False, True])
def test_the_nodes_and_their_launcher_keep_to_the_folder(is_deleted):
    with launched(light(2, "print('collecting')"), stdout=PIPE, stderr=PIPE) as process:
        goes_on(process)
        os.killpg(process.pid, signal.SIGSTOP)
        Path("far").mkdir()
        Path("run").rename("far/old")
        if is_deleted:
            shutil.rmtree("far/old")
        RunFolder.create("run", "")
        os.killpg(process.pid, signal.SIGCONT)
        own = until(lambda: [path.parents[1] for path in Path().rglob("status/node-1.json")])[0]
        os.kill(read_json(own / "nodes.json")[0]["pid"], signal.SIGKILL)
        process.communicate(timeout=30)
    assert content("run") == {Path("metrics.jsonl"): b""}
    assert read_json(own / "summary.json") == {"status": "failed"}
    assert "was killed by SIGKILL" in (own / "logs/node-0.log").read_text()
    assert "has the pid" in (own / "logs/node-1.log").read_text()


@pytest.mark.slow
def test_a_restart_resumes_the_renamed_folder():
    command = stock("train", 2, flags=["--auto-recover"], checkpoint={"every": 128})
    with launched(command, stderr=PIPE, text=True) as process:
        until(Path("run/ckpt/latest.safetensors").exists)
        Path("far").mkdir()
        Path("run").rename("far/old")
        RunFolder.create("run", "")
        os.kill(read_json("far/old/nodes.json")[0]["pid"], signal.SIGKILL)
        assert any("goes on from its checkpoint at" in line for line in process.stderr)
        goes_on(process, "far/old")
        process.terminate()
        said = process.communicate(timeout=30)[1]
    assert content("run") == {Path("metrics.jsonl"): b""}
    assert f"The run is in {Path('far/old').absolute()}" in said
    assert_saved("far/old")
