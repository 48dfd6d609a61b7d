"""A stock MLP's layers, for acting, as one call of the kernels."""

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
    except library.Unavailable:  # the learner says so
        return chain_in_numpy(layers)


class _InKernels:
    """Like numpy's, it gives a row the same bits in any batch: the product sums every row in one order."""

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
        """Each thread has its own, since a program's arrays hold one call's values."""
        program = Program(self._kernels)
        first = x = scratch(rows, self._layers[0].dense.in_features)
        for dense, activation in self._layers:
            # Padded, since a loop's remainder is other machine code, which might round differently.
            size = rows * dense.out_features
            padded = scratch(-(-size // _WHOLE_VECTORS) * _WHOLE_VECTORS)
            out = padded[:size].view(rows, dense.out_features)
            program.product(x, dense.weight.detach().T, dense.bias.detach(), out)
            if activation:
                program.map(activation, padded, out=padded)
            x = out
        return first.numpy()[:, None], program.finished(), x.numpy()[:, None]
