import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ding_like.data import ReplayBuffer
from ding_like.data.batches import epochs
from ding_like.data.lazy_batch import as_tree
from ding_like.errors import ConfigError, PipelineError
from ding_like.values.tensors import to_tree


def rollout(first, steps, envs):
    ids = torch.arange(first, first + steps * envs).view(steps, envs)
    return to_tree({"id": ids, "obs": {"values": torch.stack([ids, -ids], -1).float()}})


@given(st.integers(1, 12), st.lists(st.tuples(st.integers(1, 6), st.integers(1, 4)), min_size=1, max_size=6))
def test_the_ring_holds_the_latest_transitions_whole(size, shapes):
    buffer, pushed = ReplayBuffer(size), 0
    for steps, envs in shapes:
        buffer.push(rollout(pushed, steps, envs))
        pushed += steps * envs
        batch = buffer.sample(500, np.random.default_rng(0))
        assert len(buffer) == min(pushed, size)
        assert set(batch["id"].tolist()) == set(range(pushed - len(buffer), pushed))
        assert torch.equal(batch["obs"]["values"], torch.stack([batch["id"], -batch["id"]], -1).float())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda buffer: pickle.loads(pickle.dumps(buffer))])
def test_a_copy_goes_on_by_itself(duplicate):
    buffer, rng = ReplayBuffer(4), np.random.default_rng(0)
    buffer.push(rollout(0, 2, 2))
    buffer.sample(1, rng)
    (other := duplicate(buffer)).push(rollout(4, 2, 2))
    assert [set(it.sample(99, rng)["id"].tolist()) for it in (buffer, other)] == [{0, 1, 2, 3}, {4, 5, 6, 7}]


def test_a_rollout_of_another_layout_is_refused():
    buffer = ReplayBuffer(10)
    buffer.push({"obs": torch.zeros(2, 1, 3)})
    with pytest.raises(PipelineError, match="the replay holds"):
        buffer.push({"obs": torch.zeros(2, 1, 1)})


@pytest.mark.parametrize("shape", [(), (4, 84, 84)], ids=["numbers", "frames"])
def test_values_that_its_dtype_would_cut_are_refused(shape):
    buffer, obs = ReplayBuffer(10), torch.ones(2, 1, *shape, dtype=torch.uint8)
    buffer.push({"obs": obs})
    with pytest.raises(PipelineError, match="holds obs as uint8, as first pushed, but got float32"):
        buffer.push({"obs": obs / 255})
    with pytest.raises(PipelineError, match="but got int64"):
        buffer.push({"obs": obs.long() * 300})
    assert len(buffer) == 2


def test_valid_may_be_ones_and_zeros():
    buffer = ReplayBuffer(10)
    buffer.push({"id": torch.tensor([[5, 6], [7, 8]]), "valid": torch.tensor([[0, 1], [1, 0]])})
    assert buffer.rows(0, len(buffer))["id"].tolist() == [6, 7]


def test_what_a_subclass_has_stored_is_put_back_as_it_is():
    class Doubling(ReplayBuffer):
        def push(self, trajectories):
            super().push({"reward": trajectories["reward"] * 2})

    before, after = Doubling(4), Doubling(4)
    before.push({"reward": torch.tensor([[1.0, 2.0]])})
    after.put_back(0, before.rows(0, 2))
    assert after.rows(0, 2)["reward"].tolist() == [2, 4]


def test_a_replay_too_large_for_memory_names_its_key():
    with pytest.raises(ConfigError, match=r"Lower replay\.size"):
        ReplayBuffer(10**18).push(rollout(0, 1, 1))


def minibatches(rows, size, usual=0):
    data = {"a": torch.arange(rows), "b": {"c": torch.arange(rows) * 2}}
    return list(map(as_tree, epochs(data, size, 2, np.random.default_rng(0), torch.device("cpu"), usual)))


def test_each_epoch_visits_every_row_once_in_a_new_order():
    batches = minibatches(10, 4)
    assert [len(batch["a"]) for batch in batches] == [4, 4, 2] * 2
    assert all(torch.equal(batch["a"] * 2, batch["b"]["c"]) for batch in batches)
    first, second = torch.cat([batch["a"] for batch in batches]).view(2, 10).tolist()
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second


@pytest.mark.parametrize(
    ("rows", "size", "sizes"), [(38, 20, [20, 20]), (38, 30, [30, 10]), (38, 64, [40]), (30, 20, [20, 10])]
)
def test_a_rollout_that_lacks_a_few_rows_keeps_its_minibatches_sizes(rows, size, sizes):
    batches = minibatches(rows, size, usual=40)
    assert [len(batch["a"]) for batch in batches] == sizes * 2
    assert set(torch.cat([batch["a"] for batch in batches[: len(sizes)]]).tolist()) == set(range(rows))
