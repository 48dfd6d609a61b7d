import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ding_like.data import ReplayBuffer
from ding_like.data.replay.buffer import ring_of
from ding_like.data.replay.priorities import Priorities
from ding_like.data.replay.sum_tree import SumTree
from ding_like.policy import DQNPolicy
from tests.pipelines import train
from tests.support import short
from tests.toys import Counting


def test_the_tree_by_hand():
    tree = SumTree(40)
    tree.set(np.array([0, 2, 17, 39]), np.array([1.0, 2.0, 4.0, 1.0]))
    assert tree.total == 8
    assert tree.find(np.array([0, 0.9, 1, 2.9, 3, 6.9, 7, 8]) / 8).tolist() == [0, 0, 2, 2, 17, 17, 39, 39]


@given(st.sampled_from([1, 2, 16, 17, 256, 257, 5000]), st.integers(0, 2**32))
def test_the_tree_is_a_search_of_the_running_sum(size, seed):
    rng, tree, weights = np.random.default_rng(seed), SumTree(size), np.zeros(size)
    for count in rng.integers(1, 400, 4):
        places, values = rng.integers(size, size=count), rng.integers(1, 9, count).astype(float)
        weights[places] = values
        tree.set(places, values)
    shares = rng.random(100)
    assert tree.find(shares).tolist() == weights.cumsum().searchsorted(shares * weights.sum(), "right").tolist()


@given(st.lists(st.floats(1e-12, 1e12), min_size=1, max_size=50), st.integers(0, 2**32))
def test_rounding_never_finds_an_empty_place(values, seed):
    tree = SumTree(5000)
    tree.set(np.random.default_rng(seed).choice(5000, len(values), replace=False), np.array(values))
    edges = tree.weights.cumsum()[tree.weights > 0] / tree.total
    assert tree.weights[tree.find(np.array([0, 1, *edges, *np.nextafter(edges, 0)]))].all()


def test_priorities_and_importance_weights_by_hand():
    buffer, priorities, rng = ReplayBuffer(4), Priorities(4), np.random.default_rng(0)

    def drawn(pushed, size):
        buffer.push({"reward": torch.zeros(pushed, 1)})
        places, weights = priorities.draw(ring_of(buffer), size, 1, beta=0.5, rng=rng)
        return places[0].tolist(), weights[0].tolist()

    assert drawn(3, 3) == ([0, 1, 2], [1, 1, 1])
    priorities.update(np.arange(3), np.float32([1, -16, 16]), alpha=0.5)
    # The priorities are 1, 4 and 4, and the new row gets 4. A weight is (1 / priority) ** 0.5.
    assert drawn(1, 13) == ([0, *[1] * 4, *[2] * 4, *[3] * 4], pytest.approx([1, *[0.5] * 12]))
    assert drawn(1, 4) == ([0, 1, 2, 3], [1] * 4)  # the overwritten row's priority went with it


def test_a_rare_large_error_is_replayed_more_and_weighted_less():
    seen = []

    def edit(steps, policy):
        def mark(ctx):
            ctx.trajectories.reward[0, 0] = 1000
            ctx.trajectories.valid[:] = ctx.env_step <= 128  # new rows would have the highest priority too

        def loss(batch, progress):
            seen.append((batch["reward"] == 1000, batch["importance"]))
            return DQNPolicy.loss(policy, batch, progress)

        steps.insert(2, mark)
        policy.loss = loss

    learn, replay = {"updates": 30, "compile": False}, {"prioritized": True, "alpha": 1, "beta": 0.5}
    train(short("dqn", learn=learn, replay=replay), edit, env_fn=Counting)
    is_rare, importance = seen[-1]
    assert is_rare.float().mean() > 0.5  # of one row in 64
    assert 0 < importance[is_rare].max() < 0.1 * importance.max()
