"""An algorithm of the user's, as `algo: module:Class`."""

import sys
from pathlib import Path
from typing import ClassVar

import pytest
import torch

import ding_like
from ding_like.config import Count, Key, compile_config
from ding_like.errors import ConfigError
from ding_like.example import reinforce
from ding_like.policy import DQNPolicy, Objective, PPOPolicy, SACPolicy
from tests.pipelines import build_policy, train
from tests.support import read_metrics, run, short
from tests.toys import Counting

REINFORCE = "ding_like.example.reinforce:Reinforce"


def own(kind):
    return f"tests.policy.test_own_algorithms:{kind.__name__}"


class Motionless(PPOPolicy):
    def loss(self, batch, progress):
        return super().loss(batch, progress)[0] * 0, {"progress": progress}


def test_it_is_chosen_by_name_and_told_the_progress():
    summary = ding_like.train({**short("ppo", log={"every": 1}), "algo": own(Motionless)})
    rows = read_metrics(summary["run_dir"], "learn/progress")
    assert [row["learn/progress"] for row in rows] == pytest.approx([0, 0.2, 0.4, 0.6, 0.8])


@pytest.mark.slow
def test_reinforce_is_short_and_learns_resumes_loads_and_exports():
    assert len(Path(reinforce.__file__).read_text().splitlines()) < 60
    config = {"algo": REINFORCE, "run_dir": "run", "env": {"id": "tests.toys:Detour"}, "collect": {"n_sample": 128}}
    assert ding_like.train(config | {"max_env_step": 1280})["train_iter"] == 10
    summary = ding_like.train({"run_dir": "run", "max_env_step": 2560}, resume=True)
    assert (summary["train_iter"], summary["eval_return"]) == (20, 4)
    policy = ding_like.load_policy("run")
    policy.export("policy.onnx")
    assert policy.act(0) == 1


def test_without_a_critic_ret_is_the_discounted_return():
    def edit(steps, policy):
        steps.append(lambda ctx: returns.extend(ctx.train_data.ret.tolist()))

    returns, sizes = [], {"max_env_step": 6, "env": {"num": 1}, "collect": {"n_sample": 6}}
    train({"algo": REINFORCE, "learn": {"discount": 0.5}, **sizes}, edit, env_fn=Counting)
    assert returns == [1.75, 1.5, 1] * 2


class Hasty(SACPolicy):
    config_defaults: ClassVar = {"learn": {"tau": 0.5, "discount": 0.5}}


def test_its_defaults_go_over_its_parents_and_under_the_config():
    learn = compile_config({"algo": own(Hasty), "env": {"id": "Pendulum-v1"}, "learn": {"discount": 0.9}}).learn
    assert (learn.batch_size, learn.learning_rate, learn.tau, learn.discount) == (256, 1e-3, 0.5, 0.9)
    assert compile_config({"algo": own(Motionless), "env": {"id": "CartPole-v1"}}).learn.epochs == 20
    assert compile_config({"algo": "only:a_label"}).learn.epochs == 10


@pytest.mark.parametrize(("algo", "kind"), [("sac", Hasty), ("mistyped:Hasty", Hasty), ("only:a_label", SACPolicy)])
def test_a_config_without_its_defaults_is_refused(algo, kind):
    with pytest.raises(ConfigError, match=f"lacks the defaults of {kind.__name__}"):
        kind(compile_config({"algo": algo}), build_policy(short("sac")).spaces)


def test_keys_are_checked_against_its_own_defaults():
    config = {**short("sac", max_env_step=64), "algo": own(Hasty)}
    assert ding_like.train(config | {"replay": {"warmup": 200_000}})["status"] == "finished"
    with pytest.raises(ConfigError, match=r"is above replay.size \(1000000\)"):
        ding_like.train(config | {"replay": {"warmup": 2_000_000}})


def test_a_script_that_names_its_own_class_runs_once():
    Path("mine.py").write_text(
        "from ding_like.config import compile_config\n"
        "class Mine: config_defaults = {'seed': 7}\n"
        "print(compile_config({'algo': 'mine:Mine'}).seed)\n"
    )
    assert run(sys.executable, "mine.py").stdout == "7\n"


class Keyed(DQNPolicy):
    config_keys: ClassVar = {"learn.atoms": Key(51, Count), "model.span": Key(10.0)}
    config_defaults: ClassVar = {"learn": {"target_update": 7}, "user": {"bonus": {"weight": 0.1}}}
    config_presets: ClassVar = {"CartPole-v[01]": {"model": {"span": 100}}}


class Redeclaring(DQNPolicy):
    config_keys: ClassVar = {"learn.target_update": Key(77, Count)}
    config_by_spaces: ClassVar = {"small observations": {"collect": {"eps": {"end": 0.2}}}}


def test_a_key_that_it_declares_anew_has_its_default_and_defaults_by_spaces_are_checked(monkeypatch):
    config = {"algo": own(Redeclaring), "env": {"id": "FrozenLake-v1"}}
    cfg = build_policy(config).cfg
    assert (cfg.learn.target_update, cfg.collect.eps) == (77, {"start": 1, "end": 0.2, "fraction": 0.1})
    for wrong in ({"small observation": {}}, {"large images": {"learn": {"target_update": -4}}}):
        monkeypatch.setattr(Redeclaring, "config_by_spaces", wrong)
        with pytest.raises(ConfigError, match="config_by_spaces of Redeclaring"):
            build_policy(config)


