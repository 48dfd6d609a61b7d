import json
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

from ding_like import compat
from ding_like.entry import evaluation
from ding_like.errors import ConfigError
from tests.compat.support import Counting, compiled, train
from tests.support import read_json, read_metrics


def rollouts(cfg, **options):
    kept = []
    train(cfg, extra=[lambda ctx: kept.append(compat.ttorch_collate(ctx.trajectories))], **options)
    return kept


@pytest.mark.parametrize("algo", ["sac", "td3", "ppo"])
def test_the_env_gets_the_policys_own_action(algo):
    notes, changes = {"seeds": [], "actions": []}, {"policy.model.action_space": "continuous"}
    cfg = compiled(algo, {**changes, "policy.model.action_shape": 1} if algo == "ppo" else {})
    collector_env = compat.BaseEnvManagerV2([partial(Counting, continuous=True, notes=notes)])
    chosen = rollouts(cfg, env=partial(Counting, continuous=True), collector_env=collector_env)

    assert np.concatenate(notes["actions"]).tolist() == torch.cat([rows.action for rows in chosen]).tolist()
    assert (np.abs(notes["actions"]).max() > 1) == (algo == "ppo")


@pytest.mark.parametrize(
    ("ignore_done", "info", "is_cut"), [(False, {}, False), (True, {}, True), (False, {"TimeLimit.truncated": 1}, True)]
)
def test_an_end_bootstraps_if_the_config_or_the_info_says_so(ignore_done, info, is_cut):
    cfg = compiled("dqn", {"policy.learn.ignore_done": ignore_done})
    rows, *_ = rollouts(cfg, env=partial(Counting, last_info=info))
    assert rows.done.tolist() == [False, False, False, True] * 4
    assert (rows.truncated if is_cut else rows.terminated).equal(rows.done)
    assert rows.next_obs[rows.done].unique().tolist() == [4]
    assert read_json("run/summary.json")["eval_return"] == 4


def test_the_score_is_the_envs_own_and_ends_the_run():
    train(compiled("ppo", {"env.stop_value": 40, "policy.eval.evaluator.eval_freq": 1}), steps=640)
    assert {row["collect/return"] for row in read_metrics("run", "collect/return")} == {40}
    assert read_json("run/summary.json")["train_iter"] == 4


@pytest.mark.parametrize("dynamic_seed", [True, False])
def test_each_function_builds_its_own_env_with_its_own_seeds(dynamic_seed):
    notes = [{"seeds": [], "actions": []} for _ in range(3)]
    collector_env = compat.BaseEnvManagerV2([partial(Counting, notes=own) for own in notes])
    collector_env.seed(0, dynamic_seed)
    assert train(compiled("dqn"), collector_env=collector_env, steps=72)["collect"]["n_sample"] == 18

    assert [len(own["actions"]) for own in notes] == [24] * 3
    assert {action.shape for own in notes for action in own["actions"]} == {(1,)}
    assert len({seed for own in notes for seed in own["seeds"][-6:]}) == (18 if dynamic_seed else 3)


def test_an_observation_space_that_does_not_fit_is_passed_over():
    class Sloppy(Counting):
        def observe(self):
            self.observation_space = gym.spaces.Discrete(5)
            return {"state": np.eye(5)[self.steps], "action_mask": None}

    rows, *_ = rollouts(compiled("dqn"), env=Sloppy)
    assert rows.obs.state.shape == (16, 5)


def test_an_abnormal_step_rebuilds_the_env_and_is_not_trained_on():
    built = []

    class Shaky(Counting):
        def step(self, action):
            built.append(self)
            return (
                super().step(action)._replace(**{"info": {"abnormal": True}, "reward": 99} if len(built) == 3 else {})
            )

    rows, *_ = rollouts(compiled("dqn"), env=Shaky)
    assert rows.reward.tolist() == [1] * 15


def test_two_managers_with_other_spaces_are_refused():
    collector_env = compat.BaseEnvManagerV2([partial(Counting, continuous=True)])
    with pytest.raises(ConfigError, match=r"one env manager has .*Discrete.* and the other .*Box"):
        train(compiled("ppo"), collector_env=collector_env)


