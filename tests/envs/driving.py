"""Steps a batch of envs without a policy."""

from contextlib import closing, contextmanager

import numpy as np

from ding_like.config import compile_config
from ding_like.config.seeds import generator
from ding_like.data.rollout import Rollout
from ding_like.envs import make_envs


def specimen(name, **kwargs):
    return {"id": f"tests.envs.specimens:{name}", "kwargs": kwargs}


def seeds_of(index):
    """A collector env's seed, and those of its first replacements."""
    purposes = ["collector env", *(f"collector env, rebuild {count}" for count in range(1, 5))]
    return [int(generator(0, purpose, index).integers(2**31)) for purpose in purposes]


def collector_envs(env_fn=None, seed=0, **env):
    return make_envs(compile_config({"algo": "ppo", "seed": seed, "env": env}), env_fn)[0]


@contextmanager
def opened(count=4, env_fn=None, **env):
    with closing(collector_envs(env_fn, **env)) as envs:
        envs.open(range(count))
        envs.reset()
        yield envs


def drive(envs, steps):
    """The `[T, N, ...]` arrays and the episodes of some steps with the first action."""
    rollout, episodes, began = Rollout(steps), [], envs.steps
    before, after = rollout.recorder(envs.seen), rollout.recorder(envs.outcome)
    for step in range(steps):
        before(step)
        episodes += envs.step(np.zeros(len(envs.outcome["reward"]), int))
        after(step)
    envs.check(rollout.arrays, began)
    return rollout.arrays, episodes
