"""A workload as RLtools runs it on Gymnasium's envs, for peers.py. It compiles itself with -O3 -march=native."""

import ctypes
import math
import os
import shutil
import sys
import tempfile
import time

from harness import serve
from workloads import WORKLOADS


def load_blas():
    """Load the library that RLtools links to, and return its version and the kernels that it chose."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    try:
        describe = ctypes.CDLL("libblas.so").openblas_get_config
    except (OSError, AttributeError):
        sys.exit("RLtools needs libblas.so to be OpenBLAS. On Debian: apt-get install libopenblas-dev")
    if not shutil.which("g++") and not shutil.which("clang++"):
        sys.exit("RLtools needs a C++ compiler. On Debian: apt-get install g++")
    describe.restype = ctypes.c_char_p
    return describe().decode()


class CountedEnv:
    """Counts steps, and takes the actions from -1 to 1 that RLtools insists on. It costs less than `RescaleAction`."""

    steps = 0

    def __init__(self, env_id):
        import gymnasium

        self.env = gymnasium.make(env_id)
        self.spec, self.observation_space, self.reset = self.env.spec, self.env.observation_space, self.env.reset
        self.action_space = gymnasium.spaces.Box(-1, 1, self.env.action_space.shape)
        self.scale = float(self.env.action_space.high[0])
        self.reset(seed=0)

    def step(self, action):
        CountedEnv.steps += 1
        return self.env.step(action if self.scale == 1 else action * self.scale)


def run(name, untimed, timed, cache):
    load_blas()
    tempfile.tempdir = cache  # where it keeps what it compiles, so that only the first round does
    import rltools

    workload = WORKLOADS[name]
    learn, rollout = workload["learn"], workload["collect"]["n_sample"]
    # It does not show its gradient steps. Their number follows from its settings, for each call of `step`.
    if workload["algo"] == "ppo":
        build, settings, updates = rltools.PPO, ppo_settings(workload), learn["epochs"] * rollout // learn["batch_size"]
    else:
        build, settings, updates = rltools.SAC, sac_settings(workload), 1
    module = build(
        lambda: CountedEnv(workload["env"]["id"]),
        force_blas=True,
        enable_evaluation=False,
        STEP_LIMIT=(untimed + timed) // rollout,
        N_ENVIRONMENTS=workload["env"]["num"],
        OPTIMIZER_ALPHA=learn["learning_rate"],
        **network_settings(workload["model"]),
        **settings,
    )
    state, calls = module.State(0), timed // rollout
    for _ in range(untimed // rollout):
        state.step()
    before, start = CountedEnv.steps, time.perf_counter()
    for _ in range(calls):
        state.step()
    return {"seconds": time.perf_counter() - start, "env_steps": CountedEnv.steps - before, "updates": calls * updates}


def network_settings(model):
    (width,) = set(model["hidden"])
    each = {
        "HIDDEN_DIM": width,
        "NUM_LAYERS": len(model["hidden"]) + 1,  # it counts the output layer
        "ACTIVATION_FUNCTION": model["activation"].upper(),
    }
    return {f"{network}_{key}": value for network in ("ACTOR", "CRITIC") for key, value in each.items()}


def ppo_settings(workload):
    """It is spared the normalising: its loop ignores NORMALIZE_OBSERVATIONS, and a wrapper would slow each env."""
    learn = workload["learn"]
    return {
        "ON_POLICY_RUNNER_STEPS_PER_ENV": workload["collect"]["n_sample"] // workload["env"]["num"],
        "BATCH_SIZE": learn["batch_size"],
        "N_EPOCHS": learn["epochs"],
        "GAMMA": learn["discount"],
        "LAMBDA": learn["gae_lambda"],
        "EPSILON_CLIP": learn["clip_ratio"],
        "ACTION_ENTROPY_COEFFICIENT": learn["entropy_weight"],
        "INITIAL_ACTION_STD": math.exp(workload["model"]["log_std"]),
    }


def sac_settings(workload):
    batch, replay = workload["learn"]["batch_size"], workload["replay"]
    return {
        "ACTOR_BATCH_SIZE": batch,
        "CRITIC_BATCH_SIZE": batch,
        "REPLAY_BUFFER_CAP": replay["size"],
        "N_WARMUP_STEPS": max(batch, replay["warmup"]),  # it refuses fewer than a batch
    }


if __name__ == "__main__":
    serve(globals())
