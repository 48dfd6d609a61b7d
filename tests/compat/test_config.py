import logging
import math
import pickle
from pathlib import Path

import pytest
import yaml
from easydict import EasyDict

from ding_like import compat
from ding_like.compat.experiment import Experiment
from ding_like.errors import ConfigError
from ding_like.run.options import STORED, RunOptions, using_options
from ding_like.values.tree import leaves
from tests.compat.support import POLICIES, Counting, compiled, configs, train
from tests.support import read_json, read_metrics


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "changes", "expected"),
    [
        (
            "ppo",
            {"policy.eval.evaluator.eval_freq": 10, "policy.collect.discount_factor": 0.9, "env.stop_value": 99},
            # Four gradient steps an iteration, so ten take three.
            {"eval.every": 48, "learn.discount": 0.9, "eval.stop_value": 99, "env.normalize": "reward"}
            | {"learn.recompute_advantage": True, "learn.max_grad_norm": 0.5, "model.shared": True},
        ),
        (
            "dqn",
            {"policy.nstep": 3, "policy.priority": True, "env.manager.max_retry": 5},
            {"learn.target_update": 800, "learn.discount": 0.97, "replay.nstep": 3, "replay.prioritized": True}
            | {"replay.beta": 0, "replay.warmup": 8, "replay.size": 1000, "env.max_retry": 5, "eval.stop_value": None},
        ),
        (
            "sac",
            {"policy.learn.auto_alpha": False, "policy.learn.learning_rate_q": "1e-3"},
            {"learn.temperature": 0.2, "learn.temperature_learning_rate": 0, "learn.learning_rate": 1e-3}
            | {"replay.warmup": 16, "model.actor_hidden": [64, 64], "learn.max_grad_norm": None},
        ),
        (
            "qrdqn",
            {"policy.model.num_quantiles": 7, "policy.priority": True, "policy.priority_IS_weight": True},
            {"algo": "qrdqn", "model.quantiles": 7, "model.dueling": False, "learn.target_update": 800}
            | {"replay.prioritized": True, "replay.beta": 0, "collect.eps.start": 0.95},
        ),
        (
            "rainbow",
            {"policy.model.v_max": 30, "policy.model.n_atom": 5},
            {"model.lowest_return": -10, "model.highest_return": 30, "model.atoms": 5, "model.sigma": 0.4}
            | {"env.normalize": "auto", "replay.nstep": 3, "replay.prioritized": True, "replay.alpha": 0.6},
        ),
        (
            "r2d2",
            {"policy.learn.target_update_theta": 0.5, "policy.collect.unroll_len": 4, "policy.model.lstm_type": "gru"},
            # Of a sequence's four steps, one is burn-in and one only gives a target.
            {"learn.sequence_length": 2, "replay.burn_in": 1, "learn.batch_size": 16, "collect.n_sample": 16}
            | {"algo": "dqn", "model.rnn": "gru", "learn.tau": 0.75, "learn.target_update": 1, "replay.size": 1000},
        ),
        (
            "discrete_sac",
            {},
            {"algo": "sac", "learn.temperature": 0.2, "learn.target_entropy": -2, "model.critic_hidden": [64, 64]},
        ),
        (
            "td3",
            {"policy.learn.noise": False, "policy.learn.actor_update_freq": 3, "policy.collect.noise_sigma": 0.3},
            {"learn.target_noise": 0, "learn.policy_delay": 3, "collect.noise": 0.3, "max_env_step": 64},
        ),
    ],
)
def test_keys_reach_their_native_counterparts(algo, changes, expected):
    native = dict(leaves(train(compiled(algo, changes))))
    assert {key: native[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"policy.learn.batch_sise": 8},
            "policy.learn.batch_sise is not supported. Did you mean 'policy.learn.batch_size'",
        ),
        ({"policy.batch_size": 8}, "Did you mean 'policy.learn.batch_size'"),
        ({"policy.multi_gpu": True}, "policy.multi_gpu is True.*--roles"),
        ({"policy.collect.unroll_len": 8}, "policy.collect.unroll_len is 8.*model.rnn"),
        ({"policy.learn.resume_training": True}, "resume_training.*--resume"),
        ({"wandb_logger.video_logger": True}, "wandb_logger.video_logger.*sink"),
        ({"mine": 1}, "mine is not supported.*under `user`"),
        ({"env.manager.retries": 1}, "env.manager.retries is not supported"),
        ({"policy.learn.batch_size": 1.5}, "policy.learn.batch_size should be a valid integer"),
        ({"policy.learn": 3}, "policy.learn should hold keys"),
        ({"policy.action_space": "mixed"}, "policy.action_space should be 'discrete', 'continuous' or 'hybrid'"),
        ({"policy.collect.n_sample": None}, "needs a value for policy.collect.n_sample"),
        ({"policy.type": "r2d2_gtrxl"}, "'r2d2_gtrxl' is not supported. Use PPO"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(changes, message):
    with pytest.raises(ConfigError, match=message):
        compiled("ppo", changes)


@pytest.mark.parametrize(
    ("algo", "changes", "message"),
    [
        ("r2d2", {"policy.learn.value_rescale": True}, "value_rescale is True.*env.normalize=reward"),
        ("r2d2", {"policy.collect.unroll_len": 3}, r"unroll_len is 3, but burnin_step \+ learn_unroll_len is 4"),
        ("r2d2", {"policy.nstep": 3}, "learn_unroll_len must be above policy.nstep"),
        ("r2d2", {"policy.model.lstm_type": "hpc"}, "lstm_type should be"),
        ("rainbow", {"policy.model.v_min": 10}, "v_min .* must be below"),
        ("qrdqn", {"policy.model.norm_type": "LN"}, "QRDQN does not support norm_type.*native algorithm"),
        ("discrete_sac", {"policy.model.twin_critic": False}, "always have two critics"),
        ("sac", {"env.continuous": False}, "has continuous actions.*discrete_sac"),
    ],
)
def test_what_an_algorithm_cannot_follow_is_refused(algo, changes, message):
    with pytest.raises(ConfigError, match=message):
        train(compiled(algo, changes))


@pytest.mark.parametrize(
    ("algo", "changes", "notice"),
    [
        ("qrdqn", {"policy.learn.kappa": 2}, "policy.learn.kappa has no effect"),
        ("rainbow", {}, "policy.other.eps has no effect"),
        ("discrete_sac", {"policy.other.eps.start": 1}, "policy.other.eps has no effect"),
        ("r2d2", {}, "DRQN differs"),
        ("ppo", {"policy.action_space": "hybrid"}, "Hybrid PPO differs"),
    ],
)
def test_other_maths_get_one_notice(algo, changes, notice, caplog):
    getattr(compat, POLICIES[algo])(compiled(algo, changes).policy)
    assert [message.startswith(notice) for message in caplog.messages] == [True]


def test_a_serial_pipeline_counts_r2d2s_replay_in_sequences_also_after_a_resume():
    compat.ENV_REGISTRY.register("counting")(Counting)
    main, create = configs("r2d2", {"policy.other.replay_buffer.replay_buffer_size": 50})
    both = main, create | {"env": {"type": "counting"}}
    compat.serial_pipeline(both, max_env_step=32)
    assert Experiment.latest("").cfg.replay.size == 200
    stored = yaml.safe_load(Path("run/config.yaml").read_text())
    with using_options(RunOptions(run_dir="run", resume=True, overrides=[(STORED, stored)])):
        compat.serial_pipeline(both, max_env_step=32)
    assert Experiment.latest("").cfg.replay.size == 200


def test_a_key_without_effect_gets_one_notice(caplog):
    changes = {"policy.load_path": "a.pth", "policy.learn.update_per_collect": 1, "policy.priority": False}
    with caplog.at_level(logging.WARNING, "ding_like"):
        cfg = compiled("ppo", changes | {"env.manager.shared_memory": False, "user.mine": 1, "env.mine": 2})
        cfg.policy.nstep = 3
        train(cfg)
    named = sorted(message.partition(" has no effect")[0] for message in caplog.messages)
    assert named == ["env.manager.shared_memory", "policy.learn.update_per_collect", "policy.load_path", "policy.nstep"]


def test_edits_count_until_the_policy_is_built_and_are_refused_after():
    cfg = compiled("dqn")
    cfg.policy.learn.learning_rate, cfg.env.stop_value = 0.5, 1000
    native = train(pickle.loads(pickle.dumps(cfg)))
    assert (native["learn"]["learning_rate"], native["eval"]["stop_value"]) == (0.5, 1000)

    compat.DQNPolicy(cfg.policy)
    cfg.policy.nstep = 3
    with pytest.raises(ConfigError, match=r"policy\.nstep has changed since the policy was built"):
        compat.eps_greedy_handler(cfg)


def test_flags_win_and_the_script_sees_them():
    flags = {"seed": 7, "max_env_step": 32, "env": {"num": 4}, "eval": {"every": 16}}
    with using_options(RunOptions(run_dir="chosen", overrides=[("--set", flags)])):
        cfg = compiled("ppo")
        assert (cfg.seed, cfg.env.collector_env_num, cfg.exp_name) == (7, 4, "chosen")
        assert train(cfg, steps=640)["env"]["num"] == 4
    assert [row["env_step"] for row in read_metrics("chosen", "eval/return")] == [16, 32]


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_a_budget_from_a_flag_needs_no_termination_checker(algo):
    with using_options(RunOptions(overrides=[("--set", {"max_env_step": 48})])):
        train(compiled(algo), steps=None)
    assert read_json("run/summary.json")["env_step"] == 48


def test_a_run_is_never_overwritten():
    for _ in range(3):
        train(compiled("dqn"), steps=16)
    assert len(list(Path().glob("run*/summary.json"))) == 3


def test_the_schedules_follow_di_engines_formulas():
    seen = []

    def note(ctx):
        native = Experiment.latest("").cfg
        seen.append((ctx.collect_kwargs.get("eps"), native.replay.beta, native.learn.learning_rate))

    buffer = compat.DequeBuffer(100)
    buffer.use(compat.PriorityExperienceReplay(buffer, IS_weight_power_factor=0.5, IS_weight_anneal_train_iter=4))
    train(compiled("dqn", {"policy.other.eps.decay": 16}), extra=[note], buffer=buffer)
    assert [eps for eps, _, _ in seen] == pytest.approx([0.1 + 0.85 * math.exp(-step) for step in range(4)])
    assert [beta for _, beta, _ in seen] == [0.5, 0.75, 1, 1]

    seen.clear()
    linear = {"policy.other.eps": {"type": "linear", "start": 0.9, "decay": 40}, "policy.random_collect_size": 16}
    train(compiled("dqn", linear), extra=[note])
    assert [eps for eps, _, _ in seen] == pytest.approx([1, 0.58, 0.26, 0.1])

    seen.clear()
    falling = {"policy.learn.learning_rate": 0.01, "policy.learn.lr_scheduler": {"epoch_num": 2, "min_lr_lambda": 0.2}}
    train(compiled("ppo", falling), extra=[note])
    assert [rate for _, _, rate in seen] == pytest.approx([0.01, 0.006, 0.002, 0.002])


@pytest.mark.slow
@pytest.mark.parametrize("algo", POLICIES)
def test_a_serial_pipeline_trains_a_registered_env(algo):
    compat.ENV_REGISTRY.register("counting")(Counting)
    main, create = configs(algo)
    Path("own_config.py").write_text(f"main_config, create_config = {main}, {create | {'env': {'type': 'counting'}}}")
    pipeline = compat.serial_pipeline_onpolicy if algo == "ppo" else compat.serial_pipeline

    pipeline("own_config.py", seed=1, max_train_iter=8)

    result = pickle.loads(Path("run/result.pkl").read_bytes())
    assert (result["train_iter"], result["eval_value"]) == (8, 40)
    assert read_json("run/summary.json")["status"] == "finished"


def test_an_env_of_dizoo_is_named_with_the_way_to_port_it():
    main, create = configs("dqn")
    create["env"] = {"type": "cartpole", "import_names": ["dizoo.classic_control.cartpole.envs.cartpole_env"]}
    with pytest.raises(ConfigError, match=r"'cartpole', but no env has that name.*copy its file"):
        compat.serial_pipeline((EasyDict(main), EasyDict(create)))


@pytest.mark.parametrize(
    ("name", "advice"),
    [("IQNPolicy", "Use PPO"), ("EnvSupervisor", "SubprocessEnvManagerV2"), ("to_ndaray", "'to_ndarray'")],
)
def test_a_missing_name_is_refused_with_what_to_use(name, advice):
    with pytest.raises(ImportError, match=f"has no {name}.*{advice}"):
        exec(f"from ding_like.compat import {name}")
    assert not hasattr(compat, name)


def test_a_key_without_effect_gets_a_notice_when_the_script_changes_it_later(caplog):
    cfg = pickle.loads(pickle.dumps(compiled("ppo", {"env.stop_value": 1e3})))
    compat.PPOPolicy(cfg.policy)
    assert caplog.text == ""
    cfg.policy.eval.evaluator.stop_value = 3
    compat.PPOPolicy(cfg.policy)
    assert caplog.text.count("policy.eval.evaluator.stop_value has no effect") == caplog.text.count("no effect") == 1
