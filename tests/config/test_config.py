import re
import threading
from pathlib import Path

import pytest
import torch
import yaml

from ding_like.config import compile_config
from ding_like.config.algorithms import STOCK, class_named, schema_of
from ding_like.config.schedule import Every
from ding_like.config.sources import read_assignment
from ding_like.errors import ConfigError
from ding_like.run.folder import RunFolder
from ding_like.run.options import RunOptions, using_options
from ding_like.run.plain_config import plain
from ding_like.run.yaml_text import Loader
from ding_like.values.tree import leaves
from tests.support import ROOT


def test_each_layer_wins_over_those_before_it():
    flags = [("--config", {"learn": {"epochs": 2, "batch_size": 2}}), ("--set", read_assignment("learn.epochs=3"))]
    script = {"algo": "ppo", "env": {"id": "CartPole-v1"}, "learn": {"epochs": 1, "batch_size": 1, "gae_lambda": 1}}
    with using_options(RunOptions(overrides=flags)):
        learn = compile_config(script).learn
    assert (learn.value_weight, learn.discount, learn.gae_lambda, learn.batch_size, learn.epochs) == (
        0.5,
        0.98,
        1,
        2,
        3,
    )


@pytest.mark.parametrize("algo", STOCK)
def test_every_preset_is_a_valid_config(algo):
    kind = class_named(algo)
    for preset in [kind.config_defaults, *kind.config_presets.values(), *kind.config_by_spaces.values()]:
        with using_options(RunOptions(stock=True)):  # so that a key which it does not use is refused
            assert dict(leaves(plain(compile_config({"algo": algo, **preset})))).items() >= dict(leaves(preset)).items()


def test_it_seeds_torch_and_writes_nothing(tmp_path):
    draws = [(compile_config({"algo": "ppo", "seed": seed}), torch.rand(1).item())[1] for seed in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"learn": {"lerning_rate": 1}}, "'learn.lerning_rate'. Did you mean 'learn.learning_rate'"),
        ({"learn": {"lr": 1}}, "The keys there are device, .*learning_rate"),
        ({"batch_size": 1}, "Did you mean 'learn.batch_size'"),
        ({"algo": "PPo2"}, "Did you mean 'ppo'"),
        ({"algo": None}, "algo should be a valid string"),
        ({"replay": {"size": 1.5}}, "replay.size should be a valid integer"),
        ({"seed": True}, "seed should be a number"),
        ({"learn": {"discount": 1.1}}, "learn.discount should be less than or equal to 1"),
        ({"learn": {"learning_rate": {"start": 1}}}, "needs the key learn.learning_rate.end"),
        ({"learn": {"device": "gpu"}}, "should be auto, cpu, cuda"),
        ({"learn": {"compile": "yes please"}}, "learn.compile should be auto, true or false"),
        ({"learn": 3}, "learn should hold keys"),
        ({"replay": {"size": 10}}, r"replay.warmup \(1000\) is above replay.size \(10\)"),
        ({"user": {"a": [threading.Lock()]}}, "user.a.0 is a lock"),
    ],
)
def test_a_mistake_is_refused_with_its_key(config, message):
    with pytest.raises(ConfigError, match=message):
        compile_config({"algo": "ppo", **config})


def test_one_end_of_a_default_schedule_can_be_set():
    assert compile_config({"algo": "dqn", "replay": {"beta": {"start": 0.5}}}).replay.beta == {"start": 0.5, "end": 1}


def test_rounding_is_announced(caplog):
    assert compile_config({"algo": "ppo", "collect": {"n_sample": 100}}).collect.n_sample == 104
    assert "from 100 to 104" in caplog.text


YAML = "# 学习率\nalgo: ppo\nmax_env_step: 1e6\nlearn:\n  learning_rate: 1e-4\nmodel:\n  # hidden: [8]\n"
JSON = '{\n\t"algo": "ppo", "max_env_step": 1e6, "learn": {"learning_rate": 1e-4}}'


