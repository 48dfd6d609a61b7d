"""Records data of mixed quality, and trains BC, TD3+BC and IQL on it, beside d3rlpy.

After a stop it goes on with what runs/offline/ holds. With --speed it times gradient steps instead, on one core.
"""

import argparse
import json
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean, median

import gymnasium as gym
import numpy as np
from harness import measure, print_machine, ratios, serve

RUNS = Path(__file__).parents[1] / "runs/offline"
ENVS = {
    "Pendulum-v1": {"episodes": 100, "middling": 30_000, "good": 150_000, "updates": 10_000},
    "HalfCheetah-v5": {"episodes": 50, "middling": 100_000, "good": 400_000, "updates": 10_000},
}
"""Episodes of each policy, the env steps after which PPO is that policy, and each learner's gradient steps."""
DATA = {"good": ["good"], "mixed": ["random", "middling", "good"]}
ROWS = [("bc", "good"), ("bc", "mixed"), ("td3bc", "mixed"), ("iql", "mixed")]
SEEDS, EPISODE_SEEDS = {"ours": range(2001, 2004), "theirs": range(1001, 1004)}, range(5000, 5100)
UNTIMED, TIMED = 200, 1000


def record(env, quality):
    """Write a Minari data set, and the same steps as arrays for d3rlpy. Return the policy's score."""
    import minari

    import ding_like

    folder = RUNS / env / quality
    if quality == "random":
        space, rng = gym.make(env).action_space, np.random.default_rng(0)
        policy = act = lambda obs, rng=rng: rng.uniform(space.low, space.high).astype(space.dtype)
    else:
        config = {"algo": "ppo", "max_env_step": ENVS[env][quality], "env": {"id": env}, "eval": {"sample": True}}
        policy = ding_like.load_policy(ding_like.train(config)["run_dir"], which="latest")
        act = policy.act
    ding_like.record(env, policy, ENVS[env]["episodes"], "recording")
    episodes = list(minari.MinariDataset("recording/data"))
    columns = {"observations": np.concatenate([it.observations[:-1] for it in episodes]).astype(np.float32)}
    for name in ("actions", "rewards", "terminations", "truncations"):
        columns[name] = np.concatenate([getattr(it, name) for it in episodes])
    np.savez(folder.with_suffix(".npz"), **columns)
    shutil.copytree("recording", folder, dirs_exist_ok=True)
    return score(env, lambda batch: map(act, batch))


def score(env, act):
    """The mean return of `act`, which takes a batch. Both sides play the same episodes, which have one length."""
    envs = [gym.make(env) for _ in EPISODE_SEEDS]
    obs, total = [it.reset(seed=seed)[0] for it, seed in zip(envs, EPISODE_SEEDS, strict=True)], 0.0
    for _ in range(envs[0].spec.max_episode_steps):
        obs, rewards, *_ = zip(*map(lambda it, action: it.step(action), envs, act(np.array(obs))), strict=True)
        total += fmean(rewards)
    return total


def ours(env, algo, data, seed, updates, scored=True):
    import ding_like

    summary = ding_like.train(
        {
            "algo": algo,
            "seed": seed,
            "max_train_iter": updates,
            "data": [str(RUNS / env / quality) for quality in DATA[data]],
            "env": {"id": env},
            "eval": {"every": None, "episodes": 1},
            "log": {"every": UNTIMED},
        }
    )
    if scored:
        policy = ding_like.load_policy(summary["run_dir"], which="latest")
        return score(env, lambda batch: map(policy.act, batch))
    rows = map(json.loads, Path(summary["run_dir"], "metrics.jsonl").read_text().splitlines())
    first, *_, last = (row for row in rows if "learn/loss" in row and row["train_iter"] >= UNTIMED)
    return (last["train_iter"] - first["train_iter"]) / (last["wall_s"] - first["wall_s"])


