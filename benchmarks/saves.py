"""What saving a large replay costs the training loop, in time and in memory."""

import resource
import tempfile
import time
from pathlib import Path

import torch

from ding_like.data import ReplayBuffer
from ding_like.data.replay.files import ReplayFiles
from ding_like.run.saves import Saves

SIZE, ENVS, ITERATION_S = 150_000, 8, 0.01


def peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def play():
    """Steps of Atari's shape, each with one new frame."""
    obs = torch.zeros(1, ENVS, 4, 84, 84, dtype=torch.uint8)
    while True:
        following = torch.cat([obs[:, :, 1:], torch.randint(256, (1, ENVS, 1, 84, 84), dtype=torch.uint8)], 2)
        yield {"obs": obs, "next_obs": following}
        obs = following


def main():
    rollouts, buffer, saves = play(), ReplayBuffer(SIZE), Saves()
    while len(buffer) < SIZE:
        buffer.push(next(rollouts))
    before = peak_mb()
    with tempfile.TemporaryDirectory(dir=".") as folder:
        files, latest = ReplayFiles(buffer, Path(folder) / "replay"), Path(folder) / "latest"
        began = time.perf_counter()
        saves.begin(latest, {"replay": files.list_parts()}, [files])
        pauses = [time.perf_counter() - began]
        while not latest.exists():
            rollout, start = next(rollouts), time.perf_counter()
            saves.check()
            buffer.push(rollout)
            time.sleep(ITERATION_S)
            pauses.append(time.perf_counter() - start - ITERATION_S)
        saves.finish()
        print(
            f"\nA full replay of {SIZE * buffer.row_bytes / 1e9:.1f} GB takes {time.perf_counter() - began:.1f} s. "
            f"Training is held up {sum(pauses):.2f} s in all and {max(pauses) * 1e3:.0f} ms at most, "
            f"and the peak memory grows by {peak_mb() - before:.0f} MB."
        )


if __name__ == "__main__":
    main()
