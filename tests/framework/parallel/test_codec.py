import numpy as np
from hypothesis import given

from ding_like.framework.parallel.codec import Encoded, decode
from tests.values import assert_same, values


def encode(value):
    encoded = Encoded(value)
    buffer = np.zeros(encoded.size, np.uint8)
    encoded.write_into(buffer)
    return buffer


@given(values)
def test_round_trip(value):
    assert_same(decode(encode(value)), value)


def test_an_array_travels_as_its_raw_bytes_and_is_read_in_place():
    array = np.arange(1000, dtype=">i4")
    buffer = encode({"a": array})
    assert buffer.tobytes().endswith(array.tobytes())
    assert len(buffer) <= array.nbytes + 128
    assert np.shares_memory(decode(buffer)["a"], buffer)