def theirs(env, algo, data, seed, updates, scored=True):
    """With the settings of d3rlpy's own reproductions of the papers. Its BC gets our batch size."""
    import d3rlpy
    import torch
    from d3rlpy import algos, optimizers, preprocessing

    torch.set_num_threads(1)
    d3rlpy.seed(seed)
    parts, space = [np.load(RUNS / env / f"{quality}.npz") for quality in DATA[data]], gym.make(env).action_space
    names = ("observations", "actions", "rewards", "terminations", "truncations")
    dataset = d3rlpy.dataset.MDPDataset(*(np.concatenate([part[name] for part in parts]) for name in names))
    settings = {
        "batch_size": 256,
        "observation_scaler": preprocessing.StandardObservationScaler(),
        "action_scaler": preprocessing.MinMaxActionScaler(space.low, space.high),
    }
    if algo == "iql":
        falling = optimizers.CosineAnnealingLRFactory(T_max=updates)
        settings["actor_optim_factory"] = optimizers.AdamFactory(lr_scheduler_factory=falling)
        settings["reward_scaler"] = preprocessing.ReturnBasedRewardScaler(multiplier=1000.0)
    agent = {"bc": algos.BCConfig, "td3bc": algos.TD3PlusBCConfig, "iql": algos.IQLConfig}[algo](**settings).create()
    times = []
    agent.fit(
        dataset,
        updates,
        n_steps_per_epoch=updates,
        logger_adapter=d3rlpy.logging.NoopAdapterFactory(),
        show_progress=False,
        callback=lambda *_: times.append(time.perf_counter()),
    )
    if scored:
        return score(env, lambda batch: agent.predict(batch.astype(np.float32)))
    return (updates - UNTIMED) / (times[-1] - times[UNTIMED - 1])


def kept(name, function, python=sys.executable, /, **arguments):
    """A measurement's result, from an earlier call if there was one."""
    path = RUNS / arguments["env"] / f"{name}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(measure(function, python, **arguments)))
    return json.loads(path.read_text())


def scores(env, pool, python, recorded):
    """Print an env's rows of the table, and yield each bar that is missed."""

    def start(side, algo, data, seed):
        settings = {"env": env, "algo": algo, "data": data, "seed": seed, "updates": ENVS[env]["updates"]}
        interpreter = python if side is theirs else sys.executable
        return pool.submit(kept, f"{side.__name__}-{algo}-{data}-{seed}", side, interpreter, **settings)

    futures = {
        row: [[start(side, *row, seed) for seed in SEEDS[side.__name__]] for side in (ours, theirs)] for row in ROWS
    }
    medians = {}
    for (algo, data), sides in futures.items():
        results = [[it.result() for it in side] for side in sides]
        cells = [f"{'; '.join(f'{it:,.0f}' for it in side)} | **{median(side):,.0f}**" for side in results]
        print(f"| {env} | {algo} | {data} | {' | '.join(cells)} |", flush=True)
        medians[algo, data], peer = map(median, results)
        if medians[algo, data] < peer:
            yield f"{algo} on {env}'s {data} data scores below d3rlpy"
        if algo != "bc" and medians[algo, data] <= medians["bc", data]:
            yield f"{algo} on {env}'s {data} data does not score above bc"
    if medians["bc", "good"] < recorded["good"] - 0.1 * abs(recorded["good"]):
        yield f"bc on {env} is more than 10 % below the recorded policy"


def speeds(python, rounds):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    for algo in ("bc", "td3bc", "iql"):
        settings = {"env": "HalfCheetah-v5", "algo": algo, "data": "mixed", "seed": 0, "updates": UNTIMED + TIMED}
        settings["scored"] = False
        pairs = [(measure(ours, **settings), measure(theirs, python, **settings)) for _ in range(rounds)]
        own, peer = zip(*pairs, strict=True)
        print(f"{algo:6} {median(own):6,.0f} updates/s, d3rlpy {median(peer):6,.0f}: {ratios(own, peer)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", type=Path, help="the interpreter that has d3rlpy and mujoco")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at a time")
    parser.add_argument("--speed", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    print_machine("minari")
    python, missed = flags.python.absolute(), []
    with ThreadPoolExecutor(flags.jobs) as pool:
        for env in ENVS:
            futures = {it: pool.submit(kept, it, record, env=env, quality=it) for it in DATA["mixed"]}
            recorded = {quality: future.result() for quality, future in futures.items()}
            print(f"{env}'s recorded policies:", ", ".join(f"{quality} {it:,.0f}" for quality, it in recorded.items()))
            missed += [] if flags.speed else scores(env, pool, python, recorded)
    if flags.speed:
        speeds(python, flags.rounds)
    sys.exit("\n".join(missed) or None)


if __name__ == "__main__":
    serve(globals())
