import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ding_like.policy.dqn import q_target
from ding_like.policy.returns import gae


def column(*values):
    return torch.tensor(values)[:, None]


@pytest.mark.parametrize(("terminated", "truncated", "target"), [(False, True, 10), (True, False, 1), (True, True, 1)])
def test_an_episodes_end(terminated, truncated, target):
    # The final observation is worth 10, and the one after the reset -100.
    value = column(0.0, -100.0)
    flags = column(terminated, False), column(truncated, False)
    adv = gae(column(1.0, 1.0), value, column(10.0, 50.0), *flags, discount=0.9, gae_lambda=0.95)
    assert (adv + value)[0].item() == pytest.approx(target)
    assert q_target(torch.ones(1), torch.tensor([[10.0, 3.0]]), None, torch.tensor([terminated]), 0.9).item() == target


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
    assert q_target(reward, next_q, None, terminated, 0.5).tolist() == [5, 5, 3]
    assert q_target(reward, next_q, online, terminated, 0.5).tolist() == [3, 1, 3]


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
