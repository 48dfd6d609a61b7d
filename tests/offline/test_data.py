"""Recordings, and reading data."""

import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from hypothesis import given
from hypothesis import strategies as st

import ding_like
from ding_like.data import Dataset
from ding_like.envs import Spaces
from ding_like.errors import ConfigError, RunError, UsageError
from ding_like.system import memory
from ding_like.values.tree import leaves
from tests.support import started


class Nested(gym.Env):
    """Images, float64, a tuple, hybrid actions in units of their own, and a mask. It keeps all that it gave."""

    observation_space = Dict(
        {
            "image": Box(0, 255, (32, 32, 3), np.uint8),
            "more": Tuple([Box(-9, 9, (2,), np.float64), Discrete(3, start=1)]),
        }
    )
    action_space = Dict({"kind": Discrete(3, start=-1), "amount": Box(10, 30, (1,))})

    def __init__(self):
        self.given = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.look()

    def look(self):
        rng = self.np_random
        obs = {
            "image": rng.integers(256, size=(32, 32, 3), dtype=np.uint8),
            "more": (rng.random(2), rng.integers(1, 4)),
        }
        self.given.append((obs, rng.permutation([1, 1, 0])))
        return obs, {"action_mask": {"kind": self.given[-1][1]}}

    def step(self, action):
        self.steps += 1
        obs, info = self.look()
        return obs, self.steps / 3, self.np_random.random() < 0.2, self.steps == 4, info


def legal(obs, action_mask, rng):
    return {"kind": rng.choice(np.flatnonzero(action_mask)) - 1, "amount": np.float32([25])}


def test_a_recording_opens_in_minari_without_loss_and_is_read_back():
    returns = ding_like.record(env := Nested(), legal, 6, "rec")
    assert sorted(it.name for it in Path("rec").iterdir()) == ["data"]
    episodes = list(minari.MinariDataset("rec/data"))
    assert [it.rewards.sum() for it in episodes] == returns
    assert (np.concatenate([it.observations["image"] for it in episodes]) == [it["image"] for it, _ in env.given]).all()
    assert (
        np.concatenate([it.observations["more"][0] for it in episodes]) == [it["more"][0] for it, _ in env.given]
    ).all()
    first = next(Dataset("rec").rollouts())
    assert (first["action_mask"][:, 0] == [mask for _, mask in env.given[: len(episodes[0])]]).all()
    assert first["action"][:, 0].tolist() == [[kind + 1, 0.5] for kind in episodes[0].actions["kind"]]
    assert (first["obs"]["more"]["1"][1:] == first["next_obs"]["more"]["1"][:-1]).all()
    summary = ding_like.train({"algo": "bc", "data": "rec", "max_train_iter": 2, "learn": {"batch_size": 4}})
    assert ding_like.load_policy(summary["run_dir"]).act(env.given[0][0], [0, 0, 1])["kind"] == 1


def test_a_recording_replaces_nothing_and_names_a_wrong_action():
    Path("rec").mkdir()
    with pytest.raises(RunError, match="episode 0 of the recording, at step 0, the action 5 is outside Discrete"):
        ding_like.record("CartPole-v1", lambda obs: 5, 1, "rec")
    ding_like.record("CartPole-v1", lambda obs: 0, 1, "rec")
    with pytest.raises(UsageError, match="already exists"):
        ding_like.record("CartPole-v1", lambda obs: 0, 1, "rec")


@pytest.mark.slow
def test_a_reader_does_not_stop_a_recording():
    script = "import h5py, sys; file = h5py.File('rec/data/main_data.hdf5'); print(flush=True); sys.stdin.read()"
    with ExitStack() as readers:

        def act(obs):
            if Path("rec/data/metadata.json").exists() and not opened:
                reader = subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
                opened.append(readers.enter_context(reader).stdout.readline())
            return 0

        opened = []
        ding_like.record("CartPole-v1", act, 5, "rec")
    assert (opened, len(list(minari.MinariDataset("rec/data")))) == ([b"\n"], 5)


@pytest.mark.slow
def test_a_kill_in_the_middle_of_a_write_leaves_the_finished_episodes():
    script = """
import os, ding_like, h5py
create, calls = h5py.Group.create_dataset, []
def dying(self, *args, **kwargs):
    calls.append(self.name)
    if self.name == "/episode_5" and calls.count(self.name) == 3:
        self.file.flush()
        os.kill(os.getpid(), 9)
    return create(self, *args, **kwargs)
h5py.Group.create_dataset = dying
ding_like.record("CartPole-v1", lambda obs: 0, 100, "rec")
"""
    with started(sys.executable, "-c", script) as process:
        assert process.wait(60) == -signal.SIGKILL
    assert len(list(minari.MinariDataset("rec/data"))) == len(list(Dataset("rec").rollouts())) == 5


