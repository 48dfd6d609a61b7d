"""From a rule of thumb to a better policy: record the rule, clone it, and improve the clone with PPO."""

from pathlib import Path
from statistics import fmean
from typing import Any

import ding_like

ENV = "Acrobot-v1"


def swing(obs: Any) -> int:
    """Pushes while the lower link moves forward, as one pushes a swing, and else does nothing."""
    return 1 + int(obs[5] > 0)


def main(folder: Path = Path("runs/from-a-heuristic")) -> tuple[float, list[float]]:
    """Return the rule's score, and PPO's at each evaluation."""
    rule = fmean(ding_like.record(ENV, swing, 50, folder / "episodes"))
    common = {"env": {"id": ENV}, "eval": {"episodes": 50, "every": 20_000}}
    cloning = {
        "algo": "bc",
        "data": str(folder / "episodes"),
        "max_train_iter": 2000,
        "model": {"hidden": [64, 64]},
        "learn": {"entropy_weight": 0.6},  # so that PPO still has other actions to try
    }
    clone = ding_like.train({**common, **cloning, "run_dir": str(folder / "bc")})
    scores = [clone["eval_return"]]
    improving = {"algo": "ppo", "init_from": clone["run_dir"], "max_env_step": 150_000, "run_dir": str(folder / "ppo")}
    improving["learn"] = {"learning_rate": {"start": 1e-3, "end": 0}}
    ding_like.train({**common, **improving}, on_eval=lambda row: scores.append(row["eval/return"]))
    print(
        f"The rule scores {rule:.0f}, its clone {scores[0]:.0f}, and PPO {scores[-1]:.0f} (at worst {min(scores):.0f})."
    )
    return rule, scores


if __name__ == "__main__":
    main()
