"""QR-DQN, TQC and CrossQ beside sb3-contrib and SBX, on one core, in interleaved rounds. Linux only."""

import argparse
import json
import os
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path
from statistics import median

from harness import measure, print_machine, ratios, serve, train
from workloads import WORKLOADS, config_of, their_envs

PEERS = {"qrdqn": ["sb3_contrib"], "tqc": ["sb3_contrib", "sbx"], "crossq": ["sb3_contrib", "sbx"]}
UNTIMED = 200
"""Env steps: the warm-up, and then the first updates, in which SBX compiles and we record."""


def ours(name):
    with tempfile.TemporaryDirectory() as folder:
        train(config_of(name, log={"every": UNTIMED}), Path(folder))
        rows = map(json.loads, Path(folder, "run/metrics.jsonl").read_text().splitlines())
    first, *_, last = (row for row in rows if "learn/loss" in row and row["env_step"] >= UNTIMED)
    return {"seconds": last["wall_s"] - first["wall_s"], "updates": last["train_iter"] - first["train_iter"]}


def theirs(name, package):
    import torch

    torch.set_num_threads(1)
    workload = WORKLOADS[name]
    learn, model, rollout = workload["learn"], workload["model"], workload["collect"]["n_sample"]
    network = {"net_arch": model["hidden"]}
    if name == "crossq":
        network = {"net_arch": {"pi": model["hidden"], "qf": [model["critic_width"]] * 2}}
    else:
        network["n_quantiles"] = model["quantiles"]
    agent = getattr(import_module(package), {"qrdqn": "QRDQN", "tqc": "TQC", "crossq": "CrossQ"}[name])(
        "MlpPolicy",
        their_envs(workload["env"]),
        batch_size=learn["batch_size"],
        learning_rate=learn["learning_rate"],
        train_freq=rollout // workload["env"]["num"],
        gradient_steps=learn["updates"],
        buffer_size=workload["replay"]["size"],
        learning_starts=workload["replay"]["warmup"] - 1,
        policy_kwargs=network,
        seed=0,
        **({"target_update_interval": learn["target_update"]} if name == "qrdqn" else {}),
    )
    agent.learn(UNTIMED)
    start, before = time.perf_counter(), agent._n_updates
    agent.learn(workload["max_env_step"] - agent.num_timesteps, reset_num_timesteps=False)
    return {"seconds": time.perf_counter() - start, "updates": agent._n_updates - before}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", type=Path, help="the interpreter that has sb3-contrib and sbx-rl")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=PEERS, default=list(PEERS))
    flags = parser.parse_args()
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # JAX would use every core
    print_machine()
    for name in flags.only:
        speeds = {side: [] for side in ["ours", *PEERS[name]]}
        for _ in range(flags.rounds):
            results = [measure(ours, name=name)]
            results += [measure(theirs, flags.python.absolute(), name=name, package=it) for it in PEERS[name]]
            for (side, own), result in zip(speeds.items(), results, strict=True):
                if result["updates"] != results[0]["updates"]:
                    sys.exit(f"{name}: {side} made {result['updates']} timed updates, and we {results[0]['updates']}")
                own.append(result["updates"] / result["seconds"])
        print(f"\n{name}: {median(speeds['ours']):,.0f} updates/s")
        for side in PEERS[name]:
            print(
                f"  {side:12} {median(speeds[side]):6,.0f} updates/s  ours: {ratios(speeds['ours'], speeds[side])}",
                flush=True,
            )


if __name__ == "__main__":
    serve(globals())
