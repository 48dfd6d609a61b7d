"""`--auto-recover` in a tagged pipeline. It imports no torch, so that nodes start quickly."""

import os
import signal
import time
from pathlib import Path

import pytest

from ding_like.errors import NodeError
from ding_like.framework import Parallel, Role, tag, task
from ding_like.framework.parallel import supervisor

pytestmark = pytest.mark.slow

ENDS = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "raise": lambda: 1 / 0,
}


def first_time(name):
    try:
        Path(name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class Adder:
    """Replies with the sum of all the numbers that it has had, so a lost or repeated ticket shows."""

    def __init__(self, how, lag):
        self.how, self.lag, self.sum = how, lag, 0
        tag(Role.COLLECTOR, reads=["number"], writes=["sums"])(self)

    def __call__(self, ctx):
        self.sum += ctx.number
        if (task.seat.rank, ctx.number) in [(1, 3), (0, 6), (1, 8)] and first_time(f"lost-{ctx.number}"):
            ENDS[self.how]()
        task.emit("from", task.seat.rank, only_remote=True)
        ctx.sums = self.sum

    def state_dict(self):
        return self.sum

    def load_state_dict(self, state):
        self.sum = state


def check_three_losses(how, lag, **options):
    def main():
        seen = []
        with task.start():
            task.field("sums", merge="list")
            task.on("from", lambda rank: None)
            task.use(tag(Role.LEARNER, writes=["number"])(lambda ctx: setattr(ctx, "number", ctx.total_step)))
            task.use(Adder(how, lag)).use(tag(Role.LEARNER, reads=["sums"])(lambda ctx: seen.append(ctx.sums)))
            task.run(12)
        return seen

    sums = [sum(range(max(step - lag, 0) + 1)) for step in range(12)]
    assert Parallel.runner(3, auto_recover=True, **options)(main)[0] == [[total] * 2 for total in sums]
    assert len(list(Path().glob("lost-*"))) == 3


@pytest.mark.usefixtures("light_nodes")
@pytest.mark.parametrize(
    ("how", "lag", "options"),
    [
        ("kill", 0, {}),
        ("kill", 1, {"topology": "star", "protocol": "tcp"}),
        ("raise", 1, {}),
        ("freeze", 0, {"heartbeat_timeout": 1.5}),
    ],
)
def test_a_replacement_gets_its_state_and_its_open_tickets(how, lag, options):
    check_three_losses(how, lag, **options)


@pytest.mark.usefixtures("light_nodes")
def test_a_busy_launcher_hears_that_a_replacement_has_joined_before_it_hears_of_a_later_loss(monkeypatch):
    def late(*args, wait=supervisor.wait):
        time.sleep(0.3)  # the fault under test: messages pile up on several lines
        return wait(*args)

    monkeypatch.setattr(supervisor, "wait", late)
    check_three_losses("raise", 1)


@pytest.mark.usefixtures("light_nodes")
@pytest.mark.parametrize(
    ("failing", "message"),
    [("helper", r"recovered 2 time\(s\), all that --max-retries"), ("lead", "without a CkptSaver")],
)
def test_a_loss_that_cannot_be_made_good_ends_the_run(failing, message):
    def main():
        with task.start():
            for role in ("lead", "helper"):
                task.use(tag(role)(lambda ctx, role=role: role == failing and 1 / 0))
            task.run(3)

    with pytest.raises(NodeError, match=f"(?s)ZeroDivisionError.*{message}"):
        Parallel.runner(2, auto_recover=True, max_retries=2)(main)
