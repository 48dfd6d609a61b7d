"""What a user waits for, or pays, beside the steps themselves."""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil
from harness import DITASK, measure, print_machine, ratios, serve, train, train_command

SOLVED, EPISODES, EVERY = 475, 10, 2048


def timed(function, *args, **kwargs):
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - start, result


def their_solution(seed):
    """RL Zoo's settings for PPO on CartPole-v1, which our preset has too, with the same evaluations."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(1)
    falling = {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left}
    settings = {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8, **falling}
    agent = PPO("MlpPolicy", make_vec_env("CartPole-v1", 8, seed=seed), **settings, seed=seed, device="cpu")
    stop, envs = StopTrainingOnRewardThreshold(SOLVED), make_vec_env("CartPole-v1", 5, seed=1000 + seed)
    agent.learn(100_000, evaluation := EvalCallback(envs, stop, None, EPISODES, EVERY // 8, verbose=0))
    return {"env_step": agent.num_timesteps, "eval_return": evaluation.last_mean_reward}


def our_solution(seed):
    evaluation = {"every": EVERY, "episodes": EPISODES, "stop_value": SOLVED}
    with tempfile.TemporaryDirectory() as folder:
        config = {"algo": "ppo", "env": {"id": "CartPole-v1"}, "seed": seed, "eval": evaluation}
        return train(config | {"learn": {"device": "cpu"}}, Path(folder))


def solve():
    pairs = [(timed(measure, their_solution, seed=seed), timed(our_solution, seed)) for seed in range(5)]
    print("\nSolving CartPole-v1, whole process, five seeds")
    medians = []
    for side, runs in zip(("Stable-Baselines3", "ding_like"), zip(*pairs, strict=True), strict=True):
        if any(result["eval_return"] < SOLVED for _, result in runs):
            sys.exit(f"{side} did not solve it")
        medians.append(median(seconds for seconds, _ in runs))
        each = "; ".join(f"{seconds:.1f} s, {result['env_step']:,} steps" for seconds, result in runs)
        print(f"  {side:18} median {medians[-1]:.1f} s ({each})")
    print(f"  Ours takes {medians[1] / medians[0]:.2f} of the time.")


def first_update():
    """Seconds from the launch of four workers to the progress line that follows the first iteration's training."""
    config = {"algo": "ppo", "env": {"id": "CartPole-v1"}, "max_env_step": 2048, "learn": {"device": "cpu"}}
    with tempfile.TemporaryDirectory() as folder:
        command, start = train_command(config, Path(folder), "--parallel-workers=4"), time.perf_counter()
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as launcher:
            return next(iter([time.perf_counter() - start for line in launcher.stderr if "256/2,048 steps" in line]))


def start_up():
    rounds = [(first_update(), seconds_of(sys.executable, "-c", "import torch")) for _ in range(5)]
    ours, importing = zip(*rounds, strict=True)
    print(f"\nFour workers to their first update: {median(ours):.2f} s; `import torch`: {median(importing):.2f} s;")
    print(f"  {ratios(ours, importing)}")
    print(f"`ditask --help`: {median(seconds_of(DITASK, '--help') for _ in range(9)):.2f} s")


def seconds_of(*command):
    return timed(subprocess.run, command, capture_output=True, check=True)[0]


def peak_memory_mb(algo):
    """The largest sum of PSS, over the launcher and everything below it, while the example trains on four workers."""
    with tempfile.TemporaryDirectory() as folder:
        command = [DITASK, "--main", f"ding_like.example.{algo}.main", "--parallel-workers=4", f"--run-dir={folder}"]
        flags = ["--set=eval.stop_value=null", "--set=max_env_step=40000"]
        launcher, peak = psutil.Popen([*command, *flags], stderr=subprocess.DEVNULL), 0
        while True:
            with suppress(psutil.Error):
                family = [launcher, *launcher.children(recursive=True)]
                peak = max(peak, sum(process.memory_full_info().pss for process in family))
            with suppress(psutil.TimeoutExpired):
                if launcher.wait(0.1):
                    sys.exit(f"the {algo} example failed")
                return peak / 1e6


def memory():
    if sys.platform == "linux":
        print("\nPeak memory of four workers: " + ", ".join(f"{a} {peak_memory_mb(a):.0f} MB" for a in ("ppo", "dqn")))


def collate_times():
    """Two collectors' replies of 128 steps of 64 envs each."""
    from workloads import config_of

    from ding_like.config import compile_config
    from ding_like.data.batches import flatten_steps
    from ding_like.envs import make_envs
    from ding_like.framework import OnlineRLContext, task
    from ding_like.framework.middleware import StepCollector, gae_estimator
    from ding_like.learning.returns import gae
    from ding_like.policy import PPOPolicy
    from ding_like.system.threads import single_threaded
    from ding_like.values.tensors import collate, to_dict, to_tree

    cfg = compile_config(config_of("ppo-small", env={"num": 64}, collect={"n_sample": 8192}))
    envs = make_envs(cfg)[0]
    policy = PPOPolicy(cfg, envs.spaces)
    with task.start(ctx=OnlineRLContext()):
        task.use(lambda ctx: setattr(ctx, "weights", policy.learn_mode.snapshot()))
        task.use(StepCollector(cfg, policy.collect_mode, envs)).run(1)
    ctx, estimator = task.ctx, gae_estimator(cfg, policy.learn_mode)
    replies, value = [ctx.trajectories] * 2, collate([ctx.trajectories] * 2).reward * 10

    def given_values():
        rollout = to_dict(collate(replies))
        adv = gae(rollout["reward"], value, value, rollout["terminated"], rollout["truncated"], 0.99, 0.95)
        to_tree(flatten_steps({**rollout, "value": value, "adv": adv, "ret": adv + value}))

    def with_the_critic():
        ctx.trajectories = collate(replies)
        estimator(ctx)

    with single_threaded():
        return [median(timed(step)[0] for _ in range(200)) for step in (given_values, with_the_critic)]


def collate():
    alone, whole = measure(collate_times)
    print(f"\nCollate and GAE of 16,384 steps: {alone * 1e3:.2f} ms, and {whole * 1e3:.2f} ms with the critic's pass")


def main():
    parts = {part.__name__: part for part in (solve, start_up, memory, collate)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    names = parser.parse_args().only
    print_machine("stable-baselines3")
    for name in names:
        parts[name]()


if __name__ == "__main__":
    serve(globals())
