"""`collect_mode` and `eval_mode`: actors with a private copy of the model, which load the learner's snapshots."""

import copy
from collections.abc import Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np
import torch

from ding_like.envs.spaces import MASK
from ding_like.errors import PipelineError
from ding_like.learning.acting_pass import ActingPass
from ding_like.learning.algorithm import Algorithm
from ding_like.learning.capture_choice import why_never_captured
from ding_like.learning.normalizer import Normalizer
from ding_like.learning.shards import Shard
from ding_like.learning.weights import FlatWeights
from ding_like.model.layers import Array
from ding_like.values.packing import Snapshot
from ding_like.values.tree import Tree, map_leaves


class Actor:
    """Acts with its own copy of the model, into which it loads the learner's snapshots."""

    def __init__(self, policy: Algorithm, like: torch.nn.Module | None = None) -> None:
        """It copies the policy's model, or `like` once that may be on another device."""
        self.policy, source = policy, policy.model if like is None else like
        self.normalizer = Normalizer(policy.cfg, policy.spaces)
        self._version: int | None = None
        self.usual_shards: list[Shard] = []
        """Those of the node's envs."""
        self._copy_model(source)
        self._why_not = why_never_captured(policy)
        if self.why_eager != self._why_not:  # the trial of a capture may have changed the model's attributes
            self._why_not = vars(self).pop("_pass").why_not
            self._copy_model(source)

    def _copy_model(self, source: torch.nn.Module) -> None:
        self.model = copy.deepcopy(source).cpu().eval()
        self._weights = FlatWeights(self.model)

    def act_on(self, device: torch.device) -> None:
        """Move the model. Only a collector's setup does that, so that no other node starts CUDA."""
        if device != self._weights.flat.device:
            self._weights, self._why_not = FlatWeights(self.model.to(device)), f"it acts on {device}"
            vars(self).pop("_pass", None)

    @cached_property
    def _pass(self) -> ActingPass:
        return ActingPass(self.policy, self.model, self._why_not)

    def __getstate__(self) -> dict[str, Any]:
        """A recording points into this model's memory, so a copy makes its own."""
        return {name: it for name, it in vars(self).items() if name != "_pass"}

    @property
    def why_eager(self) -> str | None:
        """Why each pass runs the model's Python code, if it does."""
        return self._pass.why_not

    def load(self, weights: Snapshot | None, first_iteration: bool = False) -> None:
        """Load a snapshot. None is allowed in the first iteration, when every node still has the seeded weights."""
        if weights is None and first_iteration:
            return
        if not isinstance(weights, Snapshot):
            raise PipelineError(
                "ctx.weights holds no snapshot, so the actors would go on with their first weights. "
                "After training, set ctx.weights = policy.learn_mode.snapshot()."
            )
        if weights.version != self._version:
            self._weights.gather()
            self._weights.load(weights.data)
            if self.normalizer.learns:
                self.normalizer.load(weights.data["normalizer"])
            self._version = weights.version

    def load_saved(self, checkpoint: Tree) -> None:
        self._weights.load_named(checkpoint["model"])
        if self.normalizer.learns:
            self.normalizer.load(checkpoint["normalizer"])

    def blank_memory(self, count: int) -> Tree:
        """The further inputs of a recurrent model, for `count` envs at the start of their episodes."""
        if self.policy.memory is None:
            return {}
        state = map_leaves(lambda leaf: leaf.numpy(force=True).copy(), self.policy.memory.initial(self.model, count))
        return {"state": state, "first": np.ones(count, bool)}

    def forward(self, inputs: Tree, shards: Sequence[Shard] = (), without: tuple[str, ...] = ()) -> dict[str, Array]:
        """Return the model's outputs for `obs`, masked by any `action_mask`, and advance `state` in place.

        Without `shards` the passes are chosen so that an env's result does not depend on the other envs of its node.
        """
        given, parts = self.normalizer.leaves(inputs["obs"]), []
        if self.policy.memory:
            given += [*(inputs["state"][str(place)] for place in range(len(inputs["state"]))), inputs["first"]]
        for shard in shards or self._shards_for(len(given[0])):
            out, state = self._pass([leaf[shard.padded_rows] for leaf in given], shard.next_seed(), without)
            for name in state:
                inputs["state"][name][shard.rows] = state[name][shard.unpadded]
            parts.append(map_leaves(itemgetter(shard.unpadded), out) if shard.padding else out)
        out = parts[0] if len(parts) == 1 else {name: np.concatenate([it[name] for it in parts]) for name in parts[0]}
        return self.policy.only_legal(out, inputs[MASK], np.where) if MASK in inputs else out

    def choose(self, out: dict[str, Array], noise: Array | None) -> Array:
        """The greedy actions, or with `noise` those that the policy takes at the end of training."""
        if noise is None:
            return self.policy.exploit(out)
        settings = {"eps": self.policy.cfg.collect.eps.end} if self.policy.needs_eps else {}
        settings |= {"at_random": False} if self.policy.warms_up_at_random else {}
        return self.policy.explore(out, noise, **settings)["action"]

    def _shards_for(self, count: int) -> list[Shard]:
        if self.usual_shards and self.usual_shards[-1].rows.stop == count:
            for shard in self.usual_shards:
                shard.passes = self._version or 0  # no checkpoint holds their count
            return self.usual_shards
        return [Shard(slice(row, row + 1), np.random.default_rng(self._version or 0)) for row in range(count)]
