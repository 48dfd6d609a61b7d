"""Ways to start runs and to read what they leave."""

import copy
import itertools
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

import ding_like

ROOT = Path(ding_like.__file__).parents[1]
EXAMPLES = ROOT / "ding_like" / "example"
DITASK = str(Path(sys.executable).with_name("ditask"))

_SHORT = {
    "ppo": {"collect": {"n_sample": 128}, "learn": {"batch_size": 48, "epochs": 2}},
    "dqn": {"collect": {"n_sample": 64}, "learn": {"updates": 3, "target_update": 128}, "replay": {"warmup": 100}},
    "a2c": {"collect": {"n_sample": 64}},
    "impala": {"env": {"id": "CartPole-v1", "num": 8}, "collect": {"n_sample": 64}},
}
_SHORT["sac"] = _SHORT["td3"] = {
    "env": {"id": "Pendulum-v1", "num": 8},
    "collect": {"n_sample": 64},
    "learn": {"updates": 3, "batch_size": 64},
    "replay": {"size": 10_000, "warmup": 100},
}
_SHORT["pqn"], _SHORT["qrdqn"], _SHORT["tqc"] = _SHORT["ppo"], _SHORT["dqn"], _SHORT["sac"]
_SHORT["rainbow"] = {**_SHORT["dqn"], "model": {"hidden": [32], "actor_hidden": [], "critic_hidden": [], "atoms": 11}}
_SHORT["crossq"] = {**_SHORT["sac"], "model": {"hidden": [32, 32], "critic_width": 32}}


def short(algo, **changes):
    """A config for a run of a few iterations, with sections changed key by key."""
    config = {
        "algo": algo,
        "max_env_step": 640,
        "env": {"id": "CartPole-v1"},
        "model": {"hidden": [32, 32]},
        "eval": {"every": 256, "episodes": 2, "stop_value": None},
        **copy.deepcopy(_SHORT[algo]),
    }
    for key, value in changes.items():
        config[key] = {**config.get(key, {}), **value} if isinstance(value, dict) else value
    return config


def write_config(config, path="short.json"):
    Path(path).write_text(json.dumps(config))
    return str(Path(path).absolute())


def read_json(path):
    return json.loads(Path(path).read_text())


def read_metrics(run_dir, having=None):
    rows = [json.loads(line) for line in (Path(run_dir) / "metrics.jsonl").read_text().splitlines()]
    return [row for row in rows if having is None or having in row]


@contextmanager
def started(*command, cwd=None, env=None, stdin=False):
    """A process that must leave no other process and no temporary file behind."""
    mark = uuid.uuid4().hex
    with tempfile.TemporaryDirectory() as scratch:
        environment = {**os.environ, "PYTHONPATH": str(ROOT), "TMPDIR": scratch, "TEST_MARK": mark, **(env or {})}
        pipes = {
            "stdin": subprocess.PIPE if stdin else subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "text": True,
        }
        with subprocess.Popen(map(str, command), cwd=cwd, env=environment, start_new_session=True, **pipes) as process:
            try:
                yield process
                if process.returncode == -9:  # its nodes need a moment to notice
                    psutil.wait_procs(_marked(mark), timeout=10)
                assert [left.cmdline() for left in _marked(mark)] == []
                assert list(Path(scratch).iterdir()) == []
            finally:
                for left in _marked(mark):
                    left.kill()


def _marked(mark):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("TEST_MARK") == mark:
                found.append(process)
    return found


def run(*command, code=0, timeout=100, **options):
    with started(*command, **options) as process:
        stdout, stderr = process.communicate(timeout=timeout)
    assert process.returncode == code, stderr
    return subprocess.CompletedProcess(command, code, stdout, stderr)


def until(condition, timeout=60):
    """For a state of another process that announces itself in no way."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def free_ports(count):
    """From this xdist worker's share of the ports below those that the kernel may give to any other socket."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    own = range(20_000 + worker, 32_768, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))
    return list(itertools.islice(filter(_is_free, random.SystemRandom().sample(own, len(own))), count))


def _is_free(port):
    with suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


def ditask(*flags, **options):
    return run(DITASK, *flags, **options)
