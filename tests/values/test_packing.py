import threading

import numpy as np
import pytest
import torch
from hypothesis import given

from ding_like.errors import PayloadError
from ding_like.values.packing import clone, pack
from ding_like.values.tensors import collate, to_dict, to_tree
from tests.values.samples import assert_same, values


@given(values)
def test_a_clone_equals_its_original(value):
    assert_same(clone(value), value)


@pytest.mark.parametrize("make", [np.zeros, torch.zeros])
def test_a_clone_shares_no_memory(make):
    original = {"a": [make(3)]}
    clone(original)["a"][0][0] = 1
    assert original["a"][0][0] == 0


def test_a_tensor_leaves_its_graph_behind():
    assert not clone([torch.ones(2, requires_grad=True) * 2])[0].requires_grad


@pytest.mark.parametrize("carry", [pack, clone])
@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"a": [0, {"b": threading.Lock()}]}, "a.1.b is a lock"),
        ({"a": np.array([None])}, "a is an array of dtype object"),
        ({"a": {(1, 2): 0}}, "a has a key"),
        ({"a": torch.eye(2).to_sparse()}, "a is a tensor with no array form"),
    ],
)
def test_a_refusal_gives_the_key_path(carry, value, message):
    with pytest.raises(PayloadError, match=message):
        carry(value)


def test_a_value_that_holds_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(PayloadError, match="nested more than 64"):
        clone(loop)


def test_trees_survive_keys_that_hide_their_methods():
    part = {"values": torch.ones(2, 1), "obs": {"shape": torch.zeros(2, 1, 3), "items": torch.ones(2, 1)}}
    joined = to_dict(collate([clone(to_tree(part)), to_tree(part)]))
    assert list(joined) == ["obs", "values"]
    assert joined["obs"]["shape"].shape == (2, 2, 3)


def test_building_a_tree_prints_no_leaf():
    class Unprintable(torch.Tensor):
        def __repr__(self):
            raise AssertionError("repr() of a large tensor takes milliseconds")

    assert to_tree({"a": torch.ones(1).as_subclass(Unprintable)}).a.item() == 1


def test_collate_joins_plain_dicts_in_node_order():
    joined = collate([{"reward": np.array([[1], [2]])}, {"reward": np.array([[3, 5], [4, 6]])}])
    assert joined.reward.tolist() == [[1, 3, 5], [2, 4, 6]]
