"""Every signal that asks for an orderly end saves the run."""

import os
import signal
import sys
from pathlib import Path
from subprocess import PIPE

import pytest

from ding_like.system import signals
from tests.long_runs import assert_saved, goes_on, launched, light, stock
from tests.support import read_json, until


@pytest.mark.slow
def test_a_hang_up_saves_a_training_run():
    with launched(stock("train", 2), stderr=PIPE, text=True) as process:
        goes_on(process)
        os.killpg(process.pid, signal.SIGHUP)
        said = process.communicate(timeout=30)[1]
    assert process.returncode == 129
    assert "resource_tracker" not in said
    assert_saved()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("signum", "workers", "target"),
    [
        (signal.SIGHUP, 1, "group"),
        (signal.SIGHUP, 2, "launcher"),
        (signal.SIGHUP, 2, "node"),
        (signal.SIGXCPU, 1, "group"),
        (signal.SIGUSR1, 2, "every process"),
        (signal.SIGUSR2, 1, "every process"),
    ],
)
def test_a_stop_signal_saves(signum, workers, target):
    with launched(light(workers, ditask=workers == 1)) as process:
        goes_on(process)
        pids = {"group": [-process.pid], "launcher": [process.pid], "node": [read_json("run/nodes.json")[-1]["pid"]]}
        for pid in pids.get(target) or [each.pid for each in process.family()]:
            os.kill(pid, signum)
        assert process.wait(30) == (128 + signum if workers == 1 else -signum)  # a script dies of it in the end
    assert_saved()


@pytest.mark.parametrize("workers", [1, 2])
def test_nohup_is_respected(workers):
    with launched(light(workers, ditask=workers == 1), "trap '' HUP; exec \"$@\"") as process:
        goes_on(process)
        os.killpg(process.pid, signal.SIGHUP)
        goes_on(process)
        Path("finish").touch()
        assert process.wait(30) == 0


@pytest.mark.parametrize("handler", ["signal.signal(signal.SIGUSR1, print)", "faulthandler.register(signal.SIGUSR1)"])
def test_a_scripts_own_use_of_sigusr1_stays(handler):
    light(1)
    script = f"import faulthandler, light, signal; {handler}; light.main()"
    with launched([sys.executable, "-u", "-c", script], 'exec "$@" >said 2>&1') as process:
        goes_on(process)
        process.send_signal(signal.SIGUSR1)
        until(lambda: "light.py" in Path("said").read_text() or "frame" in Path("said").read_text())
        Path("finish").touch()
        assert process.wait(30) == 0


@pytest.mark.parametrize(
    ("first", "second", "stops_at_once"),
    [
        (signal.SIGHUP, signal.SIGHUP, False),
        (signal.SIGTERM, signal.SIGHUP, False),
        (signal.SIGXCPU, signal.SIGXCPU, False),
        (signal.SIGUSR1, signal.SIGTERM, False),
        (signal.SIGUSR1, signal.SIGINT, True),
        (signal.SIGTERM, signal.SIGTERM, True),
    ],
)
def test_only_a_deliberate_second_signal_cuts_a_save_short(first, second, stops_at_once, monkeypatch):
    history = signals.SignalHistory()
    assert not history.is_second(first)
    later = signals.time.monotonic() + 1
    monkeypatch.setattr(signals.time, "monotonic", lambda: later)
    assert history.is_second(second) == stops_at_once
