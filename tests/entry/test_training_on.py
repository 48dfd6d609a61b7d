"""Which settings a resumed run has, and how much a crash can lose."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import ding_like
from ding_like.config.resuming import stored_config
from ding_like.errors import UsageError
from ding_like.framework import Role, tag, task
from ding_like.run import read_checkpoint
from tests.pipelines import resume, train
from tests.quizzes import quiz
from tests.support import ROOT, short


def eps_of(go, steps, limit=None, **changes):
    seen = []

    @tag(Role.LEARNER, reads=["collect_kwargs"], writes=["finish"])
    def note(ctx):
        seen.append(ctx.collect_kwargs["eps"])
        task.finish = len(seen) == limit

    go(short("dqn", run_dir="run", max_env_step=steps, **changes), lambda steps, _: steps.append(note))
    return seen


def test_exploration_never_rises_when_the_run_gets_longer():
    seen = eps_of(train, 1280, limit=2) + eps_of(resume, 12_800, limit=3) + eps_of(resume, 12_800, limit=32)
    assert seen == sorted(seen, reverse=True)
    assert seen[2] == seen[10] > seen[-1] == pytest.approx(0.04)


def test_unless_its_own_keys_ask_for_that():
    eps_of(train, 640)
    assert eps_of(resume, 64_000, limit=1, collect={"eps": {"start": 0.5}})[0] > 0.4


def test_one_line_gives_the_old_and_new_value_of_each_schedule(caplog):
    ding_like.train(short("ppo", run_dir="run"))
    ding_like.train({"run_dir": "run", "max_env_step": 1024}, resume=True)
    assert "learn.learning_rate goes from 0.0002 to 0.0005, and learn.clip_ratio goes from 0.04 to 0.1" in caplog.text


DAMAGE = {
    "a digit": lambda text: text.replace("discount: 0.98", "discount: 0.18"),
    "cut": lambda text: text[: text.index("learn:")],
    "empty": lambda text: "",
    "garbage": lambda text: "\0{",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_resume_has_the_settings_of_the_checkpoint_or_is_refused(damage, caplog):
    ding_like.train(short("ppo", run_dir="run", learn={"entropy_weight": 0.02}))
    config, then = Path("run/config.yaml"), read_checkpoint("run/ckpt/latest.safetensors")["config"]
    config.write_text(DAMAGE[damage](config.read_text()))
    shutil.copytree("run", "unsaved", ignore=shutil.ignore_patterns("ckpt"))
    ding_like.train({"run_dir": "run", "max_env_step": 768}, resume=True)
    assert read_checkpoint("run/ckpt/latest.safetensors")["config"] == then | {"max_env_step": 768}
    assert "goes on with its checkpoint's settings" in caplog.text
    with pytest.raises(UsageError, match=r"config\.yaml"):
        ding_like.train({"run_dir": "unsaved"}, resume=True)


class Crash(Exception):
    pass


def crash_at(iteration):
    def crash(ctx):
        if ctx.total_step == iteration:
            raise Crash

    return lambda steps, _: steps.insert(0, tag(Role.LEARNER)(crash))


def test_settings_that_a_resume_changed_outlast_a_crash():
    train(config := short("ppo", run_dir="run"))
    with pytest.raises(Crash):
        resume(config | {"max_env_step": 1024}, crash_at(7))
    assert stored_config("run")["max_env_step"] == 1024


def test_a_run_saves_by_the_clock_without_changing_its_result():
    often = short("ppo", run_dir="run", checkpoint={"every_s": 1e-6})
    with pytest.raises(Crash):
        train(often, crash_at(3))
    assert read_checkpoint("run/ckpt/latest.safetensors")["env_step"] == 3 * 128
    assert train(often | {"run_dir": None})["weights_sha256"] == train(short("ppo"))["weights_sha256"]


def as_released(text):
    """A stored config without the keys that came after format 3."""
    text = re.sub(r"(?m)^(#.*| *(take_over_wrappers|scale_inputs|max_kl|train_mode|sample|every_s):.*)\n", "", text)
    for key, seconds in {"start": 300.0, "reset": 120.0, "step": 60.0}.items():
        text = text.replace(f"{key}_timeout: auto", f"{key}_timeout: {seconds}")
    return text


def test_a_config_that_an_earlier_version_stored_keeps_its_arithmetic():
    old = {"model": {"scale_inputs": False}, "learn": {"max_kl": None, "train_mode": True}}
    old["learn"]["clip_ratio"] = {"start": 0.2, "end": 0}  # a schedule has other leaves than a number
    env = quiz("as_in_cleanrl", dtype="int64") | {"normalize": True, "take_over_wrappers": False}
    wanted = ding_like.train(short("ppo", run_dir="run", env=env, **old))
    Path("old.yaml").write_text(as_released(Path("run/config.yaml").read_text()))
    assert "scale_inputs" not in Path("old.yaml").read_text()
    again = ding_like.train("old.yaml")
    assert again["weights_sha256"] == wanted["weights_sha256"]
    assert Path(again["run_dir"], "config.yaml").read_text() == Path("run/config.yaml").read_text()


def test_a_run_of_format_4_opens_acts_and_resumes_with_its_open_episodes_and_ticket(caplog):
    shutil.copytree(ROOT / "tests/run/format-4", "run")
    policy, then = ding_like.load_policy("run"), read_checkpoint("run/ckpt/latest.safetensors")
    assert [policy.act(np.float32(obs)) for obs in ([3000, 3000], [7000, 3000])] == [0, 1]
    assert ding_like.train({"run_dir": "run", "max_env_step": 1792}, resume=True)["eval_return"] == 5
    assert (len(then["task"]["sections"]["collector"]["open"]), "start afresh" in caplog.text) == (1, False)
    now = read_checkpoint("run/ckpt/latest.safetensors")
    assert now["optimizer"]["steps"] > then["optimizer"]["steps"]
    assert now["model"]["encoder.parts.0.scaler.moments"][0, 0] >= then["model"]["encoder.parts.0.scaler.moments"][0, 0]
