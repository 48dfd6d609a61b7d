import functools
import os
import signal
import sys
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

from ding_like.errors import PipelineError, RunError, UsageError
from ding_like.framework import Context, OnlineRLContext, Task, tag, task
from ding_like.run.options import RunOptions, using_options
from tests.support import read_json, read_metrics


def run(*steps, max_step=1, ctx=None):
    with task.start(ctx=ctx):
        for step in steps:
            task.use(step)
        return task.run(max_step)


def around(name, seen):
    def step(ctx):
        seen.append(name)
        try:
            yield
        except KeyError:
            seen.append(f"{name} saw it")
            raise
        seen.append(f"/{name}")

    return step


def test_middleware_resume_in_reverse_order():
    seen = []
    run(around("a", seen), around("b", seen), lambda ctx: seen.append("c"))
    assert seen == ["a", "b", "c", "/b", "/a"]


def test_an_exception_is_thrown_in_at_each_yield():
    seen = []
    with pytest.raises(KeyError) as caught:
        run(around("a", seen), around("b", seen), lambda ctx: {}["x"])
    assert seen == ["a", "b", "b saw it", "a saw it"]
    assert caught.value.__notes__ == ["Raised in the middleware <lambda> (untagged)."]


def forgiving(ctx):
    try:
        yield
    except KeyError:
        ctx.forgiven = True


def test_a_middleware_may_handle_the_exception():
    assert run(forgiving, lambda ctx: {}["x"], max_step=2)["status"] == "finished"
    assert task.ctx.forgiven


def test_a_sections_exception_ends_the_run_as_it_would_on_another_node():
    with pytest.raises(KeyError):
        run(tag("boss")(lambda ctx: None), forgiving, tag("worker")(lambda ctx: {}["x"]))


def test_a_yield_in_a_section_resumes_before_its_reply():
    seen = []
    run(tag("boss")(around("a", seen)), tag("worker")(around("b", seen)), tag("boss")(around("c", seen)))
    assert seen == ["a", "b", "/b", "c", "/c", "/a"]


def twice(ctx):
    yield
    yield


async def asynchronous(ctx): ...


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (twice, "yields twice"),
        (asynchronous, "async def"),
        (dict, "is a class"),
        (None, "is a callable of ctx"),
        (lambda: None, "takes one argument"),
    ],
)
def test_what_would_never_run_is_refused(step, message):
    with pytest.raises(PipelineError, match=message):
        run(step)


def test_the_context_outlives_the_run_and_a_second_run_goes_on():
    with task.start():
        task.use(lambda ctx: None).run(3)
        assert task.ctx.total_step == 2
        task.run(2)
    assert task.ctx.total_step == 4


def test_finish_ends_the_run_after_this_iteration():
    seen = []

    def stop(ctx):
        task.finish = ctx.total_step == 1

    run(stop, lambda ctx: seen.append(ctx.total_step), max_step=None)
    assert seen == [0, 1]


def test_fields_start_afresh_unless_they_are_kept():
    @dataclass
    class Mine(Context):
        items: list = field(default_factory=list)

    def add(ctx):
        if ctx.total_step == 0:
            ctx.note = "kept for good"
            ctx.keep("note")
        for values in (ctx.items, ctx.fresh, ctx.kept):
            values.append(ctx.total_step)

    with task.start(ctx=Mine()):
        task.field("fresh", []).field("kept", [], keep=True).use(add).run(3)
    assert (task.ctx.items, task.ctx.fresh, task.ctx.kept, task.ctx.note) == ([2], [2], [0, 1, 2], "kept for good")


def test_setup_and_close_frame_the_run_even_when_it_fails():
    seen = []

    class Part:
        def __init__(self, name):
            self.setup = lambda ctx: seen.append(f"setup {name}")
            self.close = lambda: seen.append(f"close {name}")

        def __call__(self, ctx):
            raise KeyError

    with pytest.raises(KeyError):
        run(Part("a"), Part("b"))
    assert seen == ["setup a", "setup b", "close b", "close a"]


def test_partials_and_methods_carry_tags():
    @tag("worker", writes=["x"])
    def write(value, ctx):
        ctx.x = value

    seen = []
    run(tag("boss")(seen.append), functools.partial(write, 7), tag("boss", reads="x")(lambda ctx: seen.append(ctx.x)))
    assert seen[1] == 7


def test_logged_rows_reach_the_run_folder_with_their_counters():
    def count(ctx):
        ctx.env_step += 10
        task.log({"a": np.float32(0.5), "b": torch.tensor(2), "c": float("nan")})

    with using_options(RunOptions(run_dir="here")), Task().start(ctx=OnlineRLContext()) as own:
        own.use(count).run(2)
    rows = [{key: value for key, value in row.items() if key != "wall_s"} for row in read_metrics("here")]
    assert rows == [{"env_step": step, "train_iter": 0, "a": 0.5, "b": 2, "c": None} for step in (10, 20)]
    assert read_json("here/nodes.json")[0]["pid"] == os.getpid()


@pytest.mark.parametrize("values", [{"a": "text"}, {"a": np.zeros(2)}, {1: 1}, 3])
def test_only_named_numbers_are_logged(values):
    with pytest.raises(UsageError, match=r"task\.log takes"):
        run(lambda ctx: task.log(values))


def test_a_pipeline_without_a_config_writes_nothing(tmp_path):
    assert run(lambda ctx: task.log({"a": 1}))["run_dir"] is None
    assert list(tmp_path.iterdir()) == []


def test_an_interrupt_waits_for_the_iterations_end_and_then_reaches_the_caller():
    seen, handler = [], signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        run(lambda ctx: signal.raise_signal(signal.SIGINT), lambda ctx: seen.append(ctx.total_step), max_step=None)
    assert seen == [0]
    assert signal.getsignal(signal.SIGINT) is handler


def test_an_interrupt_abandons_an_open_ticket():
    seen = []

    @tag("worker")
    def work(ctx):
        signal.raise_signal(signal.SIGINT)
        seen.append("went on")

    with pytest.raises(KeyboardInterrupt):
        run(tag("boss")(lambda ctx: None), work, max_step=None)
    assert seen == []


def test_a_tagged_run_has_one_thread_and_gives_the_others_back(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    seen, before = [], torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        run(tag("boss")(lambda ctx: seen.append(torch.get_num_threads())))
        assert (seen, torch.get_num_threads()) == ([1], 3)
    finally:
        torch.set_num_threads(before)


def test_a_middleware_cannot_exit_the_process():
    with pytest.raises(RunError, match=r"set task\.finish"):
        run(lambda ctx: sys.exit(0))


def test_a_forgotten_run_is_pointed_out(caplog):
    with task.start():
        task.use(print)
    assert "never called" in caplog.text
