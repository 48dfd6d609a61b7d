import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ding_like.data import ReplayBuffer
from ding_like.data.replay import files as replay_files
from ding_like.data.replay.files import ReplayFiles
from ding_like.errors import RunError
from ding_like.run import read_checkpoint, saves
from ding_like.run.saves import Saves


@pytest.fixture(autouse=True, scope="module")
def parts_of_four_rows():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replay_files, "PART_BYTES", 4 * 8)
        patch.setattr(saves, "IN_BACKGROUND_BYTES", 10 * 8)
        yield


def push(buffer, count):
    buffer.push({"obs": {"n": torch.arange(buffer.held.stop, buffer.held.stop + count)[:, None]}})


def begin(saving, files, folder):
    saving.begin(folder / "latest", {"replay": files.list_parts()}, [files])


def reopened(size, folder):
    files = ReplayFiles(buffer := ReplayBuffer(size), folder / "replay")
    files.load(read_checkpoint(folder / "latest")["replay"])
    return buffer, files


def drawn(buffer):
    return buffer.sample(200, np.random.default_rng(0))["obs"]["n"].tolist() if buffer else []


@pytest.mark.slow
@given(st.integers(1, 20), st.lists(st.tuples(st.integers(0, 25), st.booleans()), min_size=1, max_size=5))
def test_a_replay_comes_back_as_it_was_and_no_part_is_left_over(size, rounds):
    with tempfile.TemporaryDirectory() as name:
        folder, saving = Path(name), Saves()
        files = ReplayFiles(buffer := ReplayBuffer(size), folder / "replay")
        for count, resumes in rounds:
            if count:
                push(buffer, count)
            begin(saving, files, folder)
            saving.finish()
            loaded = reopened(size, folder)
            assert (loaded[0].held, drawn(loaded[0])) == (buffer.held, drawn(buffer))
            assert len(list(folder.glob("replay/*"))) <= size // 4 + 2
            if resumes:
                buffer, files = loaded


@pytest.fixture
def slow_disk(monkeypatch):
    """Each part's write waits for a permit."""
    permits, written, write = threading.Semaphore(0), [], replay_files.write_checkpoint

    def slowly(path, state):
        assert permits.acquire(timeout=20)
        written.append(path.stem)
        write(path, state)

    monkeypatch.setattr(replay_files, "write_checkpoint", slowly)
    return permits, written


def test_a_push_waits_only_for_the_rows_that_it_overwrites_and_only_new_parts_are_written(slow_disk, tmp_path):
    (permits, written), saving = slow_disk, Saves()
    files = ReplayFiles(buffer := ReplayBuffer(16), tmp_path / "replay")
    push(buffer, 14)
    begin(saving, files, tmp_path)
    push(buffer, 2)
    assert written == []
    threading.Timer(0.05, permits.release).start()
    push(buffer, 4)
    assert written == ["0-4"]
    permits.release(10)
    saving.finish()
    assert set(drawn(reopened(16, tmp_path)[0])) == set(range(14))

    written.clear()
    begin(saving, files, tmp_path)
    assert written == ["12-16", "16-20"]
    assert set(drawn(reopened(16, tmp_path)[0])) == set(range(4, 20))


def test_a_save_that_fails_beside_training_frees_the_ring_and_keeps_the_last(tmp_path, monkeypatch):
    def full(path, state):
        raise RunError("no space")

    files, saving = ReplayFiles(buffer := ReplayBuffer(16), tmp_path / "replay"), Saves()
    push(buffer, 6)
    begin(saving, files, tmp_path)
    monkeypatch.setattr(replay_files, "write_checkpoint", full)
    push(buffer, 16)
    begin(saving, files, tmp_path)
    push(buffer, 16)
    with pytest.raises(RunError, match="no space"):
        saving.finish()
    assert set(drawn(reopened(16, tmp_path)[0])) == set(range(6))
