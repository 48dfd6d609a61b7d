"""A gradient step's time under each variant, beside the eager one. It needs no env package beyond Gymnasium."""

import argparse
import sys
import time
from statistics import median

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from harness import print_machine, ratios
from workloads import config_of

from ding_like.config import compile_config
from ding_like.data import ReplayBuffer
from ding_like.envs import make_envs
from ding_like.framework import OnlineRLContext, task
from ding_like.framework import middleware as stock
from ding_like.learning.policy import policy_class
from ding_like.system.malloc import keeping_freed_memory
from ding_like.system.threads import single_threaded

FRAMES = Box(0, 255, (4, 84, 84), np.uint8)
DQN = {"collect": {"n_sample": 1024}, "learn": {"updates": 64}}
CASES = {
    "ppo-small": ("ppo-small", Box(-1, 1, (4,)), Discrete(2), {}),
    "ppo-mujoco": ("ppo-mujoco", Box(-1, 1, (17,)), Box(-1, 1, (6,)), {"learn": {"epochs": 2}}),
    "dqn": ("dqn", Box(-1, 1, (4,)), Discrete(2), DQN),
    "sac": ("sac", Box(-1, 1, (3,)), Box(-1, 1, (1,)), {**DQN, "learn": {"updates": 16}}),
    "ppo-atari": ("ppo-atari", FRAMES, Discrete(6), {"learn": {"epochs": 1}}),
    "dqn-atari": ("dqn", FRAMES, Discrete(6), {**DQN, "model": {"hidden": []}, "learn": {"updates": 16}}),
}
CAPTURED = {"compile": True}
VARIANTS = {
    "cpu": {"eager": {}, "captured": CAPTURED, "bf16": {"precision": "bf16"}},
    "cuda": {
        "eager": {},
        "eager, replay on the host": {"on_device": False},
        "graph": CAPTURED,
        "graph, tf32": {**CAPTURED, "precision": "tf32"},
        "graph, bf16": {**CAPTURED, "precision": "bf16"},
    },
}


class Noise(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(None)[0], {}

    def step(self, action):
        space, rng = self.observation_space, self.np_random
        obs = (
            rng.integers(256, size=space.shape, dtype=np.uint8) if space.dtype == np.uint8 else rng.random(space.shape)
        )
        return obs, rng.random(), rng.random() < 0.01, False, {}


def timer(case, device, on_device=True, **learn):
    """Gives a function that trains on one rollout, from the batch's transfer to the snapshot, and times a step."""
    name, *spaces, changes = CASES[case]
    changes = {**changes, "learn": {**changes.get("learn", {}), "device": device, "compile": False, **learn}}
    cfg = compile_config(config_of(name, **changes, env={"id": None}, replay={"size": 4096, "on_device": on_device}))
    envs = make_envs(cfg, lambda: Noise(*spaces))[0]
    policy = policy_class(cfg.algo)(cfg, envs.spaces)
    with task.start(ctx=OnlineRLContext()):
        task.use(lambda ctx: ctx.collect_kwargs.update(eps=1.0))
        task.use(stock.StepCollector(cfg, policy.collect_mode, envs)).run(1)
    ctx = task.ctx
    if policy.off_policy:
        (buffer := ReplayBuffer(cfg.replay.size)).push(ctx.trajectories)
        trainer = stock.OffPolicyLearner(cfg, policy.learn_mode, buffer)
    else:
        stock.gae_estimator(cfg, policy.learn_mode)(ctx)
        trainer = stock.multistep_trainer(cfg, policy.learn_mode)

    def seconds_a_step():
        start = time.perf_counter()
        steps = len(policy.learn_mode.update(trainer.batches(ctx), ctx.env_step)["loss"])
        policy.learn_mode.snapshot()  # which waits for the device
        return (time.perf_counter() - start) / steps

    seconds_a_step()
    if cfg.learn.compile and not policy.learn_mode._steps[0].take.replays:
        sys.exit(f"{case} was not captured")
    return seconds_a_step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=VARIANTS, default="cpu")
    parser.add_argument("--rounds", type=int, default=7)
    flags = parser.parse_args()
    if flags.device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU")
    print_machine()
    print(f"On {torch.cuda.get_device_name() if flags.device == 'cuda' else 'the CPU'}, in {flags.rounds} rounds.")
    for case in CASES:
        variants = {
            name: it for name, it in VARIANTS[flags.device].items() if "ppo" not in case or "on_device" not in it
        }
        timers = {name: timer(case, flags.device, **variant) for name, variant in variants.items()}
        with single_threaded(), keeping_freed_memory():
            rounds = [[seconds_a_step() for seconds_a_step in timers.values()] for _ in range(flags.rounds)]
        times = dict(zip(timers, zip(*rounds, strict=True), strict=True))
        print(f"\n{case}")
        for name, own in times.items():
            print(f"  {name:26} {median(own) * 1e6:8,.0f} µs a step  {ratios(times['eager'], own)}", flush=True)


if __name__ == "__main__":
    main()
