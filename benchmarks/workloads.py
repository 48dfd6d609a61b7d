"""The benchmark's workloads, as ding_like and Stable-Baselines3 each run them. Every measurement is one process."""

import json
import sys
import tempfile
import time
from pathlib import Path

ENVS = 8
WORKLOADS = {
    "ppo-small": {
        "algo": "ppo",
        "max_env_step": 61_440,
        "model": {"hidden": [64, 64], "activation": "tanh", "shared": False},
        "collect": {"n_sample": 1024},
        "learn": {
            "batch_size": 256,
            "epochs": 4,
            "learning_rate": 3e-4,
            "clip_ratio": 0.2,
            "discount": 0.99,
            "gae_lambda": 0.95,
        },
    },
    "dqn": {
        "algo": "dqn",
        "max_env_step": 24_000,
        "model": {"hidden": [128, 128], "activation": "relu", "dueling": False},
        "collect": {"n_sample": 8, "eps": {"start": 1.0, "end": 0.05, "fraction": 0.1}},
        "learn": {"batch_size": 64, "updates": 1, "learning_rate": 5e-4, "double_q": False, "target_update": 1000},
        "replay": {"size": 100_000, "warmup": 1000},
    },
}


def ours(name, workers=1, lag=0):
    import ding_like
    from ding_like.run import read_checkpoint

    workload = WORKLOADS[name]
    with tempfile.TemporaryDirectory() as folder:
        config = {
            **workload,
            "run_dir": folder,
            "env": {"id": "CartPole-v1", "num": ENVS},
            "collect": {**workload["collect"], "max_policy_lag": lag},
            "learn": {**workload["learn"], "device": "cpu"},
            "eval": {"every": None, "stop_value": None, "episodes": 1},
        }
        summary = ding_like.train(config, workers=workers)
        model = read_checkpoint(Path(folder) / "ckpt" / "latest.safetensors")["model"]
    # wall_s includes logging, the closing evaluation and both checkpoints.
    return {
        "seconds": summary["wall_s"],
        "env_steps": summary["env_step"],
        "updates": summary["train_iter"],
        "parameters": sum(array.size for array in model.values()),
    }


def theirs(name):
    import torch
    from stable_baselines3 import DQN, PPO
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(1)
    workload = WORKLOADS[name]
    learn, collect = workload["learn"], workload["collect"]
    common = {
        "policy": "MlpPolicy",
        "env": make_vec_env("CartPole-v1", ENVS, seed=0),
        "batch_size": learn["batch_size"],
        "learning_rate": learn["learning_rate"],
        "policy_kwargs": {"net_arch": workload["model"]["hidden"]},
        "device": "cpu",
        "seed": 0,
    }
    if workload["algo"] == "ppo":
        agent = PPO(**common, n_steps=collect["n_sample"] // ENVS, n_epochs=learn["epochs"])
        network = agent.policy
    else:
        agent = DQN(
            **common,
            train_freq=collect["n_sample"] // ENVS,
            gradient_steps=learn["updates"],
            buffer_size=workload["replay"]["size"],
            learning_starts=workload["replay"]["warmup"] - 1,  # it starts above this number, and we start at ours
            target_update_interval=learn["target_update"],
        )
        network = agent.q_net
    start = time.perf_counter()
    agent.learn(workload["max_env_step"])
    return {
        "seconds": time.perf_counter() - start,
        "env_steps": agent.num_timesteps,
        "updates": int(next(iter(agent.policy.optimizer.state.values()))["step"]),
        "parameters": sum(parameter.numel() for parameter in network.parameters()),
    }


if __name__ == "__main__":
    side, arguments = sys.argv[1], json.loads(sys.argv[2])
    print(json.dumps({"ours": ours, "theirs": theirs}[side](**arguments)))
