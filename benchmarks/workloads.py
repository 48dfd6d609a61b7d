"""The speed workloads, as ding_like and Stable-Baselines3 each run them. Every measurement is one process."""

import tempfile
import time
from pathlib import Path

from harness import serve, train

_PPO = {"learning_rate": 3e-4, "clip_ratio": 0.2, "discount": 0.99, "gae_lambda": 0.95, "entropy_weight": 0.0}
_TWO_MLPS = {"hidden": [64, 64], "activation": "tanh", "shared": False, "log_std": 0.0}
WORKLOADS = {
    "ppo-small": {
        "algo": "ppo",
        "max_env_step": 200 * 1024,
        "env": {"id": "CartPole-v1", "num": 8, "manager": "base"},
        "model": _TWO_MLPS,
        "collect": {"n_sample": 1024},
        "learn": {**_PPO, "batch_size": 256, "epochs": 4},
    },
    "ppo-wide": {
        "algo": "ppo",
        "max_env_step": 40 * 8192,
        "env": {"id": "CartPole-v1", "num": 256, "manager": "native"},
        "model": _TWO_MLPS,
        "collect": {"n_sample": 8192},
        "learn": {**_PPO, "batch_size": 2048, "epochs": 2},
    },
    "dqn": {
        "algo": "dqn",
        "max_env_step": 40_000,
        "env": {"id": "CartPole-v1", "num": 8, "manager": "base"},
        "model": {"hidden": [128, 128], "activation": "relu", "dueling": False},
        "collect": {"n_sample": 8, "eps": {"start": 1.0, "end": 0.05, "fraction": 0.1}},
        "learn": {"batch_size": 64, "updates": 1, "learning_rate": 5e-4, "double_q": False, "target_update": 1000},
        "replay": {"size": 100_000, "warmup": 1000},
    },
    "ppo-mujoco": {
        "algo": "ppo",
        "max_env_step": 12 * 2048,
        "env": {"id": "HalfCheetah-v5", "num": 8, "manager": "base", "normalize": True},
        "model": _TWO_MLPS,
        "collect": {"n_sample": 2048},
        "learn": {**_PPO, "batch_size": 64, "epochs": 10},
    },
    "sac": {
        "algo": "sac",
        "max_env_step": 2000,
        "env": {"id": "Pendulum-v1", "num": 1, "manager": "base"},
        "model": {"hidden": [256, 256], "activation": "relu"},
        "collect": {"n_sample": 1},
        "learn": {"batch_size": 256, "updates": 1, "learning_rate": 1e-3},
        "replay": {"size": 100_000, "warmup": 100},
    },
    "ppo-atari": {
        "algo": "ppo",
        "max_env_step": 6 * 1024,
        "env": {"id": "PongNoFrameskip-v4", "num": 8, "manager": "base"},
        "model": {"hidden": [], "shared": True},
        "collect": {"n_sample": 1024},
        "learn": {**_PPO, "batch_size": 256, "epochs": 4, "clip_ratio": 0.1, "entropy_weight": 0.01, "threads": 2},
    },
    "qrdqn": {
        "algo": "qrdqn",
        "max_env_step": 2000,
        "env": {"id": "Acrobot-v1", "num": 1, "manager": "base"},
        "model": {"hidden": [256, 256], "quantiles": 25, "dueling": False},
        "collect": {"n_sample": 4},
        "learn": {"batch_size": 128, "updates": 4, "learning_rate": 6.3e-4, "double_q": False, "target_update": 250},
        "replay": {"size": 50_000, "warmup": 128, "nstep": 1},
    },
}
WORKLOADS["ppo-mujoco-raw"] = {  # without what RLtools lacks
    **WORKLOADS["ppo-mujoco"],
    "env": {**WORKLOADS["ppo-mujoco"]["env"], "normalize": False},
    "learn": {**WORKLOADS["ppo-mujoco"]["learn"], "max_kl": None, "max_grad_norm": None},
}
_LIKE_SAC = {**WORKLOADS["sac"], "max_env_step": 600}
WORKLOADS["tqc"] = {**_LIKE_SAC, "algo": "tqc", "model": {"hidden": [256, 256], "quantiles": 25}}
WORKLOADS["crossq"] = {**_LIKE_SAC, "algo": "crossq", "model": {"hidden": [256, 256], "critic_width": 256}}
WORKLOADS["ppo-lstm"] = {
    **WORKLOADS["ppo-small"],
    "max_env_step": 20 * 1024,
    "model": {**_TWO_MLPS, "rnn": "lstm", "rnn_size": 64},
}


