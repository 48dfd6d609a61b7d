import json
import struct
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ding_like.errors import PayloadError
from ding_like.framework.parallel.transport import sockets
from ding_like.framework.parallel.transport.codec import Encoded, decode
from ding_like.framework.parallel.transport.pickling import Pickled
from tests.values.samples import assert_same, values


def encode(value):
    encoded = Encoded(value)
    buffer = memoryview(bytearray(encoded.size))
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


@given(values, st.data())
def test_a_cut_message_is_refused(value, data):
    buffer = encode(value)
    with pytest.raises(PayloadError):
        decode(buffer[: data.draw(st.integers(0, len(buffer) - 1))])


@given(values, st.data())
def test_a_changed_byte_gives_a_value_or_a_payload_error(value, data):
    buffer = encode(value)
    buffer[data.draw(st.integers(0, len(buffer) - 1))] = data.draw(st.integers(0, 255))
    with suppress(PayloadError):
        Encoded(decode(buffer))


@pytest.mark.parametrize(
    "header",
    [
        json.dumps([["array", 0], [["|O", [0]]]]),
        json.dumps([["array", 0], [["<f8", [2**40, 2**40]]]]),
        json.dumps([["array", 0], [["<f8", [-1]]]]),
        json.dumps([["array", 3], []]),
        json.dumps([["pickle", ""], []]),
        pytest.param("[" + '["list",[' * 200 + "]]" * 200 + ",[]]", id="deep"),
        pytest.param("[" * 100_000, id="very deep"),
    ],
)
def test_a_malformed_header_is_refused(header):
    with pytest.raises(PayloadError, match="malformed"):
        decode(memoryview(struct.pack("<Q", len(header)) + header.encode()))


def test_a_message_past_the_limit_fails_in_the_call():
    huge = np.zeros(sockets.MAX_MESSAGE_BYTES + 1, np.uint8)
    with pytest.raises(PayloadError, match="at most 1,073,741,824"):
        Encoded(huge)
    with pytest.raises(PayloadError, match="the event takes"):
        Pickled("e", (huge,), {}, "the event")