@pytest.mark.parametrize(("name", "text"), [("a.yaml", YAML), ("a.json", JSON)])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them(name, text, encoding):
    Path(name).write_text(text, encoding=encoding, newline="\r\n")
    assert compile_config(name) == compile_config(
        {"algo": "ppo", "max_env_step": 10**6, "learn": {"learning_rate": 1e-4}}
    )


BOMB = "user:\n  a0: &a0 [1, 1]\n" + "".join(f"  a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(28))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "seed: 1\nseed: 2", "'seed' stands twice, at line 2"),
        ("a.json", '{"seed": 1, "seed": 2}', "'seed' stands twice"),
        ("a.yaml", "seed: [", "line 1"),
        ("a.yaml", "- 1", "must hold keys"),
        ("a.yaml", "seed: !!python/name:os.getcwd", "constructor"),
        pytest.param("a.yaml", BOMB, "at most 100,000 values", id="aliases"),
        pytest.param("a.yaml", "a: " + "[" * 5000, "32 levels", id="deep"),
        pytest.param("a.yaml", "#" * 2**21, "larger than", id="large"),
    ],
)
@pytest.mark.timeout(20)
def test_a_bad_file_is_refused_with_the_cause(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(ConfigError, match=f"{name}: .*{message}"):
        compile_config(name)


@pytest.mark.parametrize(
    ("text", "value"),
    [("a=1e-4", 1e-4), ("a = [64, 64]", [64, 64]), ("a=null", None), ("a=x=y", "x=y"), ("a={b: 1}", {"b": 1})],
)
def test_an_assignments_value_is_yaml(text, value):
    assert read_assignment(text) == {"a": value}


def test_a_stored_config_comes_back_the_same():
    free = {"items": "1e5", "word": "no", "tiny": 1e-9, "text": "é: #"}
    cfg = compile_config({"algo": "dqn", "env": {"id": "CartPole-v1", "kwargs": free}})
    RunFolder.create("run", "").write_config(plain(cfg))
    assert plain(compile_config("run/config.yaml")) == plain(cfg)
    assert plain(cfg)["env"]["kwargs"] == free


def test_a_period_does_not_drift():
    every = Every(1001)
    assert [step for step in range(256, 5200, 256) if every(step)] == [1024, 2048, 3072, 4096, 5120]


def test_the_docs_list_every_key_with_its_default():
    lines = (ROOT / "docs/config.md").read_text().partition("| Key |")[2].partition("\n## ")[0].splitlines()
    table = [line.split(" | ")[:2] for line in lines if line[:3] == "| `"]
    documented = {}
    for keys, defaults in table:
        keys, shown = re.findall("`(.+?)`", keys), defaults.partition(";")[0].replace("`", "")
        values = [None] if shown.startswith("|") else yaml.load(f"[{shown}]", Loader)
        documented |= zip(keys, values * len(keys) if len(values) == 1 else values, strict=True)
    defaults = schema_of(None)(algo="").model_dump() | {"algo": None}
    free_form = {"user": {}, "env.kwargs": {}, "env.eval_kwargs": {}, "agents.policies": {}, "agents.settings": {}}
    assert documented == dict(leaves(defaults)) | free_form


def test_a_choice_among_names_takes_any_letter_case():
    def config(case):
        env = {
            "id": case("CartPole-v1"),
            "manager": case("base"),
            "normalize": case("obs"),
            "step_timeout": case("auto"),
        }
        model = {"activation": case("relu"), "encoder": case("mlp"), "rnn": case("gru")}
        learn = {"device": case("cpu"), "compile": case("auto"), "precision": case("bf16")}
        cfg = plain(compile_config({"algo": case("ppo"), "env": env, "model": model, "learn": learn}))
        return cfg | {"env": cfg["env"] | {"id": None}}

    assert config(str.upper) == config(str)


@pytest.mark.parametrize(("given", "read"), [(True, True), ("False", False), ("0.5", 0.5), (1, 1.0), (1.5, None)])
def test_hindsight_is_a_switch_or_a_share(given, read):
    config = {"algo": "dqn", "replay": {"hindsight": given}}
    if read is None:
        with pytest.raises(ConfigError, match="true, false or a share from 0 to 1"):
            compile_config(config)
    else:
        assert repr(compile_config(config).replay.hindsight) == repr(read)
