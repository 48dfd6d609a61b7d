"""The kernels' threads."""

import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from ding_like.capture import library
from ding_like.capture.captured import Captured, Settings
from ding_like.capture.tape import Tape
from ding_like.capture.trace import Trace
from ding_like.system.threads import torch_threads
from tests.capture.test_kernels import with_gradient
from tests.pipelines import train
from tests.support import short


def network(image, filters, more_filters, weight):
    hidden = F.conv2d(F.conv2d(image, filters, padding=1).tanh(), more_filters, stride=2).flatten(2).mean(2)
    wide = F.layer_norm(F.linear(torch.cat([hidden] * 9), weight), weight.shape[:1])
    return (wide @ weight).log_softmax(-1) + F.linear(wide, weight.T[:2]).sum()


def recorded(kernels, rows=23, channels=33, width=301):
    torch.manual_seed(0)
    shapes = (rows, 5, 19, 17), (channels, 5, 3, 3), (70, channels, 4, 3), (width, 70)
    inputs = [torch.randn(shape) / 8 for shape in shapes]
    with Trace(torch.device("cpu")) as trace:
        results = with_gradient(network)(*inputs)
    tape = Tape(trace, results, kernels)

    def replay():
        for result in results:
            result.detach().fill_(torch.nan)
        tape.replay()
        return [it.detach().numpy().tobytes() for it in results]

    assert tape.left_to_torch == []
    return replay


@pytest.mark.parametrize("build", library.usable_builds())
@settings(max_examples=4)
@given(st.integers(8, 40), st.integers(1, 70), st.integers(100, 600))
def test_any_number_of_threads_gives_the_same_bits(build, rows, channels, width):
    replay = recorded(kernels := library.Library(build), rows, channels, width)
    alone = replay()
    for kernels.threads in (2, 3, 7):
        assert replay() == alone


def test_two_callers_may_want_the_threads_at_once():
    (kernels := library.Library(library.usable_builds()[0])).threads = 3
    replays = [recorded(kernels), recorded(kernels)]
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda replay: [replay() for _ in range(10)], replays)
    assert len({tuple(it) for own in results for it in own}) == 1


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_starts_threads_of_its_own():
    (kernels := library.Library(library.usable_builds()[0])).threads = 3
    before = (replay := recorded(kernels))()
    if not (child := os.fork()):
        torch.set_num_threads(1)
        os._exit(0 if replay() == before and psutil.Process().num_threads() == 3 else 1)
    assert psutil.Process(child).wait(30) == 0


def test_a_bad_index_in_any_piece_is_an_error():
    (kernels := library.Library("plain")).threads = 2
    values, index = torch.ones(3), torch.zeros(100_000, dtype=torch.long)
    with Trace(torch.device("cpu")) as trace:
        result = values.gather(0, index)
    index[-1] = 3
    with pytest.raises(IndexError):
        Tape(trace, [result], kernels).replay()


def test_torch_gets_threads_only_for_what_stays_eager_or_is_large():
    def threads_in(calls, why_not=None, rows=1):
        seen = []

        class Noting(TorchDispatchMode):
            def __torch_dispatch__(self, op, types, args=(), kwargs=None):
                seen.extend([torch.get_num_threads()] * op.__name__.startswith("cos"))
                return op(*args, **(kwargs or {}))

        captured = Captured(lambda batch: batch["x"].cos(), None, Settings(lambda: why_not, lambda: 2))
        for size in calls:
            with torch_threads(1), Noting():
                captured({"x": torch.ones(rows, size)})
        return seen[-1]

    assert threads_in([1], "it is off") == threads_in([1, 1, 1], rows=2**17) == 2
    assert threads_in([1, 1, 1]) == threads_in([1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 5]) == 1


@pytest.mark.slow
def test_a_run_has_the_same_weights_with_any_threads():
    def weights(threads):
        learn = {"threads": threads, "batch_size": 256, "compile": True}
        summary = train(short("sac", max_env_step=384, model={"hidden": [256, 256]}, learn=learn))
        assert (summary["captured"], summary["recordings"]) == (True, 2)
        assert summary["capture"]["update"]["replays"] > 3
        return summary["weights_sha256"]

    assert weights(None) == weights(1) == weights(3)
