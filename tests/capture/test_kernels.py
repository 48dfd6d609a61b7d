"""Every rule and every build of the kernels, against torch."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from ding_like.capture import library, rules
from ding_like.capture.tape import Tape
from ding_like.capture.trace import Trace
from ding_like.system.threads import torch_threads

CPU = torch.device("cpu")
SPECIAL = [0.0, -0.0, 1.0, -1.0, 1e-30, 1e-40, -1e-7, 1e-4, 0.3, 9.0, -20.0, 88.0, 89.0, -86.0, -200.0, 3e38, math.inf]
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
    lambda a, b: (
        F.softplus(a) + F.softplus(b, 2, 1) + F.leaky_relu(a) + F.elu(b) + F.elu_(a * 1) + F.silu(a) + F.gelu(b)
    ),
    lambda a, b: a.abs().log1p() + b.expm1() + a.detach().floor() + (b * b + 1).rsqrt() + 2 / (a * a + 1),
    lambda a, b: a.softmax(-1) * b.softmax(0) + F.huber_loss(a, b, delta=0.5) + F.mse_loss(a, b, reduction="none"),
    lambda a, b: F.smooth_l1_loss(a, b, reduction="none") + a[0] + b[-1:] + a[..., ::2].sum() + a.mean() ** 5,
    lambda a, b: a[:9].index_select(0, b.detach()[:9].argmax(0).flatten()).sum(0) + torch.zeros_like(a).add_(b),
    lambda a, b: a.new_zeros(a.shape).add_(a) + torch.zeros(b.shape, dtype=b.dtype).add_(b) + (a * 1).zero_(),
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
    assert_like_torch(fn, inputs, build)


def test_those_cases_use_every_rule():
    inputs = [torch.ones(3, 2), torch.ones(3, 2)]
    used = {it.name.strip("_") for fn in SMOOTH for it in replayed(with_gradient(fn), inputs, "plain")[2].operations}
    with_own_tests = {"fused_adam", "copy", *rules.products.RULES, *rules.norms.RULES}
    assert rules.RULES.keys() - used == with_own_tests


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


def assert_like_torch(fn, inputs, build):
    results, tape, _ = replayed(with_gradient(fn), inputs, build)
    expected = with_gradient(fn)(*(it.double() for it in inputs))
    for result, wanted in zip(results, expected, strict=True):
        torch.testing.assert_close(result.double(), wanted, rtol=1e-4, atol=2e-5 * (1 + wanted.abs().max().item()))
    assert tape.left_to_torch == []


@st.composite
def convolutions(draw):
    """A convolution of a sequence or an image, and its inputs."""
    dims, (rows, inputs, outputs) = draw(st.integers(1, 2)), [draw(st.sampled_from([1, 3, 16, 70])) for _ in range(3)]
    size, stride, padding, more = ([draw(st.integers(low, low + 2)) for _ in range(dims)] for low in (1, 1, 0, 0))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    shapes = (rows, inputs, *(it + 2 * extra for it, extra in zip(size, more, strict=True))), (outputs, inputs, *size)
    x, weight, bias = (torch.randn(shape, generator=generator) for shape in (*shapes, (outputs,)))
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if draw(st.booleans()) else x
    convolve = partial(F.conv1d if dims == 1 else F.conv2d, stride=stride, padding=padding)
    return convolve, [x, weight, bias][: draw(st.integers(2, 3))]


@every_build
@settings(max_examples=40)
@given(convolutions())
def test_a_convolution_and_its_gradients_are_torchs(build, case):
    assert_like_torch(*case, build)


def batch_norm(is_training, x, weight=None, bias=None):
    """With the statistics that it leaves."""
    mean, variance = x.detach().transpose(0, 1).flatten(1)[:, :2].exp().T.clone()
    out = F.batch_norm(x, mean := mean.contiguous(), variance := variance.contiguous(), weight, bias, is_training)
    return torch.cat([out.flatten(), mean, variance])


@every_build
@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (lambda x, *affine: F.layer_norm(x, [40], *affine), [(7, 40), (40,), (40,)]),
        (lambda x, weight: F.layer_norm(x, [3, 5], weight), [(2, 7, 3, 5), (3, 5)]),
        (lambda x: F.layer_norm(x, [17]), [(300, 17)]),
        *((partial(batch_norm, mode), [(9, 20), (20,), (20,)]) for mode in (True, False)),
        *((partial(batch_norm, mode), [(4, 3, 5, 6)]) for mode in (True, False)),
        (torch.bmm, [(3, 7, 20), (3, 20, 5)]),
        (lambda x, weight: F.linear(F.linear(F.linear(x, weight), weight.detach().mul(2)), weight), [(3, 9), (9, 9)]),
        (lambda x, y: x.permute(3, 1, 0, 2) + y, [(2, 3, 4, 5), (5, 3, 2, 4)]),
    ],
)
def test_layers_and_their_gradients_are_torchs(build, fn, shapes):
    torch.manual_seed(0)
    assert_like_torch(fn, list(map(torch.randn, shapes)), build)


@pytest.mark.parametrize(("shape", "dims"), [((100_001, 17), 0), ((3, 2**18), None), ((99, 33, 5, 41), (0, 1, 3))])
def test_a_long_sum_keeps_its_small_terms(shape, dims):
    (mean,), tape, _ = replayed(lambda x: [x.mean(dims)], [torch.full(shape, 0.1)], "plain")
    torch.testing.assert_close(mean, torch.full_like(mean, 0.1), rtol=5e-5, atol=0)
    assert tape.left_to_torch == []


def test_a_blend_is_exact_at_both_ends():
    def fn(start, end, weight):
        return [start.lerp(end, 1.0), end.lerp(start, 0.0), start.lerp(end, weight)]

    assert replayed(fn, list(torch.tensor([[-1e9], [0.5], [1.0]])), "plain")[0] == [0.5] * 3


def test_a_gradient_that_has_no_memory_is_refused():
    with Trace(CPU) as trace:
        with_gradient(lambda x: x.sgn() * x)(torch.ones(3))
    assert trace.obstacle


def test_a_factor_that_changes_between_two_products_is_read_anew():
    def fn(x, weight):
        weight = weight.clone()
        before = [F.linear(x, weight), F.linear(x + 1, weight)]
        return [*before, F.linear(x, weight.add_(1))]

    inputs = [torch.randn(2, 5), torch.randn(7, 5)]
    torch.testing.assert_close(replayed(fn, inputs, "plain")[0], fn(*inputs))


@every_build
@pytest.mark.parametrize(
    "fn", [torch.tanh, torch.exp, torch.expm1, torch.sigmoid, torch.log, torch.log1p, torch.sqrt, torch.relu]
)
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
        lambda x: x.abs() ** 0.5,
        lambda x: F.gelu(x, approximate="tanh"),
        lambda x: F.selu(x),
        lambda x: F.conv2d(x, x[:, :1], groups=2),
        lambda x: F.conv2d(x, x, padding=1, dilation=2),
        lambda x: F.conv_transpose2d(x, x),
        lambda x: torch.std_mean(x, 0)[0],
        lambda x: torch.linalg.vector_norm(x, 1),
        lambda x: F.mse_loss(x, x * 2, reduction="sum"),
        lambda x: torch.addmm(x[0, 0], x[0, 0], x[0, 0], beta=2),
        lambda x: x.argmax(),
        lambda x: x.argmax(dim=None, keepdim=True),
        lambda x: x.sum(dtype=torch.float64).float().gather(0, torch.zeros(1, dtype=torch.long)),
        lambda x: torch.complex(x, x).conj().imag + 1,
        lambda x: (x > 0).sum(),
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
