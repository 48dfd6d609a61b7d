"""Statistics over a few seeds' scores, as Agarwal et al. (2021) advise. The same scores give the same numbers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ding_like.entry.results.curves import POINTS, Curve

RESAMPLES = 20_000


class SeedCurve(NamedTuple):
    curve: Curve
    seed: int | None
    has_finished: bool


class Band(NamedTuple):
    steps: NDArray[Any]
    iqm: NDArray[Any]
    low: NDArray[Any]
    high: NDArray[Any]


def iqm(scores: ArrayLike) -> Any:
    """The interquartile mean along the last axis: the mean without the lowest and the highest quarter."""
    ordered = np.sort(scores)
    cut = ordered.shape[-1] // 4
    return ordered[..., cut : ordered.shape[-1] - cut].mean(-1)


def interval(scores: ArrayLike, resamples: int = RESAMPLES) -> tuple[float, float]:
    """The interquartile mean's 95 % percentile bootstrap interval."""
    ordered = np.sort(scores)
    low, high = np.percentile(iqm(np.random.default_rng(0).choice(ordered, (resamples, len(ordered)))), [2.5, 97.5])
    return float(low), float(high)


def chance_to_beat(these: ArrayLike, those: ArrayLike) -> float:
    """The probability that one of these scores is above one of those. A tie counts half."""
    return float((np.sign(np.subtract.outer(these, those)).mean() + 1) / 2)


def p_value(these: Sequence[float], those: Sequence[float]) -> float:
    """How often ranks lie this far apart when the scores are dealt out by chance: a Mann-Whitney test."""
    pooled = np.array([*sorted(these), *sorted(those)])
    ranks = np.sign(np.subtract.outer(pooled, pooled)).sum(1)
    dealt = np.random.default_rng(0).permuted(np.tile(ranks, (RESAMPLES, 1)), axis=1)
    return float((abs(dealt[:, : len(these)].sum(1)) >= abs(ranks[: len(these)].sum())).mean())


def band(runs: Sequence[SeedCurve], resamples: int = RESAMPLES) -> Band:
    """The interquartile mean and its interval at each step, over the runs that have a value there.

    A finished run keeps its last value. Otherwise the runs that reach their goal early would drop out of the band.
    """
    runs = list({(run.seed, run.curve[1].tobytes()): run for run in runs}.values())  # a repeated run counts once
    if len(curves := [run.curve for run in runs]) == 1:
        return Band(curves[0][0], *[curves[0][1]] * 3)
    steps = np.unique(np.concatenate([own for own, _ in curves]))
    steps = steps[np.linspace(0, len(steps) - 1, min(len(steps), POINTS)).astype(int)]
    values = [np.interp(steps, *run.curve, left=np.nan, right=None if run.has_finished else np.nan) for run in runs]
    present = [column[~np.isnan(column)] for column in np.transpose(values)]
    return Band(steps, *np.transpose([(iqm(it), *interval(it, resamples)) for it in present]))
