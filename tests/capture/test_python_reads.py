"""A captured call follows whatever its Python reads, or is refused."""

import copy
import dataclasses
import datetime
import functools
import gc
import itertools
import logging
import os
import signal
import sys
import time
from collections import OrderedDict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from easydict import EasyDict
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from ding_like.capture.captured import Captured, Settings
from ding_like.capture.python_watch import watching
from ding_like.learning.objective import Objective
from ding_like.learning.update import UpdateStep
from ding_like.learning.weights import FlatWeights
from tests.pipelines import build_policy, whole_batch
from tests.support import short

LEVEL = 1.0
HERE = sys.modules[__name__]


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float = 1.0


def by_attribute(holder, name="value"):
    setattr(holder, name, 1.0)
    return functools.partial(setattr, holder, name)


def from_global():
    return lambda: LEVEL, by_attribute(HERE, "LEVEL")


def from_import():
    def read():
        from tests.capture.test_python_reads import LEVEL

        return LEVEL

    return read, by_attribute(HERE, "LEVEL")


def from_closure():
    value = 1.0

    def change(new):
        nonlocal value
        value = new

    return lambda: value, change


def from_default():
    held = [1.0]
    return lambda held=held: held[0], functools.partial(held.__setitem__, 0)


def from_class():
    class Base:
        pass

    it = type("Derived", (Base,), {})()
    return lambda: it.value, by_attribute(Base)


def from_an_attribute_that_appears():
    it = SimpleNamespace()
    return lambda: getattr(it, "value", 1.0), functools.partial(setattr, it, "value")


def from_computed_name():
    it = SimpleNamespace()
    return lambda number=2: getattr(it, f"level{number}"), by_attribute(it, "level2")


def from_property_and_slots():
    class Outer:
        inner = Slotted()

        @property
        def level(self):
            return self.inner.value

    it = Outer()
    return lambda: it.level, by_attribute(it.inner)


def from_special_method():
    read, change = from_closure()
    it = type("Table", (), {"__getitem__": lambda self, key: read()})()
    return lambda: it[0], change


def from_replaced_method():
    it = type("Source", (), {"read": lambda self: 1.0})()
    return lambda: it.read(), lambda new: setattr(it, "read", lambda: new)


def from_cached_object():
    options = functools.cache(lambda: SimpleNamespace())
    return lambda: options().value, by_attribute(options())


def from_config_key():
    cfg = EasyDict(learn={"value": 1.0})
    return lambda: cfg["learn"]["value"], by_attribute(cfg.learn)


def from_all_config_keys():
    cfg = EasyDict(terms={"a": 0.0})
    return lambda: sum({**cfg.terms}.values()), by_attribute(cfg.terms, "b")


def from_queue():
    queue = deque([1.0], 1)
    return lambda: queue[-1], queue.append


def from_order():
    table = OrderedDict.fromkeys([1.0])
    return lambda: next(reversed(table)), lambda new: table.move_to_end(table.setdefault(new, None) or new)


def from_array():
    array = np.ones(3, np.float32)
    return lambda: float(array[0]) * torch.from_numpy(array).mean(), array.fill


def from_replaced_tensor():
    it = SimpleNamespace(value=torch.ones(2))
    return lambda: it.value[1] * it.value.sin().sum(), lambda new: setattr(it, "value", torch.full((2,), new))


def from_tensor_with_other_data():
    tensor = torch.ones(())
    return lambda: tensor, lambda new: setattr(tensor, "data", torch.tensor(new))


def from_a_gradient():
    weight = torch.ones((), requires_grad=True)
    return lambda: 1 if weight.grad is None else weight.grad, lambda new: setattr(weight, "grad", torch.tensor(new))


def from_a_flag_on_a_tensor():
    tensor = torch.ones(())
    return lambda: getattr(tensor, "level", 1.0), functools.partial(setattr, tensor, "level")


def from_indexing_and_a_distribution():
    table, at = torch.ones(2, 2), torch.tensor([1, 0])

    def read():
        chosen = table[torch.arange(2), at] + (table * F.one_hot(at, 2)).sum(1)
        return chosen.sum() + torch.distributions.Categorical(logits=table).log_prob(at).sum()

    return read, table[0].fill_


def from_environment():
    os.environ["DING_LIKE_TEST_LEVEL"] = "1"
    return lambda: float(os.environ["DING_LIKE_TEST_LEVEL"]), lambda new: os.environ.update(
        DING_LIKE_TEST_LEVEL=str(new)
    )


