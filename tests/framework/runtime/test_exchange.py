"""Ticket and reply. What holds on several workers must hold in one process, so most tests run both."""

import os
import threading

import numpy as np
import pytest

from ding_like.errors import PayloadError, PipelineError
from ding_like.framework import OnlineRLContext, Parallel, tag, task
from ding_like.framework.parallel.transport import codec
from ding_like.values.packing import Snapshot

pytestmark = pytest.mark.usefixtures("light_nodes")


@pytest.fixture(params=["one process", "three workers"])
def launch(request):
    return lambda main: main() if request.param == "one process" else Parallel.runner(3)(main)[0]


@pytest.mark.parametrize("topology", ["mesh", "star"])
def test_three_plain_functions_with_their_own_roles_run_on_three_workers(topology):
    def main():
        @tag("source", writes=["number", "pids"])
        def source(ctx):
            ctx.number, ctx.pids = ctx.total_step, [os.getpid()]

        @tag("square", reads=["number", "pids"], writes=["number", "pids"])
        def square(ctx):
            ctx.number **= 2
            ctx.pids.append(os.getpid())

        @tag("sink", reads=["number", "pids", "total"], writes=["total", "pids"])
        def sink(ctx):
            ctx.total += ctx.number
            ctx.pids.append(os.getpid())

        with task.start():
            task.field("total", 0, keep=True).use(source).use(square).use(sink).run(5)
        return task.ctx.total, len(set(getattr(task.ctx, "pids", ())))

    assert main() == (30, 1)
    assert Parallel.runner(3, topology=topology)(main)[0] == (30, 3)


@pytest.mark.parametrize(
    ("roles", "topology", "lead"),
    [("learner,w*3", "mesh", 0), ("w,learner,w,w", "star", 1), ("w,learner+w,w", "star", 1)],
)
def test_replies_merge_in_node_order_by_each_fields_rule(roles, topology, lead):
    def main():
        @tag("w", writes=["first", "count", "ranks", "largest"])
        def work(ctx):
            ctx.first = ctx.ranks = ctx.largest = task.seat.rank
            ctx.count += len(task.seat.share(10))

        with task.start():
            task.field("count", 0, keep=True, merge="sum").field("ranks", merge="list").field("largest", merge=max)
            task.use(work).use(tag("learner")(lambda ctx: None))
            return task.run(3) and (task.ctx.first, task.ctx.count, task.ctx.ranks, task.ctx.largest)

    workers = 3 if "+" in roles else 4
    assert Parallel.runner(workers, roles=roles, topology=topology)(main)[lead] == (0, 30, [0, 1, 2], 2)


