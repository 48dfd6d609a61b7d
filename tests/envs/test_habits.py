"""Habits of users' envs that must not end in wrong data."""

import psutil
import pytest

from ding_like.errors import RunError
from ding_like.framework import Parallel
from tests.envs.driving import drive, opened, specimen
from tests.envs.specimens import Masked
from tests.pipelines import train
from tests.support import short

TORCHY = {"id": "tests.envs.torchy:Torchy"}


@pytest.mark.slow
@pytest.mark.parametrize("request_name", ["call", "set_attr"])
def test_a_worker_that_is_lost_between_steps_is_rebuilt_at_the_next(request_name):
    with opened(manager="subprocess", per_worker=2, **specimen("Steps", length=9)) as envs:
        drive(envs, 2)
        psutil.Process(envs.call("about")[0]["pid"]).kill()
        if request_name == "call":
            with pytest.raises(RunError, match=r"env 0 .*SIGKILL.*'about' has no result"):
                envs.call("about")
        envs.set_attr("level", 5)
        arrays, _ = drive(envs, 3)
        assert arrays["valid"].T.tolist() == [[False, True, True]] * 2 + [[True] * 3] * 2
        assert arrays["obs"]["step"][1:, :, 0].T.tolist() == [[0, 1]] * 2 + [[3, 4]] * 2
        assert envs.call("level") == [5] * 4


@pytest.mark.slow
def test_torchs_generator_differs_between_collectors():
    def main():
        starts = []
        watch = lambda ctx: starts.extend(ctx.trajectories.obs["luck"][0, :, 0].tolist())  # noqa: E731
        train(short("ppo", max_env_step=128, env=TORCHY), lambda steps, policy: steps.append(watch))
        return starts

    assert len(set(Parallel.runner(4)(main)[0])) == 8


def test_torchs_generator_gives_the_same_in_workers_as_in_one_process():
    def starts(**settings):
        with opened(2, **TORCHY, **settings) as envs:
            return envs.seen["obs"]["luck"].ravel().tolist()

    assert starts(per_worker=2) == starts(manager="base")


def test_no_mask_is_asked_of_an_env_that_has_terminated():
    def make():
        env = Masked("method")
        env.action_masks = lambda: ([env.legal[0]] * 4)[env.steps]
        return env

    with opened(1, make, max_retry=0) as envs:
        episodes = [envs.step(envs.seen["action_mask"].argmax(-1)) for _ in range(4)]
    assert episodes[-1][0].score == 4


def test_gyms_checker_and_a_wrapper_without_a_seed():
    import gym

    class Wrapper(gym.Wrapper):
        def reset(self):
            return self.env.reset()

    def observations(make):
        with opened(2, make, max_retry=0) as envs:
            return drive(envs, 3)[0]["obs"].tolist()

    for make in (lambda: gym.make("CartPole-v1"), lambda: Wrapper(gym.make("CartPole-v1"))):
        first = observations(make)
        assert first == observations(make)
        assert first[0][0] != first[0][1]