def test_the_wrapper_scales_on_request_and_scores_the_raw_rewards():
    halved = [compat.EvalEpisodeReturnWrapper, lambda env: gym.wrappers.TransformReward(env, lambda it: it / 2)]
    env = compat.DingEnvWrapper(
        gym.make("Pendulum-v1", max_episode_steps=2), {"act_scale": True, "env_wrapper": halved}
    )
    plain = gym.make("Pendulum-v1")
    env.seed(5, dynamic_seed=False)
    assert env.reset().tolist() == env.reset().tolist() == plain.reset(seed=5)[0].tolist()

    steps = [env.step(np.array([0.5], np.float32)) for _ in range(2)]
    rewards = [plain.step(np.ones(1, np.float32))[1] for _ in range(2)]

    assert [(step.reward.item(), step.done) for step in steps] == [
        (pytest.approx(rewards[0] / 2), False),
        (pytest.approx(rewards[1] / 2), True),
    ]
    assert steps[1].info == {"eval_episode_return": pytest.approx(sum(rewards)), "TimeLimit.truncated": True}


@pytest.mark.filterwarnings("ignore")
def test_the_wrapper_takes_an_env_of_gym():
    import gym as old

    cfg = compiled("dqn", {"policy.model.obs_shape": 4})
    train(cfg, env=lambda: compat.DingEnvWrapper(old.make("CartPole-v0")))
    assert 8 <= read_json("run/summary.json")["eval_return"] <= 200


def test_the_conversions():
    step = compat.to_ndarray(compat.BaseEnvTimestep([1, 2], torch.ones(1), True, {"a": [[1.0], [2.0]], "b": "c"}))
    assert (type(step.obs), type(step.reward), type(step.info["a"][1])) == (np.ndarray,) * 3
    assert compat.to_list(step) == ([1, 2], [1.0], True, {"a": [[1.0], [2.0]], "b": "c"})
    assert compat.to_ndarray(3, np.float32).dtype == np.float32
    assert compat.affine_transform(np.array([-3, 0, 0.5]), min_val=2, max_val=6).tolist() == [2, 4, 5]
    assert compat.affine_transform(2, action_clip=False, alpha=3, beta=1) == 7
    rows = compat.ttorch_collate([{"obs": torch.ones(3), "reward": torch.full((1,), it)} for it in (1.0, 2.0)])
    assert (rows.obs.shape, rows.reward.tolist()) == ((2, 3), [1, 2])


def test_an_env_that_keeps_its_first_seed_has_one_of_its_own():
    firsts = []
    for seed in (0, 1):
        notes = [{"seeds": [], "actions": []} for _ in range(3)]
        collector_env = compat.BaseEnvManagerV2([Counting, *(partial(Counting, notes=own) for own in notes)])
        train(compiled("dqn", {"seed": seed}), collector_env=collector_env, steps=16)
        firsts += [own["seeds"][0] for own in notes]
    assert len(set(firsts)) == 6


@pytest.mark.parametrize(
    ("env_fn", "message"),
    [
        ([type("Paired", (Counting,), {"reset": lambda self: (np.zeros(2), {})})], "the observation alone"),
        ([Counting, partial(Counting, continuous=True)], "one env of a manager has the actions Box"),
    ],
)
def test_an_env_that_breaks_the_manner_is_named(env_fn, message):
    with pytest.raises(ConfigError, match=message):
        train(compiled("dqn"), collector_env=compat.BaseEnvManagerV2(env_fn))


def for_sac():
    return compat.native_env(partial(Counting, continuous=True), "sac")


def test_ditask_eval_plays_a_base_env():
    train(compiled("sac"))
    names = {"which": "best", "model": None, "encoder": None}
    result = evaluation.command("run", 2, None, f"{__name__}:for_sac", video=False, as_json=True, **names)
    assert json.loads(result)["returns"] == [40, 40]
