"""PPO on 4,096 copies of an env of tensors, beside rsl_rl, in interleaved rounds."""

import argparse
import json
import runpy
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from harness import measure, print_machine, ratios, serve, train

EXAMPLE = Path(__file__).parents[1] / "ding_like/example/envs/point_mass.py"
ENVS, STEPS, EPOCHS, MINIBATCHES, HIDDEN, DIMENSIONS = 4096, 24, 5, 4, [128, 128], 12
UNTIMED = 2
"""Iterations. We record in those."""


def ours(device, timed, compile):
    rollout = ENVS * STEPS
    config = {
        "algo": "ppo",
        "max_env_step": (UNTIMED + timed) * rollout,
        "env": {"id": "ding_like.example.envs.point_mass:PointMass", "num": ENVS, "normalize": "obs"},
        "model": {"hidden": HIDDEN, "activation": "relu", "shared": False},
        "collect": {"n_sample": rollout},
        "learn": {"batch_size": rollout // MINIBATCHES, "epochs": EPOCHS, "device": device, "compile": compile},
        "eval": {"every": None, "episodes": 1, "max_episode_steps": 1},
        "checkpoint": {"every": None},
    }
    config["env"]["kwargs"] = {"device": device, "dimensions": DIMENSIONS}
    with tempfile.TemporaryDirectory() as folder:
        train(config, Path(folder))
        rows = map(json.loads, Path(folder, "run/metrics.jsonl").read_text().splitlines())
    first, *_, last = (row for row in rows if "learn/loss" in row and row["env_step"] >= UNTIMED * rollout)
    return {name: last[name] - first[name] for name in ("wall_s", "env_step", "train_iter")}


def theirs(device, timed):
    import torch
    from rsl_rl.runners import OnPolicyRunner
    from tensordict import TensorDict

    class Env:
        num_envs, num_actions, cfg, steps = ENVS, DIMENSIONS, None, 0

        def __init__(self):
            self.device, self.inner = device, runpy.run_path(EXAMPLE)["PointMass"](ENVS, device, DIMENSIONS)
            self.obs = self.inner.reset()[0]

        def get_observations(self):
            return TensorDict({"policy": self.obs}, [ENVS])

        def step(self, actions):
            self.obs, reward, terminated, truncated, _ = self.inner.step(actions.clamp(-1, 1))
            self.steps += ENVS
            return self.get_observations(), reward, (terminated | truncated).long(), {"time_outs": truncated}

    network = {"class_name": "MLPModel", "hidden_dims": HIDDEN, "activation": "relu", "obs_normalization": True}
    passes = {"num_learning_epochs": EPOCHS, "num_mini_batches": MINIBATCHES}
    config = {
        "num_steps_per_env": STEPS,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "actor": {**network, "distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": dict(network),
        "algorithm": {"class_name": "PPO", **passes, "schedule": "fixed", "use_clipped_value_loss": False},
    }
    runner = OnPolicyRunner(env := Env(), config, device=device)

    def counts():
        updates = int(next(iter(runner.alg.optimizer.state.values()))["step"])
        torch.zeros((), device=device).item()  # waits for a GPU
        return {"wall_s": time.perf_counter(), "env_step": env.steps, "train_iter": updates}

    runner.learn(UNTIMED)
    before = counts()
    runner.learn(timed)
    return {name: value - before[name] for name, value in counts().items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", type=Path, help="the interpreter that has rsl-rl-lib")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    given = {"device": flags.device, "timed": 4 if flags.device == "cpu" else 40}
    sides = {
        "rsl_rl": lambda: measure(theirs, flags.python.absolute(), **given),
        "ours, eager": lambda: ours(**given, compile=False),
        "ours, captured": lambda: ours(**given, compile=True),
    }
    if flags.device == "cpu":  # where eager is no default, and has one thread
        del sides["ours, eager"]
    print_machine()
    rounds = [[run() for run in sides.values()] for _ in range(flags.rounds)]
    if len(counts := {(it["env_step"], it["train_iter"]) for results in rounds for it in results}) > 1:
        sys.exit(f"the sides made different numbers of env steps or updates: {counts}")
    speeds = [[it["env_step"] / it["wall_s"] for it in side] for side in zip(*rounds, strict=True)]
    for side, own in zip(sides, speeds, strict=True):
        print(f"{side:15} {median(own):10,.0f} steps/s  {ratios(own, speeds[0])}", flush=True)


if __name__ == "__main__":
    serve(globals())
