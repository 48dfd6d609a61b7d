"""Trains each algorithm through `ditask`, scores it, and writes the table and the picture that the docs show.

After a stop it goes on with the runs in runs/learn/. Once the docs are written it moves them aside, to start afresh.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter
from pathlib import Path
from statistics import median
from typing import NamedTuple

from harness import DITASK
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from ding_like.entry.results.curves import Curves
from ding_like.run.files import write_atomically
from ding_like.run.folder import RunFolder

ROOT = Path(__file__).parents[1]
RUNS, PAGE, PICTURE = ROOT / "runs/learn", ROOT / "docs/figures.md", ROOT / "docs/learning.png"
EPISODES = 100
EXAMPLES = ROOT / "ding_like/example"
POLE, PENDULUM, BITS, ORDERS = "CartPole, no velocities", "Pendulum, no velocity", "15 bits, share solved", "Orders"
FETCH, NO_MEMORY, SHORT = "FetchReach-v4", ("model.rnn=null",), ("max_env_step=100000",)
SPREAD, FORAGING = "simple_spread_v4", "Foraging-2s-8x8-2p-2f-coop-v3, team"
TIC_TAC_TOE, CONNECT_FOUR = "Tic-tac-toe, share not lost", "Connect four, share won"
ENV_IDS = {
    FETCH: f"gymnasium_robotics:{FETCH}",
    SPREAD: f"mpe2.{SPREAD}:parallel_env",
    FORAGING: "lbforaging:Foraging-2s-8x8-2p-2f-coop-v3",
    TIC_TAC_TOE: "pettingzoo.classic.tictactoe_v3:env",
    CONNECT_FOUR: "pettingzoo.classic.connect_four_v3:env",
}
SCORES = {
    FORAGING: itemgetter("team_return"),
    TIC_TAC_TOE: lambda result: 1 - result["loss_rate"],
    CONNECT_FOUR: itemgetter("win_rate"),
}
SELF_PLAY = ("agents.self_play=true",)
WITHOUT = "Without memory or hindsight"
CONFIGS = {
    (POLE, "ppo"): "memory",
    (POLE, "dqn"): "memory_dqn",
    (PENDULUM, "sac"): "memory_sac",
    (BITS, "dqn"): "hindsight",
    (ORDERS, "ppo"): "orders",
}


class Row(NamedTuple):
    algorithm: str
    env: str
    steps: int
    published: str
    bar: float | None
    """None stands for the median of the row before."""
    stays_below: bool = False
    seeds: range = range(1001, 1004)
    """Tune on others. If these have led to a change of the preset, move on to new ones."""
    settings: tuple = ()

    @property
    def name(self):
        return re.sub(r"\W+", "-", f"{self.algorithm} {self.env}".lower())

    @property
    def family(self):
        return self.algorithm.partition(",")[0]

    @property
    def flags(self):
        algo, env = self.family.lower().replace("-", ""), ENV_IDS.get(self.env, self.env)
        config = CONFIGS.get((env, algo))
        source = f"--config={EXAMPLES / config}.yaml" if config else f"--env={env}"
        return [algo, source, *(f"--set={setting}" for setting in self.settings)]

    def folder(self, seed):
        return RUNS / f"{self.name}-{seed}"


ROWS = [
    Row("PPO", "CartPole-v1", 100_000, "500", 475),
    Row("A2C", "CartPole-v1", 500_000, "500", 475),
    Row("IMPALA", "CartPole-v1", 500_000, "", 475),
    Row("PQN", "CartPole-v1", 500_000, "CleanRL 495", 475),
    Row("DQN", "CartPole-v1", 50_000, "500", 475, seeds=range(2001, 2004)),
    Row("Rainbow", "CartPole-v1", 50_000, "", 475),
    Row("SAC", "CartPole-v1", 100_000, "XuanCe 296 at 200k", 475),
    Row("PPO, LSTM", POLE, 100_000, "500", 475, seeds=range(2001, 2004)),
    Row("PPO, MLP", POLE, 100_000, "", 150, stays_below=True, settings=NO_MEMORY),
    Row("DQN, LSTM", POLE, 100_000, "", 475),
    Row("DQN, MLP", POLE, 100_000, "", 150, stays_below=True, settings=NO_MEMORY),
    Row("PPO", "Acrobot-v1", 1_000_000, "-74", -85),
    Row("DQN", "Acrobot-v1", 100_000, "-77", -85),
    Row("QR-DQN", "Acrobot-v1", 100_000, "-69", -85),
    Row("DQN", "MountainCar-v0", 120_000, "-101", -115),
    Row("SAC", "Pendulum-v1", 20_000, "-157", -170),
    Row("TQC", "Pendulum-v1", 20_000, "-151", -170),
    Row("CrossQ", "Pendulum-v1", 10_000, "", -170),
    Row("TD3", "Pendulum-v1", 20_000, "-152", -170),
    Row("SAC, LSTM", PENDULUM, 30_000, "", -250),
    Row("SAC, MLP", PENDULUM, 30_000, "", -400, stays_below=True, settings=NO_MEMORY),
    Row("PPO", "LunarLander-v3", 1_000_000, "242", 240),
    Row("Rainbow", "LunarLander-v3", 300_000, "XuanCe's C51 192, QR-DQN 238", 220),
    Row("PPO", "HalfCheetah-v5", 1_000_000, "5,819; CleanRL 1,443", 3000),
    Row("SAC", "HalfCheetah-v5", 100_000, "XuanCe 4,048", 4000, settings=SHORT),
    Row("CrossQ", "HalfCheetah-v5", 100_000, "", None, settings=SHORT),
    Row("PPO", "Hopper-v5", 1_000_000, "2,410; CleanRL 2,383", 2400, seeds=range(3001, 3004)),
    Row("PPO", "ALE/Pong-v5", 2_000_000, "", 0, seeds=range(3001, 3002)),
    Row("DQN, hindsight", BITS, 150_000, "", 0.9),
    Row("DQN, plain", BITS, 150_000, "", 0.1, stays_below=True, settings=("replay.hindsight=false",)),
    Row("TQC, hindsight", FETCH, 20_000, "-1.66", -2.5),
    Row("PPO", ORDERS, 200_000, "", 95),
    Row("PPO", SPREAD, 2_000_000, "", -9.5),
    Row("MAPPO", SPREAD, 2_000_000, "XuanCe -18.1, and -11.5 at 10M", -9.5),
    Row("QMIX", SPREAD, 2_000_000, "XuanCe's VDN -14.7, weighted QMIX -12.6", -14, seeds=range(2001, 2004)),
    Row("QMIX", FORAGING, 2_000_000, "EPyMARL 1.00", 0.9),
    Row("PPO, self-play", TIC_TAC_TOE, 1_000_000, "", 0.97, settings=SELF_PLAY),
    Row(
        "PPO, self-play",
        CONNECT_FOUR,
        2_000_000,
        "RLlib's mark is 0.95",
        0.95,
        seeds=range(3001, 3004),
        settings=SELF_PLAY,
    ),
]


def run(*command):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def result_of(row, seed, robots):
    folder, ditask = row.folder(seed), robots / "bin/ditask" if row.env == FETCH else DITASK
    if not (folder / "score.json").exists():
        run(ditask, "train", *row.flags, f"--seed={seed}", f"--run-dir={folder}", *["--resume"] * folder.exists())
        # Another seed than the run's own evaluations had, so that the episodes are fresh.
        score = run(
            ditask, "eval", folder, "--which=latest", f"--episodes={EPISODES}", f"--seed={seed + 1000}", "--json"
        )
        write_atomically(folder / "score.json", score.encode())
    result = json.loads((folder / "summary.json").read_text()) | json.loads((folder / "score.json").read_text())
    result["score"] = SCORES.get(row.env, itemgetter("mean_return"))(result)
    line = f"{folder.name:44} {result['env_step']:10,} steps {result['wall_s']:5.0f} s {result['score']:8.2f}\n"
    print(line, end="", flush=True)  # in one piece, since other threads print too
    return result


def score_of(results):
    return median(result["score"] for result in results)


def bar_of(row, results):
    return score_of(results[ROWS[ROWS.index(row) - 1]]) if row.bar is None else row.bar


def misses(row, results):
    score, bar = score_of(results[row]), bar_of(row, results)
    if (score < bar) != row.stays_below:
        yield f"{row.algorithm} on {row.env} has a median of {score:.2f}, and the bar is {bar:g}"
    # A run ends with the iteration that reaches its last step.
    if (steps := max(result["env_step"] for result in results[row])) > 1.01 * row.steps:
        yield f"{row.algorithm} on {row.env} took {steps:,} steps, and may take {row.steps:,}"


def table(results):
    lines = ["| Env | Algorithm | Env steps | Seeds | Their scores | Median | Bar | Published |", "|---" * 8 + "|"]
    for row, own in results.items():
        scores, steps = [result["score"] for result in own], sorted(result["env_step"] for result in own)
        span = " to ".join(dict.fromkeys(f"{count / 1000:,.0f}k" for count in (steps[0], steps[-1])))
        cells = [row.env, row.algorithm, span, " to ".join(map(str, sorted({row.seeds[0], row.seeds[-1]})))]
        form = ",.0f" if abs(bar := bar_of(row, results)) > 10 else ".2f"
        cells += ["; ".join(f"{score:{form}}" for score in scores), f"**{median(scores):{form}}**"]
        lines.append(f"| {' | '.join(cells)} | {'under ' * row.stays_below}{bar:{form}} | {row.published} |")
    return "\n".join(lines)


def picture():
    """A panel for each env, with a line for each seed."""
    figure, envs = Figure(figsize=(12, 13), layout="constrained"), list(dict.fromkeys(row.env for row in ROWS))
    names, handles = list(dict.fromkeys(row.family for row in ROWS)), {}
    colors = dict(zip(names, [*(f"C{number}" for number in range(10)), "navy", "teal", "gold"], strict=True))
    for place, env in enumerate(envs, 1):
        axes = figure.add_subplot(-(-len(envs) // 4), 4, place)
        for row in (rows := [row for row in ROWS if row.env == env]):
            for seed in row.seeds:
                curve = Curves(RunFolder(row.folder(seed))).curve("eval/return")
                style = {"ls": ":"} if row.stays_below else {"marker": ".", "ms": 3}
                (line,) = axes.plot(*curve, color=colors[row.family], lw=1.3, alpha=0.85, **style)
                handles[WITHOUT if row.stays_below else row.family] = line
        if env not in SCORES:  # their bars are for other numbers than the return
            handles["Score to reach"] = axes.axhline(rows[0].bar, color="black", lw=0.8, ls="--")
        if len({row.steps for row in rows}) > 1:
            axes.set_xscale("log")
        else:
            axes.set_xlim(left=0)
            axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set(
            title=env.partition(",")[0] if env in SCORES else env, xlabel="Env steps" if env in envs[-4:] else None
        )
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel("Evaluation return, a line for each seed", fontsize=11)
    names += [WITHOUT, "Score to reach"]
    figure.legend([handles[name] for name in names], names, loc="outside lower center", ncols=7, frameon=False)
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[row.name for row in ROWS], help="and leave the docs as they are")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at a time")
    parser.add_argument("--robots", type=Path, default=ROOT / "build/robots", help="a venv with Gymnasium-Robotics")
    flags = parser.parse_args()
    rows = [row for row in ROWS if not flags.only or row.name in flags.only]
    rows += [ROWS[ROWS.index(row) - 1] for row in rows if row.bar is None and ROWS[ROWS.index(row) - 1] not in rows]
    pool = ThreadPoolExecutor(flags.jobs)
    try:
        futures = {row: [pool.submit(result_of, row, seed, flags.robots) for seed in row.seeds] for row in rows}
        results = {row: [future.result() for future in own] for row, own in futures.items()}
    except KeyboardInterrupt:
        sys.exit("Stopped. Run it again to go on.")
    finally:
        pool.shutdown(cancel_futures=True)
    print(table(results))
    if not flags.only:
        page, found = re.subn(r"(?m)^\| Env \| Algorithm \|.*(\n\|.*)*", table(results), PAGE.read_text())
        assert found == 1, f"{PAGE} has no table of scores to replace"
        PAGE.write_text(page)
        picture().savefig(PICTURE, dpi=110)
        print("The runs are in", RUNS.rename(RUNS.with_name(time.strftime("learn-%Y%m%d-%H%M%S"))))
    sys.exit("\n".join(miss for row in results for miss in misses(row, results)) or None)


if __name__ == "__main__":
    main()