def test_a_data_set_from_minaris_own_writer_is_found_by_its_id(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    flags = {"terminations": [False, True], "truncations": [False, False]}
    episode = minari.data_collector.EpisodeBuffer(
        observations=np.ones((3, 4), np.float32), actions=[0, 1], rewards=[1, 2], **flags
    )
    with pytest.warns(UserWarning, match="is set to None|eval_env"):
        minari.create_dataset_from_buffers("pole/mine-v0", [episode], env="CartPole-v1")
    (rollout,) = Dataset("pole/mine-v0").rollouts()
    assert (rollout["reward"].ravel().tolist(), rollout["terminated"].ravel().tolist()) == ([1, 2], [False, True])
    with pytest.raises(ConfigError, match="no id of one on this machine"):
        Dataset("pole/other-v0").steps  # noqa: B018


def arrays(**changes):
    """Episodes of 2, 3 and 2 steps. The second ends at a time limit."""
    given = {
        "observations": np.arange(7.0)[:, None],
        "actions": np.zeros((7, 1)),
        "rewards": np.arange(7.0),
        "terminals": np.isin(np.arange(7), [1, 6]),
        "timeouts": np.arange(7) == 4,
    }
    return {key: it for key, it in (given | changes).items() if it is not None}


SPACES = Spaces(Box(-9, 9, (1,)), Box(-2, 2, (1,)))


@given(st.lists(st.tuples(st.integers(1, 4), st.booleans()), min_size=1, max_size=6), st.booleans())
def test_no_transition_joins_two_episodes(episodes, has_next):
    rows = [
        (10 * at + step, step == length - 1, ends)
        for at, (length, ends) in enumerate(episodes)
        for step in range(length)
    ]
    obs, is_last, ends = map(np.array, zip(*[*rows, (99, True, True)], strict=True))
    given = {"observations": obs[:, None] / 1, "actions": 0.0 * obs, "rewards": obs, "terminals": is_last & ends}
    given |= {"next_observations": given["observations"] + 1} if has_next else {"timeouts": is_last & ~ends}
    (read,) = Dataset(given).rollouts(SPACES)
    read = {key: it.ravel() for key, it in read.items()}
    assert read["reward"].tolist() == obs[has_next | ~is_last | ends].tolist()
    assert (read["next_obs"] == read["obs"] + 1)[~read["terminated"]].all()
    assert ((read["terminated"] | read["truncated"])[:-1] == (np.diff(read["obs"]) != 1)).all()


def with_value(row, value):
    return np.where(np.arange(7)[:, None] == row, value, 0.0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"terminals": None, "terminal": np.zeros(7)}, "must have the key 'terminals'. Is that 'terminal'"),
        ({"timeouts": None, "truncations": np.zeros(7)}, "'truncations', which is not read. Name it timeouts"),
        ({"rewards": np.zeros(6)}, "lengths are observations 7, actions 7, rewards 6"),
        ({"rewards": with_value(3, np.nan)}, "at step 1 of episode 1, the reward holds nan"),
        ({"observations": with_value(5, np.inf)}, "at step 0 of episode 2, the observation holds inf"),
        ({"observations": np.zeros((7, 2))}, r"observation has the shape \(6, 2\)"),
        ({"actions": with_value(6, 2.5)}, r"at step 1 of episode 2, the action \[2.5\] is outside Box"),
        (
            {"observations": with_value(3, np.nan), "next_observations": with_value(2, np.nan)},
            "at step 1 of episode 1, the observation holds nan",
        ),
        ({"terminals": {"a": np.zeros(7)}}, "terminals must be true or false"),
        ({"terminals": np.arange(7)}, "terminals must be true or false"),
    ],
)
def test_bad_data_is_refused_with_its_place(changes, message):
    with pytest.raises(ConfigError, match=message):
        list(Dataset(arrays(**changes)).rollouts(SPACES))


def test_rounding_ends_no_episode_and_other_keys_are_left_alone():
    obs = np.arange(8.0)[:, None] + 0.1
    given = arrays(observations=obs[:-1], next_observations=np.float32(obs[1:]), timeouts=None)
    np.savez("file.npz", **given, timestamps=np.arange(7), meta={"by": "a logger"})
    assert Dataset("file.npz").episodes == 2


def test_a_file_gives_what_its_arrays_do_with_nested_keys_and_masks():
    obs, actions, masks = {"a": np.arange(7.0), "b": np.arange(7) % 3}, np.arange(7) % 2, np.tile([1, 1, 0], (7, 1))
    given = arrays(observations=obs, actions=actions, action_masks=masks)
    np.savez(
        "file.npz",
        **arrays(observations=None, actions=actions, action_masks=masks),
        **{f"observations/{key}": it for key, it in obs.items()},
    )
    ours, theirs = (dict(leaves(next(Dataset(it).rollouts()))) for it in ("file.npz", given))
    np.testing.assert_equal(ours, theirs)
    assert (Dataset("file.npz").spaces.action, ours["action_mask"].shape) == (Discrete(3), (6, 1, 3))
    with pytest.raises(ConfigError, match="at step 0 of episode 0, the action 2 is forbidden by its mask"):
        list(Dataset(given | {"actions": actions + 2 * (actions == 0)}).rollouts())


def test_data_larger_than_the_memory_is_refused_before_it_is_read(monkeypatch):
    np.savez("file.npz", **arrays())
    ding_like.record("CartPole-v1", lambda obs: 0, 2, "rec")
    monkeypatch.setattr(memory, "_ALWAYS_THERE", 0)
    monkeypatch.setattr(memory, "memory_limit", lambda: 500)
    with pytest.raises(ConfigError, match=r"the dict of arrays needs at least"):
        Dataset(arrays()).steps  # noqa: B018
    with pytest.raises(ConfigError, match=r"file\.npz needs at least .* Use a part of it"):
        Dataset("file.npz").steps  # noqa: B018
