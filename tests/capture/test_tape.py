import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ding_like.capture import library
from ding_like.capture.tape import Tape
from ding_like.capture.trace import Trace


@pytest.fixture(params=["torch", "kernels"])
def record(request):
    def record(fn):
        with Trace(torch.device("cpu")) as trace:
            result = fn()
        assert trace.obstacle is None
        return Tape(trace, [result], library.load() if request.param == "kernels" else None), result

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


@pytest.mark.parametrize("keep", [lambda it: it, torch.Tensor.detach, lambda it: it.data, lambda it: it[:1]])
def test_an_intermediate_result_that_the_caller_keeps_is_not_overwritten(record, keep):
    def fn():
        kept.append(keep(doubled := x * 2))
        return (doubled + 1) * 3 + 1

    x, kept = torch.ones(1), []
    tape, result = record(fn)
    x.fill_(5)
    tape.replay()
    assert (kept[0].item(), result.item()) == (10, 34)


def test_a_chain_of_operations_runs_in_one_block_of_memory():
    x = torch.ones(4)
    with Trace(torch.device("cpu")) as trace:
        result = ((x * 2 + 1) * 3 + 1) * 2
    (program,) = Tape(trace, [result], library.load())._calls
    assert len({step.instruction.at[0].data for step in program.steps}) == 2  # and the result's own


STEPS = [
    lambda a, b: a + b,
    lambda a, b: a.tanh() * b,
    lambda a, b: a.T - b,
    lambda a, b: (a @ b).tanh(),
    lambda a, b: a - b.mean(0),
    lambda a, b: a + a[:1],
    lambda a, b: torch.cat([a[2:], b[:2]]),
    lambda a, b: a.clone().add_(b),
    lambda a, b: a.sin() + b.log_softmax(1),
]


@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=12))
def test_shared_memory_changes_no_result(steps):
    def fn():
        made = [x, x + 1, x * 2, -x]
        for step, first, second in steps:
            made.append(step(made[-1 - first], made[-1 - second]))
        return made[-1] + made[-2]

    x = torch.zeros(4, 4)
    with Trace(torch.device("cpu")) as trace:
        result = fn()
    tape = Tape(trace, [result], library.load())
    for seed in range(2):
        x.copy_(torch.rand(4, 4, generator=torch.Generator().manual_seed(seed)))
        tape.replay()
        assert result == pytest.approx(fn(), rel=1e-3, abs=1e-3)
