"""From a rule of thumb to a better policy: record the rule, clone it, and improve the clone with PPO."""

from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

import ding_like

ENV = "Acrobot-v1"


def swing(obs: Any, rng: np.random.Generator) -> int:
    """Pushes the way that the lower link moves. A few random actions show the clone more states."""
    return int(rng.integers(3)) if rng.random() < 0.1 else 2 * int(obs[5] > 0)


def main(folder: Path = Path("runs/from-a-heuristic")) -> tuple[float, list[float]]:
    """Return the rule's score, and PPO's at each evaluation."""
    rule = fmean(ding_like.record(ENV, swing, 100, folder / "episodes"))
    common = {"env": {"id": ENV}, "eval": {"episodes": 50, "every": 10_000}}
    cloning = {
        "algo": "bc",
        "data": str(folder / "episodes"),
        "max_train_iter": 2000,
        "model": {"hidden": [64, 64]},
        "learn": {"entropy_weight": 0.1},  # so that PPO still has other actions to try
    }
    clone = ding_like.train({**common, **cloning, "run_dir": str(folder / "bc")})
    scores = [clone["eval_return"]]
    improving = {"algo": "ppo", "init_from": clone["run_dir"], "max_env_step": 150_000, "run_dir": str(folder / "ppo")}
    ding_like.train({**common, **improving}, on_eval=lambda row: scores.append(row["eval/return"]))
    print(
        f"The rule scores {rule:.0f}, its clone {scores[0]:.0f}, and PPO {scores[-1]:.0f} (at worst {min(scores):.0f})."
    )
    return rule, scores


if __name__ == "__main__":
    main()
