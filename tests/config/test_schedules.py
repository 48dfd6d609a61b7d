import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ding_like.config.resolve import resolve
from ding_like.config.schedule import scheduled
from ding_like.errors import ConfigError

SCHEDULES = [
    ({"start": 8, "end": 0}, [8, 6, 4, 2, 0]),
    ({"start": 8, "end": 0, "shape": "Cosine"}, [8, 4 + 8**0.5, 4, 4 - 8**0.5, 0]),
    ({"start": 16, "end": 1, "shape": "exponential"}, [16, 8, 4, 2, 1]),
    ({"start": 8, "end": 2, "warmup": 0.5}, [0, 4, 8, 5, 2]),
    ([[0.25, 4], [0.75, 2], [0.75, 1]], [4, 4, 3, 1, 1]),
]


def checked(schedule):
    return resolve({"algo": "ppo", "learn": {"learning_rate": schedule}}, [])["learn"]["learning_rate"]


@pytest.mark.parametrize(("schedule", "values"), SCHEDULES)
def test_values_by_hand(schedule, values):
    assert [scheduled(checked(schedule), quarter / 4) for quarter in range(5)] == pytest.approx(values)


@given(st.sampled_from([schedule for schedule, _ in SCHEDULES]), st.integers(0, 256))
def test_a_tensor_gives_what_a_number_does(schedule, step):
    schedule, progress = checked(schedule), step / 256
    assert scheduled(schedule, torch.tensor(progress)).item() == pytest.approx(scheduled(schedule, progress), abs=1e-5)


def test_only_a_part_of_a_schedule_inherits_the_rest():
    below = {"algo": "ppo", "learn": {"learning_rate": {"start": 2, "end": 1, "shape": "cosine"}}}
    part, whole = (resolve(below, [{"learn": {"learning_rate": it}}]) for it in ({"end": 0}, {"start": 3, "end": 0}))
    assert part["learn"]["learning_rate"] == {"start": 2, "end": 0, "shape": "cosine"}
    assert whole["learn"]["learning_rate"] == {"start": 3, "end": 0}


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ({"start": 1, "end": 0, "shape": "exponential"}, "a start and an end above 0"),
        ({"start": 1, "end": 0, "warmup": 1000}, "warmup should be less than"),
        ({"start": 1, "end": 0, "form": "cosine"}, "start, end, shape, warmup"),
        ([[0, 1], [5000, 0]], "shares that rise from 0 to at most 1"),
        ([[0.5, 1], [0.2, 0]], "shares that rise"),
    ],
)
def test_a_wrong_one_is_refused(schedule, message):
    with pytest.raises(ConfigError, match=message):
        checked(schedule)
