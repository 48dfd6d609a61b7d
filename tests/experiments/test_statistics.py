import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ding_like.entry.results.statistics import SeedCurve, band, chance_to_beat, interval, iqm, p_value

SCORES = st.lists(st.integers(-1000, 1000).map(float), min_size=2, max_size=12)
TEN = [-151.2, -340.9, -162.4, -148.0, -905.3, -177.7, -210.5, -159.1, -188.8, -263.0]
SEVEN = [-230.1, -162.4, -412.6, -199.9, -305.2, -171.3, -688.0]


@pytest.mark.parametrize(
    ("scores", "mean", "ends"), [(TEN, -193.58333333333334, (-354.52, -160.83)), (SEVEN, -263.82, (-458.74, -183.06))]
)
def test_the_figures_are_rliables(scores, mean, ends):
    """From rliable 1.2.0, with 20,000 resamples."""
    assert iqm(scores) == pytest.approx(mean, rel=1e-12)
    assert interval(scores) == pytest.approx(ends, abs=0.03 * (ends[1] - ends[0]))


def test_the_chance_to_beat_is_rliables():
    assert chance_to_beat(TEN, SEVEN) == pytest.approx(0.6642857142857143)


@given(SCORES, st.randoms())
def test_the_order_of_the_scores_changes_nothing(scores, random):
    shuffled = random.sample(scores, len(scores))
    low, high = interval(scores, 200)
    assert (iqm(shuffled), interval(shuffled, 200)) == (iqm(scores), (low, high))
    assert min(scores) <= low <= high <= max(scores)


@given(SCORES, SCORES)
def test_the_two_chances_add_up_to_one(these, those):
    assert chance_to_beat(these, those) + chance_to_beat(those, these) == pytest.approx(1)


@pytest.mark.parametrize(("seeds", "exact"), [(2, 2 / 6), (3, 2 / 20), (4, 2 / 70), (5, 2 / 252)])
def test_scores_that_do_not_overlap_have_the_exact_p_value(seeds, exact):
    assert p_value(range(seeds), range(100, 100 + seeds)) == pytest.approx(exact, rel=0.2)
    assert p_value([500] * seeds, [500] * seeds) == 1


@pytest.mark.parametrize(("has_finished", "last"), [(True, 7), (False, 9)])
def test_only_a_finished_run_stays_in_the_band_after_its_end(has_finished, last):
    curves = [(np.array([1, 2, 3]), np.array([1, 3, 9])), (np.array([1, 2]), np.array([1, 5]))]
    runs = [SeedCurve(curves[0], 0, True), SeedCurve(curves[1], 1, has_finished)]
    assert band(runs).iqm.tolist() == band([*runs, runs[0]]).iqm.tolist() == [1, 4, last]
