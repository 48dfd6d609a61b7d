"""A function as a CUDA graph, which launches all its kernels in one call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


@contextmanager
def side_stream(device: torch.device) -> Iterator[torch.cuda.Stream]:
    """A capture cannot use the default stream, and libraries must have warmed up on the one that it uses."""
    stream, current = torch.cuda.Stream(device), torch.cuda.current_stream(device)
    stream.wait_stream(current)
    try:
        with torch.cuda.stream(stream):
            yield stream
    finally:
        current.wait_stream(stream)


def capture(fn: Callable[[], Tensor], stream: torch.cuda.Stream) -> tuple[Callable[[], None], Tensor]:
    """Gives the replay, and the tensor that it fills. Nothing is computed until then."""
    graph, generator = torch.cuda.CUDAGraph(), torch.cuda.default_generators[stream.device.index]
    spare = generator.clone_state()
    try:
        # A capture that fails leaves its stream as the current one, and the outer block puts that right.
        # Thread-local, so that what a user's other threads do with CUDA cannot spoil it.
        with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            result = fn()
    except RuntimeError:
        generator.graphsafe_set_state(spare)  # its own state may stay in capture mode, and refuse every draw
        raise
    return graph.replay, result
