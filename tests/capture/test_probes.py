"""The check of Python's values, in C and in Python."""

import gc
from collections import OrderedDict

import pytest
from ding_like.capture._probes import all_hold

from ding_like.capture import probes


class Other:
    pass


class Thing:
    pass


def world():
    thing, cell = Thing(), [1000.0]
    plain, ordered = {"a": 1.5, "b": thing}, OrderedDict(x=1, y=1)
    listed = [
        probes.probe(dict.get, [plain, plain], ["a", "absent"]),
        probes.probe(gc.get_referents, [cell]),
        probes.probe(list, [plain, ordered]),
        probes.probe(len, [vars(thing), cell]),
        probes.probe(type, [thing]),
        probes.probe(lambda it: 10**9 + getattr(it, "__len__")(), [ordered]),  # noqa: B009
        probes.probe(repr, []),
    ]
    return listed, {"thing": thing, "cell": cell, "plain": plain, "ordered": ordered, "Other": Other}


@pytest.mark.parametrize("check", [all_hold, probes.all_hold_in_python])
@pytest.mark.parametrize(
    ("change", "holds"),
    [
        ("plain['b'] = None; ordered['x'] = 2; cell[0] = cell[0]", True),
        ("plain['a'] = float('1.5')", False),
        ("plain['absent'] = 0", False),
        ("plain['a'] = plain.pop('a')", False),
        ("del plain['b']", False),
        ("ordered.move_to_end('x')", False),
        ("cell[0] += 0", False),
        ("cell.append(0)", False),
        ("cell.clear()", False),
        ("thing.new = 0", False),
        ("thing.__class__ = Other", False),
    ],
)
def test_a_change_is_seen(check, change, holds):
    listed, names = world()
    assert check(listed) is True
    exec(change, names)
    assert check(listed) is holds


@pytest.mark.parametrize("check", [all_hold, probes.all_hold_in_python])
def test_an_error_in_reading_is_raised(check):
    listed = [probes.probe(lambda it: 1 / it[0], [number := [1]])]
    number[0] = 0
    with pytest.raises(ZeroDivisionError):
        check(listed)
