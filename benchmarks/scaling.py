"""Time a step, and peak memory, at ten times the envs, the rollout's length and the replay's size."""

import resource
import sys
import tempfile
from pathlib import Path
from statistics import median

from harness import measure, print_machine, ratios, serve, train
from workloads import config_of

ROUNDS = 3
PPO = {"max_env_step": 102_400}
DQN = {"max_env_step": 1_200_000, "env": {"num": 64}, "collect": {"n_sample": 512}}
PONG = {
    "max_env_step": 44_000,
    "env": {"id": "PongNoFrameskip-v4", "manager": "subprocess"},
    "model": {"hidden": []},
    "collect": {"n_sample": 256, "eps": {"end": 1.0}},
    "learn": {"batch_size": 32},
}
CASES = {
    "8 to 80 envs": ("ppo-small", PPO, {**PPO, "env": {"num": 80}, "collect": {"n_sample": 10_240}}),
    "rollouts of 128 to 1,280 steps": ("ppo-small", PPO, {**PPO, "collect": {"n_sample": 10_240}}),
    "a replay of 100,000 to 1,000,000": ("dqn", DQN, {**DQN, "replay": {"size": 1_000_000}}),
    "Pong's replay of 4,000 to 40,000": ("dqn", *({**PONG, "replay": {"size": size}} for size in (4000, 40_000))),
}


def run(name, changes):
    with tempfile.TemporaryDirectory() as folder:
        summary = train(config_of(name, **changes, checkpoint={"every": None}), Path(folder))
        stored = sum(path.stat().st_size for path in Path(folder).glob("run/ckpt/replay-*/*"))
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"µs": summary["wall_s"] / summary["env_step"] * 1e6, "MB": peak / 1e6, "stored": stored / 1e6}


def main():
    print_machine()
    for case, (name, *sizes) in CASES.items():
        rounds = [[measure(run, name=name, changes=changes) for changes in sizes] for _ in range(ROUNDS)]
        small, large = ({key: [it[key] for it in runs] for key in runs[0]} for runs in zip(*rounds, strict=True))
        both = {key: f"{median(small[key]):.1f} to {median(large[key]):.1f}" for key in small}
        print(f"\n{case}\n  {both['µs']} µs a step: {ratios(large['µs'], small['µs'])}")
        print(f"  peak memory {both['MB']} MB; replay on disk {both['stored']} MB", flush=True)


if __name__ == "__main__":
    serve(globals())
