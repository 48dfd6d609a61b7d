"""The fork server gets the launcher's import path, and the launcher's process stays as it was."""

import multiprocessing
import os
import sys
from pathlib import Path

import pytest

from ding_like.framework import Parallel
from ding_like.framework.parallel.launch.control_pipe import call_launcher
from ding_like.framework.parallel.launch.settings import Launch
from ding_like.framework.parallel.launcher import run_nodes
from tests.support import run

pytestmark = pytest.mark.usefixtures("light_nodes")


def test_a_launch_never_changes_the_environment(monkeypatch):
    """Even a short change can make another thread's `subprocess.Popen` fail."""
    changed = []
    with monkeypatch.context() as patch:
        for name in ("putenv", "unsetenv"):
            patch.setattr(os, name, lambda key, *_: changed.append(key))
        assert Parallel.runner(1)(lambda: 1) == [1]
    assert changed == []


SCRIPT = """
import gc, os, sys

def main():
    return gymnasium.importer != os.getpid(), os.environ.get("PYTHONSAFEPATH"), gc.isenabled()

sys.path.insert(0, os.path.abspath("it's: ü"))
import gymnasium

if __name__ == "__main__":
    from ding_like.framework import Parallel
    print(Parallel.runner(1)(main))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="there is no fork server")
def test_the_fork_server_preloads_the_copies_that_the_launcher_has():
    for path, text in {
        "it's: ü/gymnasium.py": "import os; importer = os.getpid()",
        "src/script.py": SCRIPT,
        "./selectors.py": "raise RuntimeError('the working folder is not on the path')",
    }.items():
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_text(text)
    env = {"DITASK_START_METHOD": "", "PYTHONSAFEPATH": ""}
    done = run(sys.executable, "src/script.py", env=env)
    assert (done.stdout, done.stderr) == ("[(True, '', True)]\n", "")


def test_no_other_thread_can_reap_a_node():
    listed, before = [], multiprocessing.active_children()
    run_nodes(Launch(1), call_launcher, [None], on_call=lambda _: listed.append(multiprocessing.active_children()))
    assert [set(children) - set(before) for children in listed] == [set()]