SOURCES = [it for name, it in list(globals().items()) if name.startswith("from_")]
X = {"x": torch.ones(2)}


@pytest.mark.parametrize("source", SOURCES)
def test_a_change_takes_effect_and_replays_go_on(source):
    read, change = source()
    captured = Captured(lambda batch: batch["x"] * read(), None, Settings(lambda: None))
    for value in (1.0, 2.0, 3.0):
        change(value) if value > 1 else None
        for _ in range(3):
            assert captured(X).tolist() == pytest.approx([float(read())] * 2)
        assert captured.has_replayed


def noting(history=[]):  # noqa: B006
    history.append(1)
    return 1


def reseeding():
    torch.manual_seed(0)
    return 1


def backward(weight=torch.ones((), requires_grad=True)):  # noqa: B008
    weight.grad = None
    (weight * 2).backward()
    return 1


def matching(it=Slotted()):  # noqa: B008
    match it:
        case Slotted(value=1.0):
            return 1


def test_an_output_may_be_a_replaced_tensor_and_an_input_may_be_changed_in_place():
    def fn(batch):
        return it.value.expand(2), batch["x"].unsqueeze_(1).requires_grad_() * 2

    it, captured = SimpleNamespace(), Captured(fn, None, Settings(lambda: None))
    for value in range(4):
        it.value = torch.full((1,), value / 1)
        assert [part.tolist() for part in captured({"x": torch.ones(2)})] == [[value] * 2, [[2], [2]]]
    assert captured.replays == 2


@pytest.mark.parametrize(
    ("read", "reason"),
    [
        (lambda: time.time() * 0, "it uses time.time"),
        (lambda: datetime.datetime.now().year, "it uses datetime.datetime"),
        (lambda counter=itertools.count(): next(counter), "can change unseen"),  # noqa: B008
        (lambda: print(end="") or 1, "uses `print`"),
        (lambda: logging.getLogger("ding_like").warning("Now.") or 1, " uses "),
        (lambda it=SimpleNamespace(a=1): sum(vars(it).values()), "uses `vars`"),  # noqa: B008
        (lambda big=np.zeros(2**16): big[0], "a numpy array of over"),  # noqa: B008
        (lambda own=torch.Generator(): torch.rand((), generator=own), "torch.Generator"),  # noqa: B008
        (noting, "it changes"),
        (backward, "it changes"),
        (lambda: torch.ones(2, 2)[0, [torch.tensor(1), 0]], "Tensor.__getitem__"),
        (matching, "uses `case"),
        (lambda it=SimpleNamespace(), number=1: setattr(it, f"last{number}", torch.ones(())) or 1, ".last1"),  # noqa: B008
        (torch.inference_mode()(lambda: 2 if torch.ones(()) > 0 else 1), "inference_mode"),
        (lambda: torch.linalg.inv(torch.eye(1)), "test_python_reads.py"),
        (lambda: torch.ones(2)[torch.ones(2) > 0], "reads a tensor's values"),
        (reseeding, "manual_seed"),
    ],
)
def test_what_no_replay_can_follow_runs_eagerly_with_its_reason(read, reason):
    captured = Captured(lambda batch: batch["x"] * read(), None, Settings(lambda: None))
    for _ in range(5):
        captured(X)
    assert captured.replays == 0
    assert reason in captured.report()["why_not"]


def test_a_signal_or_a_collection_during_the_recording_changes_nothing(request):
    def on_signal(number, frame):
        time.time()

    def on_collection(phase, facts):
        time.time()

    def interrupted(batch):
        return batch["x"] * len([[] for _ in range(5000)])

    request.addfinalizer(functools.partial(signal.signal, signal.SIGUSR2, signal.signal(signal.SIGUSR2, on_signal)))
    gc.callbacks.append(on_collection)
    request.addfinalizer(functools.partial(gc.callbacks.remove, on_collection))
    with watching(interrupted) as state:
        signal.raise_signal(signal.SIGUSR2)
        interrupted(X)
    assert state.description.marks
    assert state.obstacle is None


