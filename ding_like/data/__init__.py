"""Rollouts, batches and replay."""

from ding_like.data.batches import count_rows, epochs, sequences, to_device, valid_rows
from ding_like.data.datasets.dataset import Dataset
from ding_like.data.replay.buffer import ReplayBuffer
from ding_like.data.replay.episode_sampler import EpisodeSampler
from ding_like.data.replay.nstep import NStep
from ding_like.data.replay.sampler import Sampler, Stored
from ding_like.data.replay.timeline import Timeline
from ding_like.data.replay.whole_episodes import WholeEpisodes
from ding_like.data.rollout import Rollout
from ding_like.values.tensors import to_tree

__all__ = [
    "Dataset",
    "EpisodeSampler",
    "NStep",
    "ReplayBuffer",
    "Rollout",
    "Sampler",
    "Stored",
    "Timeline",
    "WholeEpisodes",
    "count_rows",
    "epochs",
    "sequences",
    "to_device",
    "to_tree",
    "valid_rows",
]
