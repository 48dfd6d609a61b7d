"""Runs a stock MLP's layers in one call of the C kernels, for acting."""

import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from ding_like.capture import library
from ding_like.capture.program import Program, scratch
from ding_like.model.layers import Array, Layer, Twin, chain_in_numpy

_WHOLE_VECTORS = 64


def fastest_chain(layers: Sequence[Layer]) -> Twin:
    try:
        return _InKernels(layers, library.load()) if layers else chain_in_numpy(layers)
    except library.Unavailable:  # the learner already warns about this
        return chain_in_numpy(layers)


class _InKernels:
    """Runs the layers in C. As with the numpy version, a row's bits do not depend on the batch: sums have one order."""

    def __init__(self, layers: Sequence[Layer], kernels: library.Library) -> None:
        self._layers, self._kernels = layers, kernels
        self._program_for = lru_cache(maxsize=16)(self._write)

    def __reduce__(self) -> tuple[Any, ...]:
        return fastest_chain, (self._layers,)

    def __call__(self, x: Array) -> Array:
        first, program, last = self._program_for(len(x), threading.get_ident())
        first[...] = x
        program()
        return last.copy()

    def _write(self, rows: int, thread: int) -> tuple[Array, Program, Array]:
        """Build the program for a batch size. Each thread needs its own, since its arrays hold one call's values."""
        program = Program(self._kernels)
        first = x = scratch(rows, self._layers[0].dense.in_features)
        for dense, activation in self._layers:
            # Pad to whole vectors: a loop's remainder runs different machine code, which might round differently.
            size = rows * dense.out_features
            padded = scratch(-(-size // _WHOLE_VECTORS) * _WHOLE_VECTORS)
            out = padded[:size].view(rows, dense.out_features)
            program.product(x, dense.weight.detach().T, dense.bias.detach(), out)
            if activation:
                program.map(activation, padded, out=padded)
            x = out
        return first.numpy()[:, None], program.finished(), x.numpy()[:, None]
