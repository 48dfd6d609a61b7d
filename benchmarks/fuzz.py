"""Fuzzes what reads bytes off the wire: the codec's decoder, and a node's introduction.

Flags go to libFuzzer.
"""

import sys
import tempfile
from pathlib import Path

import atheris
import numpy as np
import torch

with atheris.instrument_imports(include=["ding_like"]):
    from ding_like.errors import PayloadError
    from ding_like.framework.parallel.transport.codec import Encoded, decode
    from ding_like.framework.parallel.transport.introductions import Introduction
    from ding_like.values.packing import Snapshot
    from ding_like.values.tensors import to_tree

SEEDS = [
    {"due": [0], "ctx": {"weights": Snapshot(1, {"flat": np.ones(3, np.float32)}), "eps": 0.5}},
    to_tree({"obs": {"a": torch.ones(1, 2)}, "done": torch.zeros(1, dtype=torch.bool)}),
    (None, b"x", np.int8(1), torch.ones(1, dtype=torch.bfloat16), {1: "a"}),
]


def encode(value):
    encoded = Encoded(value)
    buffer = memoryview(bytearray(encoded.size))
    encoded.write_into(buffer)
    return buffer


def one_input(data):
    Introduction.decode(memoryview(data))
    # As it is, and with the header's length mended, without which few changes would get past the first check.
    header, _, arrays = data[8:].partition(b"\0")
    mended = len(header).to_bytes(8, "little") + header
    for message in (data, mended.ljust(-(-len(mended) // 64) * 64, b"\0") + arrays.lstrip(b"\0") if arrays else mended):
        try:
            once = encode(decode(memoryview(bytearray(message))))
        except PayloadError:
            continue
        assert encode(decode(once)) == once


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for index, seed in enumerate(SEEDS):
            Path(corpus, str(index)).write_bytes(encode(seed))
        atheris.Setup([*sys.argv, corpus], one_input)
        atheris.Fuzz()