LAYERS = {
    "linear": lambda: nn.Linear(6, 6),
    "tanh": nn.Tanh,
    "leaky": nn.LeakyReLU,
    "gelu": nn.GELU,
    "layer norm": lambda: nn.LayerNorm(6),
    "batch norm": lambda: nn.BatchNorm1d(6),
    "dropout": lambda: nn.Dropout(0.25),
    "gru": lambda: nn.GRUCell(6, 6),
}
LOSSES = [
    F.mse_loss,
    F.smooth_l1_loss,
    F.l1_loss,
    lambda out, y: F.cross_entropy(out, y.softmax(-1)),
    lambda out, y: (F.huber_loss(out, y, reduction="none") * (0.3 - (y < out).float()).abs()).mean(),
]


class Random(nn.Module):
    def __init__(self, layers, read):
        super().__init__()
        self.first, self.layers, self.read = nn.Linear(6, 6), nn.ModuleList(LAYERS[it]() for it in layers), read
        self.skips = False

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = layer(x) + x if self.skips else layer(x)
        return x * self.read()


CHANGES = [
    lambda model, change, value: change(value),
    lambda model, change, value: setattr(model, "skips", not model.skips),
    lambda model, change, value: model.train(not model.training),
    lambda model, change, value: model.first.register_forward_hook(lambda module, given, out: out + value),
    lambda model, change, value: model.first.bias.register_hook(lambda grad: grad * value),
    lambda model, change, value: model.first.bias.requires_grad_(not model.first.bias.requires_grad),
    lambda model, change, value: setattr(model, "unread", value),
]


@settings(max_examples=12)
@given(
    st.lists(st.sampled_from(sorted(LAYERS)), max_size=3),
    st.sampled_from(LOSSES),
    st.sampled_from(SOURCES),
    st.dictionaries(st.integers(3, 9), st.sampled_from(CHANGES), min_size=1, max_size=3),
)
def test_random_models_under_random_changes_train_as_they_do_eagerly(layers, loss, source, changes):
    def results(why_not):
        torch.manual_seed(0)
        read, change = source()
        weights = FlatWeights(model := Random(layers, read))
        objective = Objective(lambda batch, _: (loss(model(batch["x"]), batch["y"]), {}), list(model.parameters()))
        step = UpdateStep(objective, weights, torch.zeros(()), 1.0, (0.9, 0.99, 1e-2), Settings(lambda: why_not))
        step.learning_rate.set(1e-2)
        measured = []
        for number in range(12):
            changes.get(number, lambda *_: None)(model, change, 1 + number / 8)
            step.follow_freezing()
            measured.append(step({"x": torch.randn(5, 6), "y": torch.randn(5, 6)}, number))
        return step.take.replays, [torch.stack(measured), copy.deepcopy(model.state_dict())]

    (replays, captured), (_, eager) = results(None), results("off")
    assert replays >= 10 - len(changes)
    torch.testing.assert_close(captured, eager, atol=1e-4, rtol=1e-3)


def test_a_trainers_own_generator_may_change_a_value_between_two_steps():
    def losses(compile):
        torch.manual_seed(0)
        policy = build_policy(short("dqn", learn={"compile": compile}))
        flags, obs = torch.zeros(4, dtype=torch.bool), torch.ones(4, 4)

        def batches():
            for discount in (0.9, 0.9, 0.9, 0.1):
                policy.cfg.learn.discount = discount
                yield {"obs": obs, "next_obs": obs, "action": flags.long(), "reward": obs[0], "terminated": flags}

        return policy.learn_mode.update(batches(), 0)["loss"]

    torch.testing.assert_close(losses(True), losses(False))


class Acting(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.layer, self.read = nn.Linear(4, 3), read

    def forward(self, obs):
        out = self.layer(obs) * self.read() + torch.rand(len(obs), 1)
        return {"logits": out[:, :2], "value": out[:, 2]}


def test_acting_is_replayed_until_a_value_changes_and_always_gives_the_eager_result():
    def outputs(compile):
        torch.manual_seed(0)
        read, change = from_global()
        actor = build_policy(short("ppo", learn={"compile": compile}), model=Acting(read)).collect_mode
        shards, results, reasons = whole_batch(), [], []
        for step, rows in enumerate([3, 3, 5, 3, 3]):
            change(2.0) if step == 4 else None
            results.append(actor.forward({"obs": np.full((rows, 4), step, np.float32)}, shards)["logits"])
            reasons.append(actor.why_eager)
        return np.concatenate(results), reasons

    (captured, reasons), (eager, _) = outputs(True), outputs(False)
    np.testing.assert_allclose(captured, eager, atol=1e-5)
    assert reasons == [None] * 4 + [f"{__name__}.LEVEL has changed"]