class AsItIs(DQNPolicy):
    pass


def test_it_has_keys_and_presets_of_its_own():
    cfg = compile_config({"algo": own(Keyed), "env": {"id": "CartPole-v1"}, "learn": {"atoms": 3}, "user": {"note": 1}})
    assert (cfg.learn.atoms, cfg.model.span, cfg.learn.target_update, cfg.learn.updates) == (3, 100, 7, 64)
    learn = build_policy({"algo": own(Keyed), "env": {"id": "FrozenLake-v1"}}).cfg.learn
    assert (learn.target_update, learn.learning_rate) == (7, {"start": 1e-3, "end": 0})


@pytest.mark.parametrize(
    ("algo", "changes", "message"),
    [
        (own(Keyed), {"learn": {"atom": 3}}, "Did you mean 'learn.atoms'"),
        (own(Keyed), {"learn": {"atoms": 0}}, "learn.atoms should be greater than or equal to 1"),
        (own(Keyed), {"model": {"span": "wide"}}, "model.span should be a valid number"),
        (own(Keyed), {"user": {"bonus": {"wieght": 1}}}, "no config key 'user.bonus.wieght'. Did you mean 'weight'"),
        (own(Keyed), {"user": {"bonus": {"weight": "O.5"}}}, "user.bonus.weight should be like its default"),
        (own(Keyed), {"learn": {"max_kl": 1}}, "does not use the config key learn.max_kl"),
        ("mistyped:Keyed", {"learn": {"atoms": 3}}, "there is no module 'mistyped'"),
        ("dqn", {"learn": {"atoms": 3}}, "unknown config key 'learn.atoms'"),
        ("dqn", {"learn": {"clip_ratio": 0.2}}, "dqn does not use the config key learn.clip_ratio"),
        ("sac", {"learn": {"epochs": 2}}, "sac does not use the config key learn.epochs"),
        ("ppo", {"replay": {"nstep": 2}}, "ppo does not use the config key replay.nstep"),
        ("pqn", {"model": {"log_std": 1}}, "pqn does not use the config key model.log_std"),
        ("td3", {"collect": {"eps": {"end": 0}}}, "td3 does not use the config key collect.eps.end"),
    ],
)
def test_a_key_that_is_wrong_or_would_change_nothing_is_refused(algo, changes, message):
    with pytest.raises(ConfigError, match=message):
        ding_like.train({"algo": algo, "env": {"id": "CartPole-v1"}, **changes})


@pytest.mark.parametrize("env", ["CartPole-v1", "FrozenLake-v1"])
def test_a_subclass_that_changes_nothing_gives_the_weights_of_its_base(env):
    config = {"env": {"id": env}, "max_env_step": 1152, "eval": {"every": None, "episodes": 1}}
    config["learn"] = {"compile": False}  # `auto` captures only stock code, and a captured update rounds differently
    stock, subclass = (ding_like.train(config | {"algo": algo}) for algo in ("dqn", own(AsItIs)))
    assert stock["train_iter"] > 0
    assert stock["weights_sha256"] == subclass["weights_sha256"]


class Echoing(SACPolicy):
    def list_objectives(self):
        def loss(batch, progress):
            return self.extra.square(), {"entropy": progress * 0 + 7}

        self.extra = torch.ones((), requires_grad=True)
        return [*super().list_objectives(), Objective(loss, [self.extra], "extra", every=2)]


def test_a_further_objective_trains_its_own_tensor_and_logs_under_its_own_name():
    summary = ding_like.train({**short("sac", log={"every": 1}), "algo": own(Echoing)})
    first, *_, last = read_metrics(summary["run_dir"], "learn/extra_loss")
    assert last["learn/extra_loss"] < first["learn/extra_loss"]
    assert last["learn/entropy"] < last["learn/extra_entropy"] == 7


class OneStep(DQNPolicy):
    def loss(self, batch, progress):
        return (self.forward(batch)["q"][:, 0] - batch["reward"]).square().mean(), {}


class Unnamed(DQNPolicy):
    def list_objectives(self):
        return [Objective(self.loss, list(self.model.parameters()))] * 2


class Wide(DQNPolicy):
    def loss(self, batch, progress):
        return self.bootstrapped(batch, torch.zeros(1, 64))


class Chatty(DQNPolicy):
    def loss(self, batch, progress):
        return super().loss(batch, progress)[0], {"rows": 64.0}


@pytest.mark.parametrize(
    ("kind", "replay", "message"),
    [
        (OneStep, {"nstep": 2}, "replay.nstep is above 1, but OneStep takes its target from one step's reward"),
        (OneStep, {"prioritized": True}, "replay.prioritized needs each row's error, but the algorithm gives none"),
        (Unnamed, {}, "each further objective a name of its own"),
        (Wide, {}, r"takes a next_value of \[64, ...\], not \[1, 64\]"),
        (Chatty, {}, "'rows' must be a tensor of one number, such as a mean, but is a float"),
    ],
)
def test_what_it_would_get_wrong_in_silence_is_refused(kind, replay, message):
    with pytest.raises(ConfigError, match=message):
        ding_like.train({**short("dqn", replay=replay), "algo": own(kind)})
