import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ding_like.data.replay.nstep import transitions
from ding_like.learning.returns import gae, nstep_target, td_target, vtrace
from ding_like.policy.dqn import best_value


def column(*values):
    return torch.tensor(values)[:, None]


@pytest.mark.parametrize(("terminated", "truncated", "target"), [(False, True, 10), (True, False, 1), (True, True, 1)])
def test_an_episodes_end(terminated, truncated, target):
    # The final observation is worth 10, and the one after the reset -100.
    value = column(0.0, -100.0)
    flags = column(terminated, False), column(truncated, False)
    adv = gae(column(1.0, 1.0), value, column(10.0, 50.0), *flags, discount=0.9, gae_lambda=0.95)
    assert (adv + value)[0].item() == pytest.approx(target)
    _, ret = vtrace(column(1.0, 1.0), value, column(10.0, 50.0), *flags, torch.ones(2, 1), discount=0.9)
    assert ret[0].item() == pytest.approx(target)
    assert td_target(torch.ones(1), torch.tensor([10.0]), torch.tensor([terminated]), 0.9).item() == target

    steps = {"reward": np.ones((2, 1)), "next_obs": column(10.0, 50.0).numpy(), "valid": np.ones((2, 1), bool)}
    joined = transitions({**steps, "terminated": flags[0].numpy(), "truncated": flags[1].numpy()}, count=1, n=3)
    parts = (torch.from_numpy(joined[name][0]) for name in ("nstep_reward", "nstep_length", "next_obs", "terminated"))
    assert nstep_target(*parts, 0.9).item() == pytest.approx(target)


def test_gae_by_hand():
    adv = gae(
        reward=column(1.0, 2.0, 3.0, 4.0, 5.0),
        value=column(2.0, 4.0, 6.0, 8.0, 10.0),
        next_value=column(4.0, 20.0, 8.0, 99.0, 12.0),
        terminated=column(False, False, False, True, False),
        truncated=column(False, True, False, False, False),
        discount=0.5,
        gae_lambda=0.5,
    )
    # The deltas are 1 + 2 - 2, 2 + 10 - 4, 3 + 4 - 6, 4 - 8 and 5 + 6 - 10. A quarter carries over within an episode.
    assert adv.flatten().tolist() == [1 + 8 / 4, 8, 1 - 4 / 4, -4, 1]


def test_the_dqn_target_by_hand():
    reward, terminated = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([False, False, True])
    next_q = torch.tensor([[4.0, 8.0], [6.0, -2.0], [float("inf"), 0.0]])
    online = torch.tensor([[1.0, 0.0], [0.0, 1.0], [1.0, 0.0]])
    assert td_target(reward, best_value(next_q, None), terminated, 0.5).tolist() == [5, 5, 3]
    assert td_target(reward, best_value(next_q, online), terminated, 0.5).tolist() == [3, 1, 3]


@given(st.integers(1, 70), st.integers(1, 3), st.floats(0, 1), st.floats(0, 1), st.integers(0, 2**32))
def test_the_scan_equals_the_recursion(steps, envs, discount, gae_lambda, seed):
    rng = np.random.default_rng(seed)
    reward, value, next_value = rng.normal(size=(3, steps, envs))
    terminated, truncated = rng.random((2, steps, envs)) < 0.05
    expected, later = np.zeros((steps, envs)), 0
    for t in reversed(range(steps)):
        delta = reward[t] + discount * next_value[t] * ~terminated[t] - value[t]
        expected[t] = later = delta + discount * gae_lambda * ~(terminated[t] | truncated[t]) * later
    inputs = map(torch.from_numpy, (reward, value, next_value, terminated, truncated))
    np.testing.assert_allclose(gae(*inputs, discount, gae_lambda), expected, atol=1e-9)


def test_the_nstep_target_by_hand():
    rewards = torch.tensor([[1.0, 2.0, 4.0], [1.0, 2.0, 0.0], [1.0, 2.0, 0.0], [3.0, 0.0, 0.0]])
    length, terminated = torch.tensor([3.0, 2.0, 2.0, 1.0]), torch.tensor([False, False, True, False])
    targets = nstep_target(rewards, length, torch.full((4,), 16.0), terminated, 0.5)
    assert targets.tolist() == [1 + 1 + 1 + 2, 1 + 1 + 4, 1 + 1, 3 + 8]


def test_vtrace_by_hand():
    adv, ret = vtrace(
        reward=column(1.0, 2.0, 3.0, 4.0),
        value=column(2.0, 4.0, 6.0, 8.0),
        next_value=column(4.0, 6.0, 20.0, 16.0),
        terminated=column(False, False, False, False),
        truncated=column(False, False, True, False),
        ratio=column(4.0, 0.5, 1.5, 0.25),
        discount=0.5,
        rho_clip=2.0,
        trace_clip=1.0,
    )
    # The errors are 1, 1, 7 and 4, with rho of 2, 0.5, 1.5 and 0.25. From the end the corrections are then 1; 10.5,
    # where the time limit cuts the trace; 0.5 + 0.5 * 0.5 * 10.5 = 3.125; and 2 + 0.5 * 1 * 3.125 = 3.5625.
    assert ret.flatten().tolist() == [5.5625, 7.125, 16.5, 9]
    assert adv.flatten().tolist() == [2 * (1 + 7.125 / 2 - 2), 0.5 * (2 + 16.5 / 2 - 4), 1.5 * 7, 0.25 * 4]


@given(st.integers(1, 40), st.floats(0, 1), st.floats(0, 1), st.integers(0, 2**32))
def test_vtrace_is_the_papers_sum_and_on_policy_it_is_gae(steps, discount, gae_lambda, seed):
    rng = np.random.default_rng(seed)
    reward, value, next_value, log_ratio = rng.normal(size=(4, steps, 1))
    (terminated, truncated), ratio = rng.random((2, steps, 1)) < 0.1, np.exp(log_ratio)
    delta = np.minimum(ratio, 1.5) * (reward + discount * next_value * ~terminated - value)
    trace = discount * gae_lambda * np.minimum(ratio, 0.9) * ~(terminated | truncated)
    expected = [value[s] + sum(trace[s:t].prod() * delta[t] for t in range(s, steps)) for s in range(steps)]
    inputs = list(map(torch.from_numpy, (reward, value, next_value, terminated, truncated)))
    ret = vtrace(*inputs, torch.from_numpy(ratio), discount, gae_lambda, rho_clip=1.5, trace_clip=0.9)[1]
    np.testing.assert_allclose(ret, expected, atol=1e-9)
    adv, ret = vtrace(*inputs, torch.ones(steps, 1), discount, gae_lambda)
    torch.testing.assert_close([adv, ret - inputs[1]], [gae(*inputs, discount, gae_lambda)] * 2)
