"""Joining, wrapping and stepping middleware, and running them on threads."""

import pickle
import threading

import pytest

from ding_like.errors import PipelineError
from ding_like.framework import Context, OfflineRLContext, Parallel, tag, task
from tests.framework.test_task import around, run


def test_stepping_by_hand():
    seen = []
    with task.start():
        task.forward(around("a", seen))
        rest_of_b = task.forward(around("b", seen))
        task.forward(around("c", seen))
        rest_of_b()
        assert task.sync().backward().renew() is task
        assert task.ctx.total_step == 1
        task.forward(lambda ctx: seen.append(ctx.total_step), Context(total_step=7))
    assert seen == ["a", "b", "c", "/b", "/c", "/a", 7]


class Part:
    def __init__(self, name, seen):
        self.name, self.seen = name, seen

    def setup(self, ctx):
        self.seen.append(f"setup {self.name}")

    def __call__(self, ctx):
        yield from around(self.name, self.seen)(ctx)

    def close(self):
        self.seen.append(f"close {self.name}")


def test_a_wrapped_middleware_resumes_when_told_or_else_at_the_iterations_end():
    seen = []
    with task.start():
        early, late = task.wrap(Part("early", seen)), task.wrap(around("late", seen))

        def outer(ctx):
            late(ctx)
            early(ctx)()
            seen.append("outer")

        task.use(outer).use(task.void()).run(2)
    assert seen == [
        *["late", "setup early", "early", "/early", "outer", "/late"],
        *["late", "early", "/early", "outer", "/late"],
        "close early",
    ]


@pytest.mark.parametrize("lock", [False, True])
def test_serial_takes_instances_and_keeps_their_hooks(lock):
    seen = []
    with task.start():
        joined = task.serial(Part("a", seen), task.void(), task.serial(Part("b", seen)))
        task.use(joined, lock).use(lambda ctx: seen.append("c")).run(1)
    assert seen == ["setup a", "setup b", "a", "b", "c", "/b", "/a", "close b", "close a"]


def test_parallel_parts_run_at_once_and_all_end_before_the_next():
    barrier, seen = threading.Barrier(3, timeout=30), []

    def part(ctx):
        barrier.wait()
        seen.append("part")
        yield
        seen.append("/part")

    with task.start():
        task.use(task.parallel(part, part, part)).use(lambda ctx: seen.append("next")).run(1)
    assert seen == ["part"] * 3 + ["next"] + ["/part"] * 3


@pytest.mark.usefixtures("light_nodes")
def test_joined_and_wrapped_middleware_carry_their_tags():
    def main():
        def copying(source, target):
            def copy(ctx):
                setattr(ctx, target, [*getattr(ctx, source), task.router.node_id])

            return tag("worker", [source], [target])(copy)

        with task.start():
            task.use(tag("boss", writes="a")(lambda ctx: setattr(ctx, "a", [])))
            task.use(task.serial(copying("a", "b"), copying("b", "c")), lock=True)
            task.use(task.parallel(copying("c", "d"), copying("a", "e")))
            task.use(task.serial(task.wrap(copying("d", "f")), tag("boss", reads="f")(lambda ctx: None)))
            return task.run(1) and (task.ctx.e, task.ctx.f)

    assert Parallel.runner(2)(main)[0] == ([1], [1, 1, 1, 1])


def test_parts_that_cannot_share_a_place_are_refused():
    occasional = tag("a")(lambda ctx: None)
    occasional.due = lambda ctx: False
    with task.start():
        with pytest.raises(PipelineError, match="need one role"):
            task.use(task.parallel(tag("a")(lambda ctx: None), tag("b")(lambda ctx: None)))
        with pytest.raises(PipelineError, match="a place of its own"):
            task.use(task.parallel(occasional))


def test_wrappers_decorate_present_and_later_middleware_and_keep_their_tags():
    seen = []

    def announce(fn):
        return lambda ctx: (seen.append(task.seat.size), fn(ctx))[1]

    with task.start():
        task.use(tag("boss")(around("a", seen))).use_wrapper(announce).use(tag("worker")(around("b", seen))).run(1)
    assert seen == [1, "a", 1, "b", "/b", "/a"]


@pytest.mark.parametrize("lock", [True, threading.Lock()])
def test_a_lock_keeps_async_middleware_apart(lock):
    inside, met = threading.Barrier(2), []

    def step(ctx):
        try:
            inside.wait(0.05)
            met.append(True)
        except threading.BrokenBarrierError:
            met.append(False)

    with task.start(async_mode=True):
        task.use(step, lock).use(step, lock).run(1)
    assert met == [False, False]


def test_async_mode_runs_an_iterations_middleware_at_once():
    barrier, seen = threading.Barrier(3, timeout=30), []

    def step(ctx):
        barrier.wait()
        seen.append(ctx.total_step)
        task.finish = ctx.total_step == 1

    with task.start(async_mode=True):
        assert task.labels == {"standalone", "async"}
        task.use(step).use(step).use(step).run()
        for _ in range(3):
            task.forward(step)
        task.sync()
        assert seen == [0] * 3 + [1] * 6


@pytest.mark.parametrize("nested", [False, True])
def test_serial_keeps_its_order_in_async_mode(nested):
    seen, second_ran = [], threading.Event()

    def slow(ctx):
        second_ran.wait(0.2)
        seen.append("slow")

    def fast(ctx):
        seen.append("fast")
        second_ran.set()

    with task.start(async_mode=True):
        task.use(task.serial(task.serial(slow, around("a", seen)) if nested else slow, fast)).run(1)
    assert seen == (["slow", "a", "fast", "/a"] if nested else ["slow", "fast"])


@pytest.mark.parametrize("async_mode", [True, False])
def test_an_exception_on_one_thread_ends_the_others_waits(async_mode):
    steps, seen = [lambda ctx: task.wait_for("never"), lambda ctx: {}["x"]], []
    with pytest.raises(KeyError), task.start(async_mode):  # noqa: PT012
        for step in [around("a", seen), *(steps if async_mode else [task.parallel(*steps)])]:
            task.use(step)
        task.run()
    assert seen == ["a", "a saw it"]


def test_async_mode_is_refused_for_a_tagged_pipeline():
    with pytest.raises(PipelineError, match="untagged"), task.start(async_mode=True):
        task.use(tag("boss")(lambda ctx: None)).run(1)


def test_a_middleware_that_returns_a_coroutine_is_refused():
    async def later(ctx): ...

    with pytest.raises(PipelineError, match="coroutine"):
        run(lambda ctx: later(ctx))


def test_one_process_holds_every_role():
    with task.start():
        task.add_role(task.role.LEARNER)
        assert task.has_role(task.role.FETCHER)
        assert task.roles == {"learner", "collector", "evaluator", "fetcher"}


def test_stop_ends_a_run_from_inside():
    assert run(lambda ctx: task.stop(), max_step=None)["total_step"] == 0


def test_the_offline_context_keeps_train_iter_and_pickles():
    ctx = OfflineRLContext(train_iter=3, train_data=1)
    ctx.own = "kept"
    ctx.keep("own")
    new = pickle.loads(pickle.dumps(ctx)).renew().renew()
    assert (new.total_step, new.train_iter, new.train_data, new.own, new.has_attr("x")) == (2, 3, None, "kept", False)
