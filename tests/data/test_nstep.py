from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ding_like.data.replay.nstep import NStep
from ding_like.errors import ConfigError
from ding_like.policy import DQNPolicy
from tests.pipelines import resume, train
from tests.support import short
from tests.toys import Counting

LEAVES = ("obs", "nstep_reward", "nstep_length", "next_obs", "terminated")


def listed(chunks):
    return [row for it in chunks for row in zip(*(it[name][it["valid"]].tolist() for name in LEAVES), strict=True)]


@pytest.mark.parametrize("valid", [{}, {"valid": [1] * 7}], ids=["no-mask", "ones"])
def test_transitions_by_hand(valid):
    steps = {"obs": [0, 1, 2, 3, 10, 11, 12], "next_obs": [1, 2, 3, 4, 11, 12, 13], "reward": [1, 2, 3, 4, 5, 6, 7]}
    steps |= {"terminated": np.arange(7) == 3, "truncated": np.zeros(7, bool), **valid}
    joining = NStep(3)
    chunks = [
        chunk
        for part in (slice(0, 1), slice(1, 5), slice(5, 7))
        for chunk in joining.add({name: np.array(values)[part, None] for name, values in steps.items()})
    ]
    assert listed(chunks) == [
        (0, [1, 2, 3], 3, 3, False),
        (1, [2, 3, 4], 3, 4, True),
        (2, [3, 4, 0], 2, 4, True),
        (3, [4, 0, 0], 1, 4, True),
        (10, [5, 6, 7], 3, 13, False),
    ]


@given(st.integers(2, 6), st.lists(st.integers(1, 5), min_size=1, max_size=12), st.integers(0, 2**32))
def test_any_cut_into_rollouts_gives_each_steps_own_sum(n, lengths, seed):
    rng, shape, starts = np.random.default_rng(seed), (sum(lengths), 3), np.cumsum([0, *lengths])
    names = np.arange(np.prod(shape)).reshape(shape)
    steps = {"obs": names, "next_obs": -names, "reward": names + 1.0, "valid": rng.random(shape) > 0.1}
    steps |= {name: rng.random(shape) < 0.1 for name in ("terminated", "truncated")}
    steps["restarted"] = (rng.random(shape) < 0.2) & np.isin(np.arange(shape[0]), starts)[:, None]
    expected, ends = [], steps["terminated"] | steps["truncated"]
    for t, env in np.argwhere(steps["valid"][: max(shape[0] - n + 1, 0)]):
        last = t
        while last < t + n - 1 and not ends[last, env] and (steps["valid"] & ~steps["restarted"])[last + 1, env]:
            last += 1
        rewards = [*steps["reward"][t : last + 1, env], *[0] * (t + n - 1 - last)]
        expected.append((names[t, env], rewards, last - t + 1, -names[last, env], steps["terminated"][last, env]))
    joining = NStep(n)
    rollouts = [{name: it[a:b].copy() for name, it in steps.items()} for a, b in pairwise(starts)]
    assert listed([chunk for rollout in rollouts for chunk in joining.add(rollout)]) == expected


def replay_after(run, config, env_fn=lambda: Counting(length=1000)):
    kept = []
    run(config, lambda steps, policy: kept.append(steps[2]._buffer), env_fn=env_fn)
    return kept[0].rows(kept[0].held.start, kept[0].held.stop)


@pytest.mark.parametrize("envs", [2, 4])
def test_a_resume_loses_no_waiting_step_and_joins_none_to_episodes_that_start_afresh(envs):
    env = {"num": 2, "restore_timeout": 0}
    config = short("dqn", run_dir="run", max_env_step=16, env=env, collect={"n_sample": 4}, replay={"nstep": 3})
    config["eval"]["max_episode_steps"] = 1
    assert len(replay_after(train, config)["obs"]) == 12
    rows = replay_after(resume, config | {"max_env_step": 32, "env": {**config["env"], "num": envs}})
    assert rows["nstep_length"].tolist() == [3] * 12 + [2, 2, 1, 1] + [3] * (16 - 2 * envs)
    assert (rows["next_obs"] - rows["obs"]).ravel().tolist() == rows["nstep_length"].tolist()
    with pytest.raises(ConfigError, match=r"replay\.nstep is 3 there, and 2 here"):
        replay_after(resume, config | {"replay": {"nstep": 2}})


@pytest.mark.parametrize(("next_obs", "lengths"), [(2, [3, 3]), (9, [2, 1])])
def test_without_the_leaf_restarted_the_observations_tell_whether_a_resume_went_on(next_obs, lengths):
    def rollout(first):
        obs, no = np.arange(first, first + 2)[:, None], np.zeros((2, 1), bool)
        return {"obs": obs, "next_obs": obs + 1, "reward": obs * 1.0, "terminated": no, "truncated": no}

    before, after = NStep(3), NStep(3)
    assert list(before.add(rollout(0))) == []
    after.load_state_dict(before.state_dict())
    assert next(after.add(rollout(next_obs)))["nstep_length"].ravel().tolist() == lengths


@pytest.mark.parametrize("nstep", [1, 3])
def test_a_buffers_own_push_gets_tensors(nstep):
    def edit(steps, policy):
        steps[2]._buffer.push = lambda rows: kinds.add(type(rows["obs"]))

    kinds = set()
    train(short("dqn", max_env_step=64, env={"num": 2}, replay={"nstep": nstep}), edit)
    assert kinds == {torch.Tensor}


def test_each_reward_is_clipped_and_not_their_sum():
    def edit(steps, policy):
        def loss(batch, progress):
            targets.update(policy.bootstrapped(batch, torch.zeros(len(batch["obs"]))).tolist())
            return DQNPolicy.loss(policy, batch, progress)

        policy.loss = loss

    targets, learn = set(), {"discount": 0.5}
    train(short("dqn", env={"clip_reward": 0.5}, learn=learn, replay={"nstep": 3}), edit, env_fn=Counting)
    assert targets == {0.5, 0.75, 0.875}