def config_of(name, **changes):
    """Evaluation is off, but for the one step of the evaluation that every run ends with."""
    config = {**WORKLOADS[name], "eval": {"every": None, "stop_value": None, "episodes": 1, "max_episode_steps": 1}}
    config["learn"] = {"threads": 1, **config["learn"], "device": "cpu"}
    for key, value in changes.items():
        config[key] = {**config.get(key, {}), **value} if isinstance(value, dict) else value
    return config


def ours(name, workers=1, **changes):
    from ding_like.run import read_checkpoint

    config = config_of(name, **changes)
    # A native env's filler rows are not counted as steps, and must not earn the run a further iteration.
    config["max_env_step"] -= config["collect"]["n_sample"] - 1
    with tempfile.TemporaryDirectory() as folder:
        summary = train(config, Path(folder), f"--parallel-workers={workers}")
        model = read_checkpoint(Path(folder) / "run" / "ckpt" / "latest.safetensors")["model"]
    # wall_s includes logging, the recording of the update, and both checkpoints.
    return {
        "seconds": summary["wall_s"],
        "env_steps": summary["env_step"],
        "updates": summary["train_iter"],
        "parameters": sum(array.size for array in model.values()),
    }


def theirs(name, device="cpu"):
    import torch

    workload = WORKLOADS[name]
    torch.set_num_threads(workload["learn"].get("threads", 1))
    agent = their_agent(workload, device)
    start = time.perf_counter()
    agent.learn(workload["max_env_step"])
    seconds, is_sac = time.perf_counter() - start, workload["algo"] == "sac"
    networks = [agent.actor, agent.critic] if is_sac else [getattr(agent, "q_net", agent.policy)]
    optimizer = (agent.critic if is_sac else agent.policy).optimizer
    return {
        "seconds": seconds,
        "env_steps": agent.num_timesteps,
        "updates": int(next(iter(optimizer.state.values()))["step"]),
        "parameters": sum(parameter.numel() for network in networks for parameter in network.parameters()),
    }


def their_agent(workload, device):
    from stable_baselines3 import DQN, PPO, SAC

    learn, steps = workload["learn"], workload["collect"]["n_sample"] // workload["env"]["num"]
    common = {
        "policy": "MlpPolicy" if workload["model"]["hidden"] else "CnnPolicy",
        "env": their_envs(workload["env"]),
        "batch_size": learn["batch_size"],
        "learning_rate": learn["learning_rate"],
        "policy_kwargs": {"net_arch": workload["model"]["hidden"]},
        "device": device,
        "seed": 0,
    }
    if workload["algo"] == "ppo":
        terms = {"clip_range": learn["clip_ratio"], "ent_coef": learn["entropy_weight"]}
        return PPO(**common, **terms, n_steps=steps, n_epochs=learn["epochs"])
    common |= {
        "train_freq": steps,
        "gradient_steps": learn["updates"],
        "buffer_size": workload["replay"]["size"],
        "learning_starts": workload["replay"]["warmup"] - 1,  # it starts above this number, and we start at ours
    }
    return SAC(**common) if workload["algo"] == "sac" else DQN(**common, target_update_interval=learn["target_update"])


def their_envs(env):
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

    if "NoFrameskip" in env["id"]:
        import ale_py  # noqa: F401

        return VecFrameStack(make_atari_env(env["id"], env["num"], seed=0), 4)
    envs = make_vec_env(env["id"], env["num"], seed=0)
    return VecNormalize(envs) if env.get("normalize") else envs


if __name__ == "__main__":
    serve(globals())
