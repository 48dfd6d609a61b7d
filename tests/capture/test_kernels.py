"""Every rule and every build of the kernels, against torch."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from ding_like.capture import in_c, library
from ding_like.capture.tape import Tape
from ding_like.capture.trace import Trace
from ding_like.system.threads import torch_threads

CPU = torch.device("cpu")
SPECIAL = [0.0, -0.0, 1.0, -1.0, 1e-30, -1e-7, 1e-4, 0.3, 9.0, -20.0, 88.0, 89.0, -86.0, -200.0, 3e38, math.inf]
SPECIAL += [-math.inf, math.nan]
every_build = pytest.mark.parametrize("build", library.usable_builds())


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    with torch_threads(1):
        yield


def replayed(fn, inputs, build):
    """Recorded on other values, so that a result which the replay has not written cannot pass."""
    own = [torch.empty_strided(it.shape, it.stride(), dtype=it.dtype).fill_(1) for it in inputs]
    with Trace(CPU) as trace:
        results = fn(*own)
    tape = Tape(trace, results, library.Library(build))
    for target, values in zip(own, inputs, strict=True):
        target.copy_(values)
    tape.replay()
    tape.replay()
    return results, tape, trace


def with_gradient(fn):
    def both(*inputs):
        leaves = [it.detach().requires_grad_() for it in inputs]
        result = fn(*leaves)
        weights = torch.arange(result.numel()).view(result.shape).float().cos()
        return [result, *torch.autograd.grad((result * weights).sum(), leaves, materialize_grads=True)]

    return both


def chosen(x):
    return x.detach().argmax(-1, keepdim=True)


SMOOTH = [
    lambda a, b: (a + b) * (a - 2) / (b.abs().detach() + 1) - torch.add(a, b, alpha=0.3) + (1 - b) + (-a) ** 2,
    lambda a, b: a.tanh() + b.sigmoid() * a.relu() + (b * b + 1).log().exp().sqrt(),
    lambda a, b: (a * 2).tanh_() + (b * 1).relu_(),
    lambda a, b: torch.minimum(a, b) + torch.maximum(a, b * 2) + a.clamp(-0.5, 0.5) + b.clamp(min=0) + b.clamp(max=1),
    lambda a, b: torch.where((a > 0) | ~(b != a), a, b).masked_fill(b <= -1, 3.0) + (a < b).float(),
    lambda a, b: a.sum(0) + b.mean(0) + a.sum(-1, keepdim=True) + b.mean() + a.detach().amax(0) + b.detach().amax(),
    lambda a, b: a.log_softmax(-1) + b.log_softmax(0) + a.lerp(b, 0.25) + a.addcmul(a, b),
    lambda a, b: F.mse_loss(a, b) + F.smooth_l1_loss(a, b) + F.smooth_l1_loss(a, 3 * b, beta=0.5),
    lambda a, b: a.gather(-1, chosen(b)) + b.gather(0, a.detach().argmax(0, keepdim=True)),
    lambda a, b: torch.cat([a, b], 0).sum(0) + torch.stack([a, b.clone()], -1).sum((0, -1)),
    lambda a, b: a * sum(torch.std_mean(torch.cat([b, a]).detach())) * torch.linalg.vector_norm(b.detach()),
]


@st.composite
def pairs(draw):
    """Two tensors of one shape, each with strides of its own."""
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 17, 40]), min_size=1, max_size=2))
    shape[0] *= draw(st.sampled_from([1, 1, 31]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    layouts = [lambda x: x, lambda x: x.t().contiguous().t(), lambda x: torch.stack([x, x], -1)[..., 1]]
    return [draw(st.sampled_from(layouts))(torch.randn(shape, generator=generator)) for _ in range(2)]


@every_build
@pytest.mark.parametrize("fn", SMOOTH)
@settings(max_examples=12)
@given(inputs=pairs())
def test_values_and_gradients_are_torchs(build, fn, inputs):
    results, tape, _ = replayed(with_gradient(fn), inputs, build)
    expected = with_gradient(fn)(*(it.double() for it in inputs))
    for result, wanted in zip(results, expected, strict=True):
        torch.testing.assert_close(result.double(), wanted, rtol=1e-4, atol=2e-5 * (1 + wanted.abs().max().item()))
    assert tape.left_to_torch == []


def test_those_cases_use_every_rule():
    inputs = [torch.ones(3, 2), torch.ones(3, 2)]
    used = {it.name.strip("_") for fn in SMOOTH for it in replayed(with_gradient(fn), inputs, "plain")[2].operations}
    assert in_c._RULES.keys() - used == {"mm", "addmm", "fused_adam", "copy"}  # which have tests of their own


@every_build
@settings(max_examples=60)
@given(
    st.lists(st.sampled_from([1, 2, 5, 6, 7, 16, 17, 33, 48, 64, 65, 128, 129, 300]), min_size=3, max_size=3),
    st.lists(st.booleans(), min_size=2, max_size=2),
    st.sampled_from([None, "row", "whole"]),
)
def test_a_product_of_small_integers_is_exact(build, sizes, transposed, start):
    rows, depth, columns = sizes
    shapes = [(rows, depth), (depth, columns), (columns,) if start == "row" else (rows, columns)]
    inputs = [torch.randint(-9, 10, shape).float() for shape in shapes]
    inputs[:2] = [it.T.contiguous().T if flip else it for it, flip in zip(inputs, transposed, strict=False)]

    def product(a, b, c):
        return [torch.addmm(c, a, b) if start else a @ b]

    results, tape, _ = replayed(product, inputs, build)
    assert torch.equal(results[0], product(*inputs)[0])
    assert tape.left_to_torch == []


@every_build
@pytest.mark.parametrize("fn", [torch.tanh, torch.exp, torch.sigmoid, torch.log, torch.sqrt, torch.relu])
def test_functions_are_right_to_a_few_units_in_the_last_place(build, fn):
    x = torch.cat([torch.tensor(SPECIAL), torch.linspace(-80, 80, 20_001), torch.logspace(-20, 1, 5000)])
    (result,), _, _ = replayed(lambda x: [fn(x)], [x], build)
    torch.testing.assert_close(result, fn(x.double()).float(), rtol=5e-7, atol=1e-37, equal_nan=True)


@every_build
def test_infinities_and_nans_spread_as_in_torch(build):
    a, b = torch.cartesian_prod(torch.tensor(SPECIAL), torch.tensor(SPECIAL)).T

    def fn(a, b):
        both = torch.stack([a, b], -1)
        compared = [a > b, a >= b, a == b, a != b, a.bool(), torch.minimum(a, b), torch.maximum(a, b), a.clamp(-1, 1)]
        return [*compared, both.amax(-1), both.argmax(-1), both.log_softmax(-1), a.clone().copy_(b)]

    torch.testing.assert_close(replayed(fn, [a, b], build)[0], fn(a, b), equal_nan=True)


@pytest.mark.parametrize("index", [-1, 3, 2**40])
def test_an_index_out_of_bounds_is_an_error(index):
    with pytest.raises(IndexError, match="out of bounds"):
        replayed(lambda x, at: [x.gather(0, at)], [torch.ones(3), torch.tensor([index])], "plain")


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x.long() + 2**40 + 1) - 2**40,
        lambda x: x.double() / 3,
        lambda x: torch.div(x, 2, rounding_mode="floor"),
        lambda x: x**3,
        lambda x: 2**x,
        lambda x: torch.std_mean(x, 0)[0],
        lambda x: torch.linalg.vector_norm(x, 1),
        lambda x: F.mse_loss(x, x * 2, reduction="sum"),
        lambda x: torch.addmm(x[0, 0], x[0, 0], x[0, 0], beta=2),
        lambda x: x.argmax(),
        lambda x: x.argmax(dim=None, keepdim=True),
        lambda x: x.sum(dtype=torch.float64).float().gather(0, torch.zeros(1, dtype=torch.long)),
        lambda x: torch.complex(x, x).conj().imag + 1,
        lambda x: (x > 0).sum(),
        lambda x: x.permute(3, 1, 0, 2) + x,
    ],
)
def test_what_no_rule_covers_is_left_to_torch(fn):
    x = torch.randn(2, 2, 2, 2) * 5
    (result,), tape, _ = replayed(lambda x: [fn(x)], [x], "plain")
    assert torch.equal(result, fn(x))
    assert tape.left_to_torch


def test_an_outdated_build_is_not_loaded(monkeypatch):
    monkeypatch.setattr(library.zlib, "crc32", lambda source: 0)
    with pytest.raises(library.Unavailable, match="has changed"):
        library.Library("plain")
