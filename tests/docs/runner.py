"""Runs the code blocks of the pages that it is given. Each command is a fork, so torch is imported once."""

import contextlib
import functools
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
import traceback
from pathlib import Path

import torch

import ding_like.entry.preloading  # noqa: F401
from ding_like.config.algorithms import class_if_any
from ding_like.entry import cli
from tests.support import EXAMPLES, ROOT, free_ports

BUDGET = "max_env_step=128 collect.n_sample=64 eval.episodes=1 eval.max_episode_steps=30"
OFFLINE_BUDGET = "max_train_iter=4 eval.episodes=1 eval.max_episode_steps=30"
ONLY_PARSED = re.compile(r"--platform |--world-size |10\.0\.0\.\d|^(ray|export|ditask board) ")
MY_MODULE = """
from tests.toys import Counting

def MyEnv(size=3):
    return Counting(size)
"""


def run_page(page):
    shutil.copytree(EXAMPLES, ".", dirs_exist_ok=True)
    Path("my_module.py").write_text(MY_MODULE)
    ports = free_ports(2)
    text = page.read_text().replace("--ports 50515", "--ports 50515,50516")
    text = text.replace("50515", str(ports[0])).replace("50516", str(ports[1]))
    for language, block in re.findall(r"^```(python|sh)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language == "sh":
            run_lines(block)
        elif name := re.match(r"# (\w+\.py)\n", block):
            Path(name[1]).write_text(block)
        else:
            forked(block, run_python, block)()


def run_lines(block):
    background = []
    for line in block.replace("\\\n", "").splitlines():
        for command in line.split(" && "):
            if not (words := shlex.split(command, comments=True)):
                continue
            if ONLY_PARSED.search(command):
                parse_only(words[words.index("ditask") + 1 :] if "ditask" in words else ["--plan"])
            elif words[-1] == "&":
                background.append(forked(line, run_command, words[:-1]))
            else:
                printed, promised = forked(line, run_command, words)(), line.partition("# prints ")[2]
                assert not promised or printed.split() == promised.split(), f"{line}\nprinted {printed}"
    for finish in background:
        finish()


def parse_only(arguments):
    command = cli.main.commands.get(arguments[0])
    (command or cli.main).make_context("ditask", arguments[bool(command) :])


def run_command(words):
    sys.path.insert(0, "")
    match words:
        case ["ditask", "sweep", *arguments]:
            budget = [] if "--resume" in arguments else [f"--set={setting}" for setting in BUDGET.split()]
            cli.main(["sweep", *arguments, *budget, "--seeds=1", *["--trials=1"] * ("--trials" in arguments)])
        case ["ditask", *arguments]:
            script = Path(arguments[arguments.index("--main") + 1]).stem + ".py" if "--main" in arguments else None
            if arguments[0] == "train" or (script and "compile_config" in Path(script).read_text()):
                is_offline = arguments[1] in ("bc", "td3bc", "iql")
                arguments += [f"--set={setting}" for setting in (OFFLINE_BUDGET if is_offline else BUDGET).split()]
                if script or (getattr(class_if_any(arguments[1]), "off_policy", False) and not is_offline):
                    arguments.append("--set=replay.warmup=64")
            cli.main(arguments)
        case ["python", script]:
            runpy.run_path(script, run_name="__main__")
        case ["make", target]:
            subprocess.run(["make", "--dry-run", target], cwd=ROOT, check=True)
        case ["pip", "install", what]:
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
            assert what in (".", *(f".[{extra}]" for extra in extras))
        case _:
            raise AssertionError("no rule runs this command")


def run_python(block):
    names = {"torch": torch, "nn": torch.nn, "functools": functools}
    for module in ("config", "envs", "policy", "framework", "framework.middleware"):
        exec(f"from ding_like.{module} import *", names)
    exec("cfg = compile_config({'algo': 'ppo', 'env': {'id': 'CartPole-v1'}})", names)
    exec("collector_env, _ = make_envs(cfg)", names)
    exec(block, names)


def forked(what, fn, argument):
    """Gives a function that waits for it, and returns what it printed."""
    printed = tempfile.TemporaryFile("w+")  # noqa: SIM115
    if not (pid := os.fork()):
        code = 0
        try:
            os.dup2(printed.fileno(), 1)
            fn(argument)
        except SystemExit as end:
            code = end.code
        except BaseException:
            traceback.print_exc()
            code = 1
        sys.stdout.flush()
        os._exit(code)

    def finish():
        with printed:
            assert os.waitpid(pid, 0)[1] == 0, f"this failed:\n{what}"
            printed.seek(0)
            return printed.read()

    return finish


if __name__ == "__main__":
    for page in map(Path, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            run_page(page)
