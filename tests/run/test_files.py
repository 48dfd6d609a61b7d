import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import HealthCheck, given, settings

from ding_like.errors import RunError, UsageError
from ding_like.run import read_checkpoint
from ding_like.run.checkpoint import write_checkpoint
from ding_like.run.folder import RunFolder
from tests.values.samples import assert_same, values


@pytest.mark.slow
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=50)
@given(values)
def test_a_checkpoint_round_trip(value):
    write_checkpoint(Path("a.safetensors"), {"value": value})
    assert_same(read_checkpoint("a.safetensors"), {"value": value})


def test_a_failed_save_keeps_the_last_checkpoint(monkeypatch, tmp_path):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    write_checkpoint(Path("a"), {"step": 1})
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(RunError, match="cannot write a: No space left"):
        write_checkpoint(Path("a"), {"step": 2})
    assert read_checkpoint("a") == {"step": 1}
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (safetensors.numpy.save({}, {"ding_like_format": "99"}), "needs a newer ding_like"),
        (safetensors.numpy.save({"a": np.ones(1)}), "no ding_like checkpoint"),
        (safetensors.numpy.save({"0": np.ones(9)}, {"ding_like_format": "1"})[:-1], "cannot read the checkpoint"),
    ],
)
def test_a_bad_checkpoint_is_refused(content, message):
    Path("a").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read_checkpoint("a")


def test_a_new_run_overwrites_nothing(tmp_path):
    folders = {RunFolder.create(None, "ppo-../ALE/Pong").path for _ in range(3)}
    assert [folder.parent for folder in folders] == [tmp_path / "runs"] * 3
    with pytest.raises(UsageError, match="already holds"):
        RunFolder.create(str(folders.pop()), "")


def test_no_changed_byte_or_cut_goes_unnoticed():
    write_checkpoint(Path("a"), state := {"weights": np.arange(5.0), "step": 17})
    whole = Path("a").read_bytes()
    for place in range(len(whole)):
        for content in (whole[:place], whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]):
            Path("b").write_bytes(content)
            with suppress(UsageError):
                assert_same(read_checkpoint("b"), state)
