"""A user's module and a user's algorithm beside the stock ones that they copy, in interleaved rounds."""

import argparse
import sys
from pathlib import Path
from statistics import median

from harness import measure, print_machine, ratios, serve
from workloads import config_of

CASES = {
    "ppo-small": {"own module": {"model": {"module": "__main__:two_networks"}}},
    "dqn": {"own algorithm": {"algo": "copied:DQNPolicy"}},
}


def two_networks():
    from torch import nn

    class TwoNetworks(nn.Module):
        def __init__(self):
            super().__init__()
            self.actor, self.critic = (
                nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))
                for outputs in (2, 1)
            )

        def forward(self, obs):
            return {"logits": self.actor(obs), "value": self.critic(obs).squeeze(-1)}

    return TwoNetworks()


def run(name, **changes):
    import ding_like
    from ding_like.policy import dqn

    Path("copied.py").write_text(Path(dqn.__file__).read_text().replace('name = config_from = "dqn"', ""))
    sys.path.append(".")
    summary = ding_like.train(config_of(name, **changes))
    return {"speed": summary["env_step"] / summary["wall_s"], "updates": summary["train_iter"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    print_machine()
    for name, cases in CASES.items():
        sides = {"stock": {}, **cases}
        rounds = [[measure(run, name=name, **changes) for changes in sides.values()] for _ in range(flags.rounds)]
        if len(counts := {result["updates"] for results in rounds for result in results}) > 1:
            sys.exit(f"{name}: the sides made different numbers of updates: {counts}")
        speeds = [[result["speed"] for result in side] for side in zip(*rounds, strict=True)]
        for side, own in zip(sides, speeds, strict=True):
            print(f"{name:10} {side:14} {median(own):8,.0f} steps/s  {ratios(own, speeds[0])}", flush=True)


if __name__ == "__main__":
    serve(globals())