def test_a_lag_is_exactly_as_long_as_declared(launch):
    def main():
        seen = []

        @tag("collector", reads=["version"], writes=["used", "env_step"])
        def collect(ctx):
            ctx.used = ctx.version
            ctx.env_step += 10

        @tag("learner", reads=["used", "env_step"], writes=["version"])
        def learn(ctx):
            seen.append((ctx.used, ctx.env_step // task.ctx.nodes))
            ctx.version += 1

        collect.lag = 2
        with task.start(ctx=OnlineRLContext()):
            task.field("version", 0, keep=True).field("nodes", max(Parallel().size - 1, 1))
            task.use(collect).use(learn).run(5)
        return seen, task.ctx.env_step // task.ctx.nodes

    assert launch(main) == ([(0, 10), (0, 20), (0, 30), (1, 40), (2, 50)], 50)


@pytest.mark.parametrize(
    ("reads", "lag", "expected"),
    [
        (["score"], 0, [0, None, 2, None, 4, None]),
        (["score"], 1, [None, None, 0, None, 2, None]),
        ([], 0, [None, None, 0, None, 2, None]),
    ],
)
def test_when_an_occasional_sections_reply_is_taken(launch, reads, lag, expected):
    def main():
        seen = []

        @tag("evaluator", writes=["score"])
        def evaluate(ctx):
            ctx.score = ctx.total_step

        evaluate.lag, evaluate.due = lag, lambda ctx: ctx.total_step % 2 == 0
        with task.start():
            task.field("score").use(evaluate).use(tag("learner", reads)(lambda ctx: seen.append(task.ctx.score))).run(6)
        return seen, task.ctx.score

    assert launch(main) == (expected, None if 4 in expected else 4)


def test_the_lead_goes_on_while_an_unread_section_works():
    def main():
        @tag("evaluator")
        def evaluate(ctx):
            task.log({"eval/return": task.wait_for("lead is at", 30, False)[0][0]})

        evaluate.due = lambda ctx: ctx.total_step == 0
        learn = tag("learner")(lambda ctx: ctx.total_step == 5 and task.emit("lead is at", 5))
        with task.start():
            return task.use(evaluate).use(learn).run(6)

    assert Parallel.runner(2)(main)[0]["eval_return"] == 5


@pytest.mark.parametrize(("writes", "last"), [(["finish"], 2), ([], 3)])
def test_finish_travels_in_the_reply(launch, writes, last):
    def main():
        @tag("worker", writes=writes)
        def work(ctx):
            assert ctx.total_step <= 2
            task.finish = ctx.total_step == 2

        with task.start():
            task.use(tag("boss")(lambda ctx: None)).use(work).run()
        return task.ctx.total_step

    assert launch(main) == last


def test_a_section_works_on_copies(launch):
    def main():
        own = np.zeros(1)

        @tag("worker", reads=["given"], writes=["made"])
        def spoil(ctx):
            ctx.given[0] = 9
            own[0] += 1
            ctx.made = own

        @tag("learner", reads=["made"], writes=["given"])
        def learn(ctx):
            ctx.made[0] += 100

        with task.start():
            task.field("given", np.zeros(1), keep=True).use(spoil).use(learn).run(2)
        return task.ctx.given[0], getattr(task.ctx, "made", [0])[0]

    assert launch(main) == (0, 102)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda ctx: ctx.train_iter, r"work reads ctx.train_iter without .*@tag\('collector', reads=\['train_iter'\]"),
        (lambda ctx: getattr(ctx, "own", None), "work reads ctx.own without declaring it"),
        (lambda ctx: ctx.train_data, "work reads ctx.train_data before it has set it"),
        (lambda ctx: setattr(ctx, "own", 1), r"work writes ctx.own .*writes=\['own', 'train_data'\]"),
    ],
)
def test_an_undeclared_field_fails_with_the_middleware_and_the_tag_to_add(launch, body, message):
    def main():
        @tag("collector", writes=["train_data"])
        def work(ctx):
            body(ctx)

        with task.start(ctx=OnlineRLContext()):
            task.use(work).use(tag("learner")(lambda ctx: None)).run(1)

    with pytest.raises(PipelineError, match=message):
        launch(main)


def test_the_lead_cannot_read_a_reply_that_it_does_not_wait_for():
    @tag("learner")
    def learn(ctx):
        return ctx.train_data

    with pytest.raises(PipelineError, match=r"learn reads ctx\.train_data without"), task.start(ctx=OnlineRLContext()):
        task.use(tag("collector", writes=["train_data"])(lambda ctx: None)).use(learn).run(1)


def test_a_value_that_cannot_travel_is_refused(launch):
    def main():
        @tag("worker", writes=["x"])
        def work(ctx):
            ctx.x = {"deep": [threading.Lock()]}

        with task.start():
            task.use(tag("boss")(lambda ctx: None)).use(work).run(1)

    with pytest.raises(PayloadError, match=r"reply of the worker \(work\) cannot be sent: ctx.x.deep.0 is a lock"):
        launch(main)


def test_setup_and_close_run_only_where_the_middleware_does():
    def main():
        seen = []
        work = tag("worker")(lambda ctx: None)
        work.setup, work.close = lambda ctx: seen.append("setup"), lambda: seen.append("close")
        with task.start():
            task.use(tag("boss")(lambda ctx: None)).use(work).run(1)
        return seen

    assert Parallel.runner(3)(main) == [[], ["setup", "close"], []]


def test_a_snapshot_travels_only_when_it_changed():
    def main():
        sizes, seen, write_into = [], [], codec.Encoded.write_into
        codec.Encoded.write_into = lambda self, buffer: (sizes.append(self.size), write_into(self, buffer))

        @tag("learner", writes=["weights"])
        def learn(ctx):
            if ctx.total_step % 3 == 0:
                ctx.weights = Snapshot(ctx.total_step, np.full(10_000, ctx.total_step))

        act = tag("collector", reads=["weights"])(lambda ctx: seen.append(ctx.weights.data[0]))
        with task.start(ctx=OnlineRLContext()):
            task.use(learn).use(act).run(6)
        return seen or sum(size > 10_000 for size in sizes)

    assert Parallel.runner(2)(main) == [2, [0, 0, 0, 3, 3, 3]]
