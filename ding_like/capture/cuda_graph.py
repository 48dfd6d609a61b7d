"""Captures a function as a CUDA graph, which launches all its kernels in one call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def side_stream(device: torch.device) -> Iterator[torch.cuda.Stream]:
    """Run the block on a new stream. A capture needs a non-default stream on which libraries have warmed up."""
    stream, current = torch.cuda.Stream(device), torch.cuda.current_stream(device)
    stream.wait_stream(current)
    try:
        with torch.cuda.stream(stream):
            yield stream
    finally:
        current.wait_stream(stream)


def capture(fn: Callable[[], Any], stream: torch.cuda.Stream) -> tuple[Callable[[], None], Any]:
    """Return a function that replays `fn`, and the tensors that it fills. Nothing is computed until a replay."""
    graph, generator = torch.cuda.CUDAGraph(), torch.cuda.default_generators[stream.device.index]
    spare = generator.clone_state()
    try:
        # A failed capture leaves its stream as the current one, so the outer block restores the previous stream. The
        # mode is thread-local so that CUDA calls from a user's other threads cannot spoil the capture.
        with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            result = fn()
    except RuntimeError:
        generator.graphsafe_set_state(spare)  # the generator may be stuck in capture mode and refuse every draw
        raise
    return graph.replay, result
