import numpy as np
import pytest
import torch

from ding_like.capture import library
from ding_like.capture.tape import Tape
from ding_like.capture.trace import Trace


@pytest.fixture(params=["torch", "kernels"])
def record(request):
    def record(fn):
        with Trace(torch.device("cpu")) as trace:
            result = fn()
        assert trace.obstacle is None
        return Tape(trace.operations, [result], library.load() if request.param == "kernels" else None), result

    return record


def test_a_constant_that_is_written_into_starts_afresh_on_replay(record):
    def fn():
        total = torch.zeros(2).add_(x) + torch.tensor([5.0, 5.0]).mul_(x)
        total[0] += 1
        return total

    x = torch.ones(2)
    tape, total = record(fn)
    x.fill_(2)
    tape.replay()
    tape.replay()
    assert total.tolist() == [13, 12]


def test_a_constant_that_is_read_and_then_written_starts_afresh_too(record):
    x = torch.ones(1)
    tape, total = record(lambda: (total := torch.zeros_like(x)).add_(x + total))
    tape.replay()
    assert total.item() == 1


def test_memory_that_numpy_owns_is_no_constant(record):
    scale = np.ones(2, np.float32)
    tape, result = record(lambda: torch.from_numpy(scale) * 2)
    scale[:] = 4
    tape.replay()
    assert result.tolist() == [8, 8]


def test_only_what_leaves_a_mark_is_replayed(record):
    def fn():
        x.cos()
        torch.rand(1)
        counter.add_(x.sin().round())
        return x * torch.arange(2).cumsum(0)

    x, counter = torch.ones(2), torch.zeros(2)
    tape, _ = record(fn)
    tape.replay()
    assert counter.tolist() == [2, 2]
    assert {"rand", "sin"} <= set(tape.left_to_torch)
    assert not {"cos", "arange", "cumsum"} & set(tape.left_to_torch)


def test_statistics_move_though_the_result_does_not_depend_on_them(record):
    norm, x = torch.nn.BatchNorm1d(1, momentum=0.5), torch.tensor([[7.0], [9.0]])
    tape, _ = record(lambda: (norm(x), x * 2)[1])
    tape.replay()
    assert (norm.running_mean.item(), norm.num_batches_tracked.item()) == (6, 2)


@pytest.mark.parametrize(
    "fn",
    [
        torch.Tensor.numpy,
        torch.Tensor.tolist,
        torch.Tensor.nonzero,
        bool,
        lambda x: torch.tensor([x[0], 2]),
        lambda x: torch.as_tensor([[x.max()]]),
        lambda x: x.new_tensor([x.max()]),
        lambda x: torch.Tensor([x.max()]),
        lambda x: torch.LongTensor([x.long().max()]),
        lambda x: torch.ones(3).tensor_split(x.long()),
        lambda x: torch.nn.utils.rnn.pack_padded_sequence(torch.ones(2, 1), x.long()),
        lambda x: x.clone().resize_(100),
        lambda x: torch.from_numpy(np.zeros(1, np.float32)).add_(x),
    ],
)
def test_what_a_replay_would_get_wrong_is_an_obstacle(fn):
    with Trace(torch.device("cpu")) as trace:
        fn(torch.ones(1))
    assert trace.obstacle
