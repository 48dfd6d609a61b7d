import numpy as np
import pytest

from ding_like.framework import Parallel, task

pytestmark = pytest.mark.usefixtures("light_nodes")


@pytest.mark.parametrize("topology", ["mesh", "star"])
def test_an_untagged_pipeline_runs_whole_on_every_node_and_they_talk_by_events(topology):
    def main():
        me, heard = Parallel().node_id, []

        def talk(ctx):
            task.emit(f"to {(me + 1) % 3}", np.array([me, ctx.total_step]), note=range(me))
            (array,), keywords = task.wait_for(f"to {me}")
            heard.append((*array.tolist(), len(keywords["note"])))

        with task.start():
            task.use(talk).run(50)
        return heard

    expected = [[(sender, step, sender) for step in range(50)] for sender in (2, 0, 1)]
    assert Parallel.runner(3, topology=topology)(main) == expected


def test_one_nodes_end_ends_the_others_and_their_waits():
    def main():
        def step(ctx):
            if Parallel().node_id == 0:
                task.finish = True
            else:
                assert task.wait_for("never") is None

        with task.start():
            return task.use(step).run()["status"]

    assert Parallel.runner(3)(main) == ["finished"] * 3


def test_events_wait_for_their_first_listener():
    def main():
        heard = []
        with task.start():
            if Parallel().node_id == 0:
                for number in range(1000):
                    task.emit("number", number)
                task.emit("done")
            else:
                task.wait_for("done")
                task.on("number", heard.append)
        return heard

    assert Parallel.runner(2)(main)[1] == list(range(1000))


def test_on_once_and_off():
    always, first, dropped = [], [], []
    with task.start():
        task.on("a.b", always.append)
        task.once("a.b", first.append)
        task.on("a.b", dropped.append)
        task.off("a.*", dropped.append)
        task.emit("a.b", 1)
        task.emit("a.b", 2)
        task.emit("a.b", 3, only_remote=True)
    assert (always, first, dropped) == ([1, 2], [1], [])


def test_a_wait_times_out():
    with task.start():
        assert task.wait_for("never", 0.01) is None
        with pytest.raises(TimeoutError, match="never"):
            task.wait_for("never", 0.01, ignore_timeout_exception=False)


def test_a_listeners_exception_ends_the_run():
    def step(ctx):
        task.on("a", lambda: {}["lost"])
        task.emit("a")
        task.wait_for("never")

    with pytest.raises(KeyError, match="lost"), task.start():
        task.use(step).run()
