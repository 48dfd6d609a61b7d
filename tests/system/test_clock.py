import queue
import threading
import time
from functools import partial

import pytest

from ding_like.system import clock
from ding_like.system.clock import Deadline, Stopwatch


@pytest.fixture
def system_time(monkeypatch):
    """A clock of its own, without a thread, whose readings of the system's clock the test sets."""
    now = [100.0]
    own = clock._Clock(lambda: now[0])
    monkeypatch.setattr(own, "run_for", lambda user: None)
    monkeypatch.setattr(clock, "_clock", own)

    def advance(*steps):
        for seconds in steps:
            now[0] += seconds
            clock._clock.read()

    return advance


def test_a_pause_counts_as_a_fifth_of_a_second(system_time):
    watch = Stopwatch()
    system_time(*[0.1] * 10, 3600, *[0.1] * 10)
    assert watch.elapsed_s == pytest.approx(2.2)


def test_a_call_that_began_before_anybody_timed_it_is_charged_for_the_time_since_the_last_pause(system_time):
    """So env workers that hang together, and are waited for in turn, take one time-out in all."""
    system_time(*[0.1] * 10)
    assert Stopwatch(since=100.3).elapsed_s == pytest.approx(0.7)
    system_time(3600, 0.1)
    assert Stopwatch(since=100.3).elapsed_s == pytest.approx(0.1)


def test_a_deadline_passes_during_one_long_wait():
    attempts, began = [], time.monotonic()
    assert not Deadline(0.6).wait(lambda left: attempts.append(left) or threading.Event().wait(left))
    assert time.monotonic() - began >= 0.6
    assert len(attempts) < 3  # as it would take if the clock ran only when it is asked
    with pytest.raises(queue.Empty):
        Deadline(0).get(partial(queue.SimpleQueue().get, True))
