"""Our share of the limit: the time of the bare env and the captured update, over that of a whole run."""

import argparse
import time
from statistics import median

from harness import measure, print_machine, serve
from workloads import WORKLOADS, config_of, ours

NAMES = ("ppo-small", "dqn", "ppo-mujoco", "sac", "ppo-atari")


def parts(name):
    """The seconds of one env step under random actions, and of one gradient step."""
    from update import timer

    from ding_like.config import compile_config
    from ding_like.envs import make_envs
    from ding_like.system.malloc import keeping_freed_memory
    from ding_like.system.threads import single_threaded

    env = make_envs(compile_config(config_of(name)))[0].make_one()
    actions = [env.action_space.sample() for _ in range(min(WORKLOADS[name]["max_env_step"], 10_000))]
    actions = [it if it.ndim else int(it) for it in actions]
    start = time.perf_counter()
    for action in actions:
        if any(env.step(action)[2:4]):
            env.reset()
    env_step = (time.perf_counter() - start) / len(actions)
    with single_threaded(), keeping_freed_memory():
        seconds_a_step = timer(name, "cpu", compile=True)
        return env_step, median(seconds_a_step() for _ in range(5))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print_machine()
    for name in NAMES:
        shares = []
        for _ in range(rounds):
            (env_step, update), run = measure(parts, name=name), ours(name)
            shares.append([env_step * run["env_steps"] / run["seconds"], update * run["updates"] / run["seconds"]])
        in_env, in_update = map(median, zip(*shares, strict=True))
        print(f"{name:10} {in_env + in_update:4.0%}: env {in_env:.0%}, update {in_update:.0%}", flush=True)


if __name__ == "__main__":
    serve(globals())
