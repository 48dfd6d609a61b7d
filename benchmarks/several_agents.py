"""MAPPO on simple_spread_v4 beside BenchMARL, and each side's share of time inside the env. On one core; Linux only."""

import argparse
import os
import time
from pathlib import Path
from statistics import median

from harness import measure, print_machine, ratios, serve

ENVS, ROLLOUT, AGENTS, BATCH, EPOCHS, HIDDEN = 16, 1600, 3, 600, 8, [128, 128]
"""Our preset's settings. A batch counts one row for each agent."""
ITERATIONS = 8
"""The first is not timed."""
_in_env, _marks = [0.0], []


def timed_env():
    from mpe2 import simple_spread_v4

    def timed(method):
        def call(*args, **kwargs):
            start = time.perf_counter()
            try:
                return method(*args, **kwargs)
            finally:
                _in_env[0] += time.perf_counter() - start

        return call

    env = simple_spread_v4.parallel_env()
    env.step, env.reset, env.state = map(timed, (env.step, env.reset, env.state))
    return env


def mark(updates):
    _marks.append((time.perf_counter(), _in_env[0], updates))


def result():
    seconds, in_env, updates = (last - first for first, last in zip(_marks[0], _marks[-1], strict=True))
    return {"speed": (len(_marks) - 1) * ROLLOUT / seconds, "share": in_env / seconds, "updates": updates}


def marker():
    from ding_like.framework import Role, tag

    return tag(Role.LEARNER, ["train_iter"])(lambda ctx: mark(ctx.train_iter))


def ours():
    import ding_like

    ding_like.train(
        {
            "algo": "mappo",
            "max_env_step": ITERATIONS * ROLLOUT,
            "use": "__main__:marker",
            "env": {"id": "__main__:timed_env", "num": ENVS, "manager": "base", "normalize": True},
            "model": {"hidden": HIDDEN},
            "collect": {"n_sample": ROLLOUT},
            "learn": {"batch_size": BATCH, "epochs": EPOCHS},
            "eval": {"every": None, "episodes": 1},
        }
    )
    return result()


def theirs():
    import torch
    from benchmarl.algorithms import MappoConfig
    from benchmarl.environments import PettingZooTask
    from benchmarl.experiment import Callback, Experiment, ExperimentConfig
    from benchmarl.models import MlpConfig
    from torchrl.envs import PettingZooWrapper

    class Marks(Callback):
        updates = 0

        def on_train_step(self, batch, group):
            self.updates += 1

        def on_train_end(self, training_td, group):
            mark(self.updates)

    def build():
        return PettingZooWrapper(timed_env(), return_state=True, categorical_actions=True)

    torch.set_num_threads(1)
    task, config = PettingZooTask.SIMPLE_SPREAD.get_from_yaml(), ExperimentConfig.get_from_yaml()
    type(task).get_env_fun = lambda *_, **__: build  # its own is simple_spread_v3, which PettingZoo no longer has
    config.on_policy_n_envs_per_worker, config.on_policy_collected_frames_per_batch = ENVS, ROLLOUT
    config.on_policy_minibatch_size, config.on_policy_n_minibatch_iters = BATCH // AGENTS, EPOCHS
    config.max_n_frames, config.prefer_continuous_actions, config.save_folder = ITERATIONS * ROLLOUT, False, "."
    config.evaluation, config.loggers, config.create_json = False, [], False
    model = MlpConfig(num_cells=HIDDEN, layer_class=torch.nn.Linear, activation_class=torch.nn.Tanh)
    experiment = Experiment(task, MappoConfig.get_from_yaml(), model, 0, config, model)
    experiment.callbacks = [Marks()]  # only now, since the constructor pickles them
    experiment.run()
    return result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", type=Path, help="the interpreter that has benchmarl and mpe2")
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    print_machine("pettingzoo", "mpe2")
    rounds = [(measure(ours), measure(theirs, flags.python.absolute())) for _ in range(flags.rounds)]
    if len(counts := {side["updates"] for pair in rounds for side in pair}) > 1:
        raise SystemExit(f"the sides made different numbers of updates: {counts}")
    speeds = [[it["speed"] for it in side] for side in zip(*rounds, strict=True)]
    for name, side, own in zip(("ours", "BenchMARL"), zip(*rounds, strict=True), speeds, strict=True):
        print(f"{name:10} {median(own):6,.0f} env steps/s, {median(it['share'] for it in side):.0%} inside the env")
    print(f"ours: {ratios(*speeds)}")


if __name__ == "__main__":
    serve(globals())
