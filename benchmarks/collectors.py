"""How speed grows with the number of collectors, and what each of them costs the lead."""

import argparse
import time
from statistics import median

import gymnasium
import numpy as np
from harness import measure, print_machine, ratios, serve

ENVS, STEPS, SLEEP_S = 4, 64, 0.005
"""For each collector: its envs, the steps of each in a rollout, and a step's time."""
COUNTS = (1, 4, 8, 16)
ITERATIONS = 8


class Sleeper(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action):
        time.sleep(SLEEP_S)
        return super().step(action)


def node(collectors, lag):
    """On the lead, it gives the wall time and the processor time of an iteration, and the part of that in training."""
    from ding_like.config import compile_config
    from ding_like.envs import make_envs
    from ding_like.framework import OnlineRLContext, Role, middleware, tag, task
    from ding_like.policy import PPOPolicy

    rollout = collectors * ENVS * STEPS
    cfg = compile_config(
        {
            "algo": "ppo",
            "max_env_step": (ITERATIONS + 3) * rollout,
            "env": {"num": collectors * ENVS, "manager": "base"},
            "collect": {"n_sample": rollout, "max_policy_lag": lag},
            "learn": {"batch_size": 256, "epochs": 4, "device": "cpu", "compile": True},
            "eval": {"every": None, "episodes": 1, "max_episode_steps": 1},
        }
    )
    marks = {"before": [], "after": []}

    def mark(name):
        return tag(Role.LEARNER)(lambda ctx: marks[name].append((time.perf_counter(), time.process_time())))

    with task.start(ctx=OnlineRLContext()):
        collector_env, _ = make_envs(cfg, Sleeper)
        policy = PPOPolicy(cfg, collector_env.spaces)
        task.use(middleware.StepCollector(cfg, policy.collect_mode, collector_env)).use(mark("before"))
        task.use(middleware.gae_estimator(cfg, policy.learn_mode))
        task.use(middleware.multistep_trainer(cfg, policy.learn_mode)).use(mark("after"))
        task.use(middleware.online_logger(cfg)).use(middleware.termination_checker(cfg))
        task.run()
    if marks["after"]:  # the first iterations hold the start-up and the recording of the update
        before, after = (np.array(marks[name])[2:] for name in marks)
        wall_s, cpu_s = (after[-1] - after[0]) / ITERATIONS
        return {"speed": rollout / wall_s, "cpu_s": cpu_s, "training_s": (after - before)[1:, 1].mean()}
    return None


def run(collectors, lag):
    import ding_like.framework.middleware  # noqa: F401  (the nodes then share it)
    from ding_like.framework import Parallel

    runner = Parallel.runner(collectors + 1, roles=f"learner,collector*{collectors}", protocol="tcp", topology="star")
    return runner(node, collectors, lag)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print_machine()
    layouts = [(count, 0) for count in COUNTS] + [(1, 1), (COUNTS[-1], 1)]
    results = {layout: [] for layout in layouts}
    for _ in range(rounds):
        for count, lag in layouts:
            results[count, lag].append(measure(run, collectors=count, lag=lag))

    def typical(layout, name):
        return median(result[name] for result in results[layout])

    print(f"Medians of {rounds} interleaved rounds, on tcp. The lead's processor time is for one iteration.")
    for count, lag in layouts:
        share = ratios(*([it["speed"] / n for it in results[n, lag]] for n in (count, 1)))
        cpu, training = (1e3 * typical((count, lag), name) for name in ("cpu_s", "training_s"))
        speed = typical((count, lag), "speed")
        lead = f"lead {cpu:.1f} ms, {training:.1f} of it training"
        print(f"{count:3} collectors, lag {lag}: {speed:6,.0f} steps/s, each {share}; {lead}")
    rollout_s = ENVS * STEPS / typical((1, 1), "speed")
    costs = [[typical((count, 0), name) for count in COUNTS] for name in ("cpu_s", "training_s")]
    total, training = (np.polyfit(COUNTS, cost, 1)[0] for cost in costs)
    print(f"Each collector costs the lead {1e3 * (total - training):.2f} ms, and {1e3 * training:.2f} ms of training.")
    print(f"A rollout takes {rollout_s:.2f} s, so the lead is busy throughout at {rollout_s / total:.0f} collectors.")


if __name__ == "__main__":
    serve(globals())
