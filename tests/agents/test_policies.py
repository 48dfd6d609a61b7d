"""Who plays which agent, what is refused, and what a run offers afterwards."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import ding_like
from ding_like.config import compile_config
from ding_like.config.algorithms import STOCK
from ding_like.entry import evaluation, export
from ding_like.envs import make_envs
from ding_like.errors import ConfigError, RunError, UsageError
from ding_like.framework import OnlineRLContext, Role, tag, task
from ding_like.framework import middleware as stock
from ding_like.framework.middleware import Trainer
from ding_like.policy import DQNPolicy, Policies, PPOPolicy
from ding_like.run import read_checkpoint
from tests.agents import games
from tests.support import read_metrics, short

GAMES = "tests.agents.games"
CONTINUOUS = ("tqc", "crossq", "td3")


def evaluated(run_dir, **flags):
    given = {"episodes": None, "seed": None, "env": None, "video": False, "which": "latest", "model": None} | flags
    return json.loads(evaluation.command(run_dir, as_json=True, encoder=None, **given))


def policies_of(game="AtOnce", algo="ppo", build=None, **changes):
    cfg = compile_config(games.config(algo, game, **changes))
    return Policies(cfg, make_envs(cfg)[0].spaces, build)


def test_agents_with_equal_spaces_share_a_policy_that_tells_them_apart():
    policies = policies_of()
    assert policies.players == {"cat_0": "cat", "cat_1": "cat", "cat_2": "cat", "mouse": "mouse"}
    assert list(policies.by_name["cat"].spaces.observation) == ["action_mask", "seen", "agent_index"]
    assert policies.by_name["mouse"].spaces.observation == games.AtOnce().observation_space("mouse")
    plain = policies_of(agents={"tell_apart": False, "policies": {"cat_*": "pack", "cat_1": "loner"}})
    assert list(plain.players.values()) == ["pack", "loner", "pack", "mouse"]
    assert plain.by_name["pack"].spaces.observation == games.AtOnce().observation_space("cat_0")


def test_a_policy_with_another_algorithm_has_that_ones_defaults_under_the_users_keys():
    cfg = compile_config({"algo": "ppo", "env": {"id": f"{GAMES}:AtOnce"}, "learn": {"discount": 0.5}})
    mouse = Policies(cfg, make_envs(cfg)[0].spaces, {"mouse": DQNPolicy}).by_name["mouse"].cfg
    assert (mouse.algo, mouse.model.hidden, mouse.learn.discount, mouse.collect.n_sample) == (
        "dqn",
        [256] * 2,
        0.5,
        2048,
    )
    assert mouse.learn.updates == 2048 // 4
    assert cfg.agents.settings.mouse.algo == "dqn"


@pytest.mark.slow
@pytest.mark.parametrize(
    "algo", [it for it in STOCK if it not in ("ppo", "dqn", "mappo", "qmix", "bc", "td3bc", "iql")]
)
def test_every_algorithm_trains_independent_learners(algo):
    env = {"kwargs": {"mouse_glides": algo in CONTINUOUS}}
    agents = {"policies": {"cat_*": "random"}} if algo in CONTINUOUS else {}
    config = games.config(algo, "InTurns", env=env, agents=agents, max_env_step=384, eval={"every": None})
    summary = ding_like.train(config | ({"replay": {"warmup": 20, "size": 500}} if "replay" in config else {}))
    name = "learn/loss" if agents else "learn/mouse/loss"
    assert summary["train_iter"] > 0
    assert np.isfinite(summary["eval_return"]) or not read_metrics(summary["run_dir"], name)


@pytest.mark.parametrize(
    ("agents", "message"),
    [
        ({"policies": {"mice": "p"}}, "'mice', which matches no agent. The env has 'cat_0'"),
        ({"policies": {"*": "p"}}, "gives 'cat_0' and 'mouse' the one policy 'p'"),
        ({"policies": {"cat_*": "p", "*_1": "q"}}, "the agent 'cat_1' both 'p' and 'q'"),
        ({"policies": {"*": "random"}}, "no policy to train"),
        ({"train": "cats"}, "names the policy 'cats'.*Did you mean 'cat'"),
        ({"settings": {"cat": {"env": {"num": 2}}}}, "env.num, which all policies share"),
        ({"settings": {"cat": {"learn": {"rate": 2}}}}, "for the policy 'cat', unknown config key 'learn.rate'"),
        ({"settings": {"cat": {"algo": "td3"}}}, "for the policy 'cat', which plays 'cat_0'"),
        ({"policies": {"mouse": f"{GAMES}:absent"}}, "of the agent 'mouse'.*no function"),
        ({"policies": {"mouse": f"{GAMES}:illegal"}}, "of the agent 'mouse' chose .*, which the action_mask forbids"),
        ({"policies": {"mouse": f"{GAMES}:outside"}}, "of the agent 'mouse' chose 9, which is outside Discrete"),
        ({"policies": {"mouse": "./nowhere"}}, "'./nowhere' is neither random nor module:function"),
        ({"policies": {"mouse": "my.flee"}}, "a new policy named 'my.flee'. Write module:function"),
        ({"policies": {"mouse": "randon"}}, "a new policy named 'randon'. Write random"),
        ({"self_play": {"sides": [["cat_*"], ["cat_0", "mouse"]]}}, "the agent 'cat_0' in 2"),
        ({"self_play": True, "policies": {"cat_*": "random"}}, "two sides that train, but has only 'mouse'"),
    ],
)
def test_a_wrong_mapping_is_refused_before_training(agents, message):
    with pytest.raises((UsageError, RunError), match=message):
        ding_like.train(games.config("ppo", "AtOnce", agents=agents, run_dir="run"))
    assert not Path("run/ckpt/latest.safetensors").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "how", "message"),
    [
        ("Broken", "vanishes", "'mouse' has left env.agents, but is neither terminated nor truncated"),
        ("Broken", "stays", "'mouse' is terminated or truncated, but is still in env.agents"),
        ("Broken", "unpaid", "'mouse' has acted, but is missing from the rewards"),
        ("Broken", "blind", "'mouse', it has no observation"),
        ("Broken", "shape", r"'mouse', its observation is a ndarray of shape \(3,\)"),
        ("Broken", "nan", "observation of its agent 'mouse' holds nan"),
        ("Broken", "infinite", "reward of its agent 'mouse' holds inf"),
        ("Broken", "stuck", "'mouse', its action_mask allows no action"),
        ("Broken", "stranger", "'mouse_2' is not among its possible_agents"),
        ("Broken", "late", "the reward 1 to 'mouse', which has not acted"),
        ("BrokenTurns", "lingers", "'a' has ended, but is selected again"),
        ("BrokenTurns", "hoards", "gives 'a' the reward 5, but env.rewards has given it 4"),
        ("BrokenTurns", "vanishes", "'a' has left env.agents without a last turn"),
    ],
)
def test_an_env_that_breaks_the_contract_is_named_with_its_agent(game, how, message):
    with pytest.raises(RunError, match=f"collector env .*{message}"):
        ding_like.train(games.config("ppo", game, env={"kwargs": {"how": how}}, run_dir="run", log={"every": 1}))
    assert not Path("run/metrics.jsonl").exists() or not read_metrics("run", "learn/loss")


def test_what_does_not_suit_the_number_of_agents_is_refused():
    with pytest.raises(ConfigError, match="MAPPOPolicy is for an env with several agents"):
        ding_like.train(short("ppo") | {"algo": "mappo"})
    with pytest.raises(ConfigError, match=r"agents\.self_play is set, but the env has only one agent"):
        ding_like.train(short("ppo", agents={"self_play": True}))
    with pytest.raises(ConfigError, match="Build them all with Policies"):
        PPOPolicy(policies_of().cfg, policies_of().spaces)
    with pytest.raises(ConfigError, match="qmix needs agents that act at once"):
        policies_of("InTurns", "qmix")
    with pytest.raises(ConfigError, match=r"as one team, but agents\.self_play has them on different sides"):
        policies_of("Signal", "qmix", agents={"self_play": True})
    with pytest.raises(ConfigError, match=r"`logits` depends on obs\['team_state'\]"):
        policies_of("WithState", "mappo", model={"module": f"{GAMES}:peeking"})


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (
            lambda cfg, cat, mouse: stock.gae_estimator(cat.cfg, cat.learn_mode),
            r"write for_policy\(NAME, gae_estimator",
        ),
        (lambda cfg, cat, mouse: stock.for_policy("cats", stock.gae_estimator(cat.cfg, cat.learn_mode)), "mean 'cat'"),
        (lambda cfg, cat, mouse: stock.for_policy("cat", stock.gae_estimator(cfg, cat.learn_mode)), "another cfg"),
        (lambda cfg, cat, mouse: stock.for_policy("cat", stock.gae_estimator(cat.cfg, mouse.learn_mode)), "learn_mode"),
        (lambda cfg, cat, mouse: stock.for_policy("cat", Trainer(cat.cfg, cat.learn_mode)), "of the policy 'mouse'"),
    ],
)
def test_a_script_that_mixes_its_policies_up_is_refused(step, message):
    policies = policies_of()
    with task.start(ctx=OnlineRLContext()):
        task.use(stock.StepCollector(policies.cfg, policies.collect_mode, make_envs(policies.cfg)[0]))
        task.use(step(policies.cfg, *policies.by_name.values()))
        task.use(lambda ctx: None)
        with pytest.raises(UsageError, match=message):
            task.run()


@pytest.mark.parametrize("form", ["env", "parallel_env"])
def test_a_wrapped_env_may_keep_a_plain_value_as_its_state(form):
    assert policies_of(f"pettingzoo.classic.rps_v2:{form}", "mappo").agents.state is None


def test_returns_are_logged_for_each_agent_and_for_the_team():
    agents = {"policies": {"b": "random"}}
    for given, mean, team in (({}, 7.5, 15), (agents, 5, 5)):
        run_dir = ding_like.train(games.config("ppo", "Relay", env={"kwargs": {"is_cut": False}}, agents=given))[
            "run_dir"
        ]
        for top in ("collect", "eval"):
            row = read_metrics(run_dir, f"{top}/return")[-1]
            assert [row[f"{top}/{it}return"] for it in ("a/", "b/", "", "team_")] == [5, 10, mean, team]
        assert evaluated(run_dir)["agents"] == {"a": 5, "b": 10}


def test_lbforagings_time_limit_is_no_termination():
    cfg = compile_config(games.config("qmix", "lbforaging:Foraging-2s-8x8-2p-2f-coop-v3"))
    envs = make_envs(cfg)[0]
    envs.open(range(1))
    envs.reset()
    lengths = [episode.length for _ in range(50) for episode in envs.step(np.zeros((1, 2)))]
    assert (lengths, envs.outcome["next_obs"]["status"][0, 1:3].tolist()) == ([50], [[False] * 2, [True] * 2])
    envs.close()


@tag(Role.LEARNER, reads=["trajectories"], writes=["trajectories"])
def zero_rewards(ctx):
    ctx.trajectories.reward.zero_()
    yield
    task.log({"seen/columns": ctx.trajectories.reward.shape[1], "seen/value": ctx.train_data.ret.abs().max()})


def test_a_middleware_for_one_agent_serves_each_policy():
    config = games.config("ppo", "AtOnce", use="tests.agents.test_policies:zero_rewards", learn={"discount": 0})
    run_dir = ding_like.train(config)["run_dir"]
    for name, columns in {"cat": 24, "mouse": 8}.items():
        row = read_metrics(run_dir, f"seen/{name}/columns")[-1]
        assert (row[f"seen/{name}/columns"], row[f"seen/{name}/value"]) == (columns, pytest.approx(0, abs=1e-6))


@pytest.mark.slow
def test_a_frozen_policy_keeps_its_weights_and_another_runs_outlives_that_run():
    first = ding_like.train(
        games.config("dqn", "AtOnce", run_dir="first", model={"rnn": "gru"}, learn={"batch_size": 32})
    )
    agents = {"policies": {"cat_0": "./first:latest", "cat_1": "idle"}, "train": ["mouse"]}
    config = games.config("ppo", "AtOnce", agents=agents, run_dir="second", max_env_step=256)
    ding_like.train(config)
    before = read_checkpoint("second/ckpt/latest.safetensors")["policies"]
    shutil.rmtree(first["run_dir"])
    summary = ding_like.train(config | {"max_env_step": 512}, resume=True)
    after = read_checkpoint("second/ckpt/latest.safetensors")["policies"]
    same = {
        name: (it["model"]["critic.weight"] == after[name]["model"]["critic.weight"]).all()
        for name, it in before.items()
    }
    assert same == {"idle": True, "cat_2": True, "mouse": False}
    assert evaluated("second")["mean_return"] == summary["eval_return"]
    with pytest.raises(ConfigError, match=r"agents\.train is \['mouse'\] there"):
        ding_like.train(config | {"agents": agents | {"train": ["idle"]}}, resume=True)
    with pytest.raises(ConfigError, match="has no one policy for the agent 'b'"):
        ding_like.train(
            games.config("ppo", "Relay", env={"kwargs": {"is_cut": True}}, agents={"policies": {"b": "./second"}})
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "model"),
    [
        ("mappo", {"rnn": "lstm"}),
        ("qmix", {}),
        ("mappo", {"module": f"{GAMES}:Net"}),
        ("qmix", {"module": f"{GAMES}:Net"}),
    ],
)
def test_a_team_acts_without_the_state_when_loaded_and_exported(algo, model):
    run_dir = ding_like.train(games.config(algo, "WithState", model=model, max_env_step=384))["run_dir"]
    printed = export.command(run_dir, None, None, which="best", model=None, encoder=None)
    assert "agent_index is 0 for cat_0, 1 for cat_1, 2 for cat_2" in printed
    assert "team_state" not in printed
    policy, session = ding_like.load_policy(run_dir), onnxruntime.InferenceSession(f"{run_dir}/policy-cat.onnx")
    for index, seen in enumerate(np.random.default_rng(0).normal(size=(12, 2)).astype(np.float32)):
        obs = {"seen": seen, "action_mask": np.roll(np.int8([1, 1, 0]), index)}
        fed = {f"obs.{key}": it[None] for key, it in obs.items()} | {"obs.agent_index": np.array([index % 3])}
        fed |= {it.name: np.zeros((1, it.shape[1]), np.float32) for it in session.get_inputs() if "state" in it.name}
        fed = {it.name: fed.get(it.name, np.ones(1, bool)) for it in session.get_inputs()}
        policy.reset()
        assert policy.act(obs, agent=f"cat_{index % 3}") == session.run(None, fed)[0][0]
    assert policy.act(seen, [0, 0, 0, 1], agent="mouse") == 2
    for wrong, message in {None: "Name one, as in", "cat": "no agent 'cat'"}.items():
        with pytest.raises(UsageError, match=message):
            policy.act(obs, agent=wrong)
    assert Path(evaluated(run_dir, video=True)["video"]).stat().st_size
