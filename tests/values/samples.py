"""Every kind of value that a field may hold, and a strict comparison of two."""

import numpy as np
import torch
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

_shapes = npst.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4)
_arrays = npst.arrays(st.sampled_from(["f2", "f4", "f8", "i1", "i8", "u1", "?"]), _shapes)
_leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(max_size=5),
    st.sampled_from(["dict", "array", b"", b"\x00\xff", np.float64(1.5), np.int32(-3), np.bool_(True)]),
    _arrays,
    _arrays.map(lambda array: array.T),
    _arrays.map(torch.from_numpy),
    _arrays.map(lambda array: torch.from_numpy(array).to(torch.bfloat16)),
)
values = st.recursive(
    _leaves,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(st.text(max_size=3) | st.integers(), inner, max_size=3)
    ),
    max_leaves=8,
)


def assert_same(left, right):
    assert type(left) is type(right)
    if isinstance(left, dict):
        assert_same(list(left.items()), list(right.items()))
    elif isinstance(left, list | tuple):
        for pair in zip(left, right, strict=True):
            assert_same(*pair)
    elif isinstance(left, torch.Tensor):
        torch.testing.assert_close(left, right, rtol=0, atol=0, equal_nan=True)
    elif isinstance(left, np.ndarray):
        np.testing.assert_array_equal(left, right, strict=True)
    else:
        assert repr(left) == repr(right)
