"""Runs that go on until a test ends them, started in each of the ways that a user has."""

import json
import os
import subprocess
import sys
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from ding_like.run import read_checkpoint
from tests.support import DITASK, ROOT, _marked, read_json, short, until

STOCK = """
import json, sys

CONFIG = json.load(open("long.json"))

def main():
    from tests.pipelines import train
    train(CONFIG)

if __name__ == "__main__":
    way, workers = sys.argv[1], int(sys.argv[2])
    if way == "library":
        import ding_like
        ding_like.train(CONFIG, workers)
    elif workers == 1:
        main()
    else:
        from ding_like.framework import Parallel
        Parallel.runner(workers)(main)
"""

LIGHT = """
import os, pathlib, sys
from ding_like.framework import Parallel, tag, task
from ding_like.run.options import current_options, using_options

class Learner:
    def __call__(self, ctx):
        task.log({"step": ctx.total_step})
        if pathlib.Path("finish").exists():
            task.finish = True

    def on_run_end(self, ctx):
        return {"saved": True}

@tag("collector", writes="batch")
def collect(ctx):
    exec(pathlib.Path("collect.py").read_text(), {"ctx": ctx, "os": os, "pathlib": pathlib, "sys": sys})

def main():
    options = current_options()
    options.run_dir = "run"
    with using_options(options), task.start():
        task.use(collect).use(tag("learner", reads="batch")(Learner())).run()

if __name__ == "__main__":
    main() if sys.argv[1] == "1" else Parallel.runner(int(sys.argv[1]))(main)
"""


def stock(way, workers, algo="ppo", flags=(), **changes):
    """The command for a training run in the folder `run`."""
    config = short(algo, **{"max_env_step": 10**9, "run_dir": "run", **changes})
    Path("long.json").write_text(json.dumps(config))
    Path("long.py").write_text(STOCK)
    flags = ["--parallel-workers", workers, *flags]
    commands = {"train": [DITASK, "train", "--config=long.json", *flags], "main": [DITASK, "-m", "long.main", *flags]}
    return commands.get(way, [sys.executable, "long.py", way, workers])


def light(workers, collect="", ditask=False):
    """The same without torch. `collect` is the collector's code, and the file `finish` ends the run."""
    Path("light.py").write_text(LIGHT)
    Path("collect.py").write_text(collect)
    return [DITASK, "-m", "light.main"] if ditask else [sys.executable, "light.py", workers]


def goes_on(process, folder="run", by=2000):
    """Wait until the run has written more metrics."""

    def size():
        with suppress(FileNotFoundError):
            return Path(folder, "metrics.jsonl").stat().st_size
        return 0

    goal = size() + by
    until(lambda: size() > goal or process.poll() is not None)
    assert process.poll() is None


def assert_saved(folder="run"):
    summary = read_json(f"{folder}/summary.json")
    assert summary["status"] == "interrupted"
    assert (
        summary.get("saved") or read_checkpoint(f"{folder}/ckpt/latest.safetensors")["env_step"] == summary["env_step"]
    )


@contextmanager
def launched(command, shell="", **streams):
    """A process with these streams, or with a shell's redirections. No other process may outlast it for long."""
    mark = uuid.uuid4().hex
    environment = {**os.environ, "PYTHONPATH": f"{Path.cwd()}:{ROOT}", "TEST_MARK": mark}
    command = ["sh", "-c", shell, "sh", *command] if shell else command
    streams = {"stdin": subprocess.DEVNULL, **streams}
    with subprocess.Popen(map(str, command), env=environment, start_new_session=True, **streams) as process:
        process.family = lambda: _marked(mark)
        try:
            yield process
            until(lambda: not _marked(mark), 15)
        finally:
            for left in _marked(mark):
                with suppress(psutil.Error):
                    left.kill()
