"""A replay of large observations, and its copy on a device."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ding_like.config import compile_config
from ding_like.data import ReplayBuffer
from ding_like.data.lazy_batch import as_tree
from ding_like.data.replay import device_copy
from ding_like.data.replay import files as replay_files
from ding_like.data.replay.buffer import ring_of
from ding_like.data.replay.device_copy import DeviceCopy
from ding_like.data.replay.files import ReplayFiles
from ding_like.data.replay.sampler import Sampler
from ding_like.values.tree import map_leaves
from tests.pipelines import train
from tests.support import short

KINDS = [((4, 24, 24), "u1"), ((24, 24, 4), "u1"), ((30, 30, 3), "u1"), ((600,), "f4"), ((2, 32, 32), "u2"), ((), "u2")]


def rollout(rng, steps, envs, shape, dtype, variety):
    """With little variety, the same frames come up again and again."""

    def observations():
        values = rng.integers(variety, size=(steps, envs, *(side if side <= 4 else 1 for side in shape)))
        return {"a.b": np.broadcast_to(values, (steps, envs, *shape)).astype(dtype), "n": rng.random((steps, envs))}

    tree = {"next_obs": observations(), "obs": observations(), "valid": rng.random((steps, envs)) < 0.8}
    return map_leaves(torch.from_numpy, tree)


@settings(max_examples=60)
@given(
    st.sampled_from(KINDS),
    st.integers(1, 30),
    st.sampled_from([2, 250]),
    st.lists(st.tuples(st.integers(1, 9), st.integers(1, 4), st.booleans()), min_size=1, max_size=8),
)
def test_ring_and_mirror_give_back_what_was_pushed_and_hold_nothing_else(kind, size, variety, pushes):
    rng, buffer, copy, everything = np.random.default_rng(0), ReplayBuffer(size), None, []
    for steps, envs, catches_up in pushes:
        buffer.push(pushed := rollout(rng, steps, envs, *kind, variety))
        valid = pushed.pop("valid").numpy()
        everything += [map_leaves(lambda leaf, at=tuple(at): leaf[at], pushed) for at in np.argwhere(valid)]
        assert buffer.held == range(max(len(everything) - size, 0), len(everything))
        if not buffer:
            continue
        ring = ring_of(buffer)
        places = ring.places(buffer.held.start, buffer.held.stop)
        batches = [as_tree(ring.storage.batch(places))]
        if catches_up:
            copy = copy or DeviceCopy(ring, torch.device("cpu"))
            copy.catch_up()
            batches.append(as_tree(copy.storage.batch(torch.from_numpy(places))))
        for batch in batches:
            for key in ("obs", "next_obs"):
                for name in ("a.b", "n"):
                    assert np.array_equal(batch[key][name], [row[key][name].numpy() for row in everything[-size:]])
        for pool in ring.pools:
            used = np.unique([ring.arrays[leaf][places] for leaf in ring.stacks])
            assert len(pool) == len({pool.array[slot].tobytes() for slot in used}) == len(used)


def test_a_stack_of_frames_costs_one_frame_a_step_in_memory_and_on_disk(tmp_path):
    def keep(steps, policy):
        buffers.append(steps[2]._buffer)

    buffers, frame = [], 24 * 24
    train(short("dqn", env={"id": "tests.toys:Film"}, replay={"size": 448, "warmup": 448}, run_dir="run"), keep)
    # Each episode of seven steps has an eighth frame, and each env's oldest step three earlier ones at most.
    assert 448 * 8 / 7 <= len(ring_of(buffers[0]).pools[0]) <= 448 * 8 / 7 + 8 * 4
    assert sum(path.stat().st_size for path in tmp_path.glob("run/ckpt/replay-0/*")) < 448 * frame * 1.4

    ReplayFiles(loaded := ReplayBuffer(448), tmp_path / "run/ckpt/replay-0").load({"size": 448, "parts": [[192, 640]]})
    torch.testing.assert_close(*(it.sample(500, np.random.default_rng(0)) for it in (loaded, buffers[0])))


def test_parts_keep_their_size_and_stay_whole_when_rows_come_to_share_less(tmp_path, monkeypatch):
    monkeypatch.setattr(replay_files, "PART_BYTES", 8 * (8 * 576 + 48))
    rng, files = np.random.default_rng(0), ReplayFiles(buffer := ReplayBuffer(64), tmp_path)
    for variety in (1, 10**9, 10**9):
        obs, following = torch.from_numpy(rng.integers(variety, size=(2, 64, 1, 4, 12, 12), dtype=np.int32))
        buffer.push({"obs": obs, "next_obs": following})
        listed = files.list_parts()
        files.write()
        files.release()
        files.prune()
        ReplayFiles(loaded := ReplayBuffer(64), tmp_path).load(listed)
        np.testing.assert_equal(*(it.rows(it.held.start, it.held.stop) for it in (loaded, buffer)))
    assert len(listed["parts"]) == 8


def test_a_replay_that_does_not_fit_the_device_stays_on_the_host_with_one_notice(monkeypatch, caplog):
    monkeypatch.setattr(device_copy, "free_memory", lambda device: 100_000)
    buffer = ReplayBuffer(100)
    buffer.push(rollout(np.random.default_rng(0), 4, 4, *KINDS[0], 250))
    sampler = Sampler(compile_config(short("dqn")), buffer)
    batches = [
        batch for _ in range(2) for batch in sampler.batches(5, 3, np.random.default_rng(0), torch.device("meta"))
    ]
    assert [(it["obs"]["a.b"].is_meta, it["obs"]["a.b"].dtype) for it in batches] == [(True, torch.uint8)] * 6
    assert caplog.text.count("The replay stays in the host's memory") == 1


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_users_own_sample_method_is_used(device):
    class Constant(ReplayBuffer):
        def sample(self, count, rng):
            return {"own": torch.zeros(count)}

    batches = Sampler(compile_config(short("dqn")), Constant(5)).batches(
        4, 2, np.random.default_rng(0), torch.device(device)
    )
    assert [batch["own"].shape for batch in batches] == [(4,), (4,)]
