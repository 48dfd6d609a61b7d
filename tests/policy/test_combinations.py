"""The docs' table of what combines holds, cell by cell and with all of a row's parts together."""

import os
import re
import signal

import numpy as np
import onnxruntime
import pytest

import ding_like
from ding_like.config.algorithms import STOCK
from ding_like.errors import ConfigError, NodeError
from ding_like.framework import Parallel, Role, tag
from tests.pipelines import outcome, resume, train, weights_of
from tests.support import ROOT, short
from tests.toys import Roaming

PAGE = (ROOT / "docs/algorithms.md").read_text().partition("## What combines")[2].partition("\n## ")[0]
HEAD, _, *ROWS = ([it.strip(" `") for it in line.split("|")[1:-1]] for line in re.findall(r"(?m)^\|.*", PAGE))
TABLE = {algo: dict(zip(HEAD[1:], cells, strict=True)) for algo, *cells in ROWS}
REASONS = dict(re.findall(r"- \*\*(\w)\*\*: \w+ ([\w' ]+)", PAGE))
ACTIONS = {"Discrete": "discrete", "Several": "components", "Box": "boxes", "Mixed": "mixed"}
VALUES = {"model.rnn": "gru", "replay.nstep": 3, "replay.prioritized": True, "replay.hindsight": True}


def config_for(algo, columns, **changes):
    usual = "box" if algo == "td3" and "Masks" not in columns else "discrete"
    kwargs = {"actions": next((ACTIONS[it] for it in columns if it in ACTIONS), usual), "masked": "Masks" in columns}
    config = short(algo, env={"id": "tests.toys:Roaming", "kwargs": kwargs, "num": 8, "manager": "base"}, **changes)
    for key in VALUES.keys() & columns:
        section, name = key.split(".")
        config[section] = {**config.get(section, {}), name: VALUES[key]}
    if "model.rnn" in columns:
        config["model"]["rnn_size"] = 8
        config["learn"] = {**config.get("learn", {}), "sequence_length": 4, "batch_size": 32}
        config |= {"replay": {**config["replay"], "burn_in": 2, "size": 300}} if "replay" in config else {}
    return config


def everything(algo, actions, **changes):
    options = [it for it in ("Masks", *VALUES) if TABLE[algo][it] == "yes" and (it, actions) != ("Masks", "Box")]
    return config_for(algo, [actions, *options], **changes)


def test_the_page_has_every_algorithm():
    assert [*TABLE, "mappo", "qmix", "bc", "td3bc", "iql"] == list(STOCK)


@pytest.mark.slow
@pytest.mark.parametrize(("algo", "actions"), [("bc", "Mixed"), ("td3bc", "Box"), ("iql", "Discrete"), ("sac", "Box")])
def test_all_parts_together_learn_from_data(algo, actions):
    config = config_for("sac", [actions, *VALUES, *["Masks"] * (actions == "Discrete")], max_env_step=256)
    env = Roaming(**config["env"]["kwargs"])
    env.action_space.seed(0)

    def act(obs, action_mask):
        return env.action_space.sample(None if action_mask is None else action_mask.astype(np.int8))

    ding_like.record(env, act, 10, "rec")
    if algo != "sac":
        config = {key: config[key] for key in ("env", "model", "learn")} | {"algo": algo, "max_train_iter": 20}
        del config["env"]["num"]
        config["replay"] = {"burn_in": 2, "nstep": 3, "hindsight": True, "prioritized": algo != "bc"}
    assert ding_like.train(config, data="rec")["train_iter"]


@pytest.mark.slow
@pytest.mark.parametrize("algo", TABLE)
def test_each_cell_trains_or_is_refused_with_its_reason(algo):
    hashes = []
    for column, cell in TABLE[algo].items():
        config = config_for(algo, [column], max_env_step=192, eval={"every": None})
        if cell == "yes":
            summary = ding_like.train(config)
            assert summary["train_iter"], column
            hashes += [summary["weights_sha256"]] * (algo != "rainbow" or column not in VALUES)  # it has two by default
        else:
            with pytest.raises(ConfigError, match=REASONS[cell]):
                ding_like.train(config)
    assert len(set(hashes)) == len(hashes)


ALL_AT_ONCE = [
    (algo, actions) for algo in TABLE for actions in ("Discrete", "Box", "Mixed") if TABLE[algo][actions] == "yes"
]
ALL_AT_ONCE = [(algo, actions) for algo, actions in ALL_AT_ONCE if TABLE[algo]["Mixed"] != "yes" or actions == "Mixed"]


@pytest.mark.slow
@pytest.mark.parametrize(("algo", "actions"), ALL_AT_ONCE)
def test_all_parts_together_are_captured_and_exported(algo, actions, caplog):
    eager, captured = (
        train(everything(algo, actions, max_env_step=256, learn={"compile": it})) for it in (False, True)
    )
    assert "runs eagerly" not in caplog.text
    for name, weight in weights_of(captured).items():
        assert weight == pytest.approx(weights_of(eager)[name], abs=2e-3), name

    policy = ding_like.load_policy(captured["run_dir"])
    env = Roaming(**policy.config.env.kwargs)
    obs, info = env.reset(seed=0)
    for sample in (False, True):
        obs, *_, info = env.step(policy.act(obs, info.get("action_mask"), sample=sample))
    policy.export("policy.onnx", sample=actions != "Box")  # which compares it with the policy
    names = [end.name for end in onnxruntime.InferenceSession("policy.onnx").get_outputs() if "state" not in end.name]
    nested = {"Mixed": ["action.amount", "action.choice.0", "action.choice.1"], "Box": ["action.a", "action.b"]}
    assert names == nested.get(actions, ["action"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "actions", "before", "after"),
    [
        ("qrdqn", "Discrete", 4, 1),
        ("rainbow", "Discrete", 2, 4),
        ("pqn", "Discrete", 4, 2),
        ("tqc", "Box", 2, 4),
        ("crossq", "Discrete", 4, 1),
        ("ppo", "Mixed", 4, 1),
    ],
)
def test_all_parts_together_give_one_result_on_any_workers_and_after_a_kill(algo, actions, before, after):
    def killing_at(step):
        def kill(ctx):
            if ctx.env_step == step:
                os.kill(os.getpid(), signal.SIGKILL)

        return lambda steps, policy: steps.append(tag(Role.LEARNER, ["env_step"])(kill))

    config = everything(algo, actions, learn={"compile": True}, checkpoint={"every": 128})
    with pytest.raises(NodeError, match="SIGKILL"):
        Parallel.runner(before)(train, config | {"run_dir": "run"}, killing_at(512))
    resumed = Parallel.runner(after)(resume, config | {"run_dir": "run"}, killing_at(-1))[0]
    assert outcome(resumed) == outcome(train(config))
    assert all(np.isfinite(weight).all() for weight in weights_of(resumed).values())
