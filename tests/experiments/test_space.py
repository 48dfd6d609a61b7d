"""What `--vary` and the other flags of a sweep mean."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ding_like
from ding_like.entry.sweep.definition import Definition
from ding_like.entry.sweep.search import _rounded
from ding_like.entry.sweep.space import Range, as_stored, read_space, split_flags
from ding_like.errors import UsageError


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("a=1,2", [1, 2]),
        (" a = 1e-4, 3E-4 ,", [1e-4, 3e-4]),
        ("a=null,lstm,my:Net,ALE/Pong-v5,../x", [None, "lstm", "my:Net", "ALE/Pong-v5", "../x"]),
        ("a=[64,64],[256],{start: 1, end: 0}", [[64, 64], [256], {"start": 1, "end": 0}]),
        ("a=1e-5..1e-2", Range(1e-5, 1e-2, True)),
        ("a=0.9 .. .999", Range(0.9, 0.999, False)),
        ("a=3e-5..3e-4", Range(3e-5, 3e-4, True)),
        ("a=0..100", Range(0, 100, False)),
        ("a=-3..-1", Range(-3, -1, False)),
        ("a=2..8:LOG", Range(2, 8, True)),
        ("a=1..1_000:linear", Range(1, 1000, False)),
    ],
)
def test_values_are_read_as_typed_and_as_stored(text, values):
    space = read_space(split_flags([text]))
    assert space == read_space(as_stored(space)) == {"a": values}


def test_python_may_give_any_sequence():
    assert read_space({"a": range(2), "b": np.array([0.5])}) == {"a": [0, 1], "b": [0.5]}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["a"], "takes KEY=A,B"),
        (["a="], "needs a list of values"),
        (["a=[1,2"], "cannot read the value of --vary a"),
        (["a=1", "a=2"], "stands twice"),
        (["a=1,2", "a.b=3"], "a.b is a part of a"),
        (["seed=1,2"], "--seeds N"),
        (["a=1e-4...1e-2"], "has 3 dots"),
        (["a=3..1"], "must rise"),
        (["a=0..1:log"], "must begin above 0"),
        (["a=1..2:cubic"], ":log or :linear"),
        (["a=1..2"], "Add --trials"),
        ([f"{key}=0,1,2,3,4,5,6,7,8,9" for key in "abcdefghij"], "at most 10,000 runs"),
    ],
)
def test_a_wrong_flag_is_refused_at_once(flags, words):
    with pytest.raises(UsageError, match=words):
        ding_like.sweep({"algo": "ppo"}, split_flags(flags))
    assert not Path("runs").exists()


def test_a_resume_may_only_add_runs():
    stored = asdict(Definition.of({"config": {"algo": "ppo"}, "vary": {"a": "1,2"}, "seeds": 3}, {}))
    assert Definition.of({"vary": None, "seeds": None}, stored).runs == 6
    assert Definition.of({"config": {"algo": "ppo"}, "vary": {"a": (1, 2)}, "seeds": 4}, stored).runs == 8
    assert Definition.of({"vary": None, "seeds": np.int64(4), "metric": "x"}, stored).metric == "x"
    for change in [
        {"seeds": range(9)},
        {"vary": {"a": "1,3"}},
        {"seeds": 2},
        {"trials": 5},
        {"config": {"algo": "dqn"}},
    ]:
        with pytest.raises(UsageError, match="A resume can only raise"):
            Definition.of({"vary": None} | change, stored)


def test_a_sweep_overwrites_nothing():
    Path("notes.txt").touch()
    with pytest.raises(UsageError, match="holds other files"):
        ding_like.sweep({"algo": "ppo"}, sweep_dir=".", resume=True)
    Path("sweep.json").write_text("{}")
    with pytest.raises(UsageError, match="already holds a sweep"):
        ding_like.sweep({"algo": "ppo"}, sweep_dir=".")


@given(st.floats(1e-9, 1e6), st.floats(1e-6, 1e3), st.floats(0, 1), st.booleans())
def test_a_sampled_value_is_rounded_by_little_and_stays_in_its_range(low, growth, share, is_log):
    high = low * (1 + growth)
    value = min(low + share * (high - low), high)
    rounded = _rounded(value, Range(low, high, is_log))
    assert low <= rounded <= high
    assert abs(rounded - value) <= 0.0051 * min(high - low, value if is_log else high)
