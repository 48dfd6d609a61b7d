"""Two learners beside one. Each has one thread, and the first also collects."""

import argparse
import tempfile
from pathlib import Path
from statistics import median

from harness import print_machine, ratios, train
from workloads import config_of

ROLES = {"one": "learner+evaluator+collector", "two": "learner+evaluator+collector,learner"}
ENV_STEPS = {"ppo-small": 50 * 1024, "sac": 1000, "ppo-atari": 3 * 1024}


def step_ms(name, roles):
    """The whole run's time for each gradient step."""
    with tempfile.TemporaryDirectory() as folder:
        config = config_of(name, max_env_step=ENV_STEPS[name], learn={"threads": 1})
        summary = train(config, Path(folder), f"--roles={roles}")
    return 1e3 * summary["wall_s"] / summary["train_iter"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print_machine()
    print(f"The run's time for each gradient step: medians of {rounds} interleaved rounds.")
    for name in ENV_STEPS:
        one, two = zip(*([step_ms(name, roles) for roles in ROLES.values()] for _ in range(rounds)), strict=True)
        print(f"{name:10} one {median(one):6.1f} ms, two {median(two):6.1f} ms: {ratios(one, two)}", flush=True)


if __name__ == "__main__":
    main()
