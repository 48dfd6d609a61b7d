import logging

import ding_like.compat.timer as timer
from ding_like.compat import StepTimer, task


def test_it_times_both_halves_and_passes_errors_on(monkeypatch, caplog):
    clock, caught = [0.0], []
    monkeypatch.setattr(timer, "perf_counter", lambda: clock[0])

    def outer(ctx):
        clock[0] += 1
        try:
            yield
        except KeyError:
            caught.append(ctx.total_step)
        clock[0] += 2

    def inner(ctx):
        clock[0] += 10
        if ctx.total_step == 1:
            raise KeyError

    with caplog.at_level(logging.INFO, "ding_like"), task.start():
        task.use_wrapper(StepTimer(print_per_step=2)).use(outer).use(inner).run(3)

    assert caught == [1]
    assert caplog.messages.count("outer took 3000.00 ms, and 3000.00 ms on average") == 2
    assert caplog.messages.count("inner took 10000.00 ms, and 10000.00 ms on average") == 2
