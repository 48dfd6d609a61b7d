"""Recorded episodes in a replay of their own, from which minibatches are drawn as from any other."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_128

from ding_like.config.seeds import generator
from ding_like.data import Dataset, EpisodeSampler, ReplayBuffer, Sampler
from ding_like.data.lazy_batch import Batch, as_tree
from ding_like.data.replay.nstep import transitions
from ding_like.errors import ConfigError, UsageError
from ding_like.learning import sizes
from ding_like.learning.algorithm import Algorithm
from ding_like.values.tensors import as_array
from ding_like.values.tree import Tree, leaves, map_leaves

logger = logging.getLogger("ding_like")


class Recorded:
    """`sampler` draws from the data. With a `held_out` share, `held_out_sampler` draws from the episodes set aside."""

    def __init__(
        self,
        policy: Algorithm,
        data: Dataset,
        held_out: float = 0.0,
        rewards: Any = None,
        observe: Callable[[Tree], None] = lambda rollout: None,
    ) -> None:
        """`rewards` is for hindsight. `observe` gets each rollout, in which only the training rows are `valid`."""
        sizes.check_data(policy.spaces, data.steps)
        is_held_out = _held_out(policy.cfg.seed, data.episodes, held_out)
        self.sampler = _sampler(policy, data.steps, rewards)
        self.held_out_sampler = _sampler(policy, data.steps, rewards) if held_out else None
        digest, episodes = xxh3_128(), 0
        for rollout in data.rollouts(policy.spaces):
            for _, leaf in leaves(rollout):
                digest.update(np.ascontiguousarray(leaf).data)
            ends = rollout["terminated"] | rollout["truncated"]
            apart, episodes = is_held_out[episodes + ends.cumsum(0) - ends], episodes + int(ends.sum())
            rollout |= {"first": np.roll(ends, 1)} if policy.memory else {}
            observe(rollout | {"valid": ~apart})
            for sampler, valid in ((self.sampler, ~apart), (self.held_out_sampler, apart)):
                if sampler and valid.any():
                    _push(sampler.buffer, rollout | {"valid": valid}, policy.cfg.replay.nstep)
        self._digest = digest.hexdigest()
        aside = f", of which {is_held_out.sum():,} are held out" * bool(held_out)
        steps = sum(len(it.buffer) for it in (self.sampler, self.held_out_sampler) if it)
        logger.info("The data has %s steps in %s episodes%s.", f"{steps:,}", f"{episodes:,}", aside)

    def state_dict(self) -> dict[str, Any]:
        return {"digest": self._digest, "sampler": self.sampler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["digest"] != self._digest:
            raise UsageError(
                "the data differs from that of the run which this resumes. Start a new one with --init-from."
            )
        self.sampler.load_state_dict(state["sampler"])

    def added_to(
        self, batches: Iterator[Batch], size: int, count: int, rng: Any, device: torch.device
    ) -> Iterator[Tree]:
        """Each of `count` minibatches, followed by `size` rows of the data. Only leaves that both have are kept."""
        for own, recorded in zip(map(as_tree, batches), self.sampler.batches(size, count, rng, device), strict=False):
            rows = as_tree(recorded)
            weights = {"importance": torch.ones_like(rows["terminated"], dtype=torch.float32)}
            yield _joined(own, rows | weights)


def _held_out(seed: int, episodes: int, share: float) -> Any:
    if share and episodes < 2:
        raise ConfigError(
            "without an env, some episodes are held out, but the data has only one. Set eval.held_out to 0."
        )
    count = min(max(round(share * episodes), 1), episodes - 1) if share else 0
    return generator(seed, "held out").permutation(episodes) < count


def _sampler(policy: Algorithm, size: int, rewards: Any) -> Sampler:
    if not (policy.memory or rewards):
        return Sampler(policy.cfg, ReplayBuffer(size))
    initial = map_leaves(as_array, policy.memory.initial(policy.model, 1)) if policy.memory else None
    return EpisodeSampler(policy.cfg, ReplayBuffer(size), bool(policy.memory), rewards, initial)


def _push(buffer: ReplayBuffer, rollout: Tree, nstep: int) -> None:
    joins = nstep > 1 and not buffer.keeps_order
    buffer.push(transitions(rollout, len(rollout["valid"]), nstep) if joins else rollout)


def _joined(one: Any, other: Any) -> Any:
    if isinstance(one, dict):
        return {key: _joined(it, other[key]) for key, it in one.items() if key in other}
    return torch.cat([one, other])
