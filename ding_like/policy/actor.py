"""`collect_mode` and `eval_mode`: a private copy of the model on the CPU, which loads the learner's snapshots."""

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from ding_like.errors import PipelineError
from ding_like.framework.threads import torch_threads
from ding_like.model.layers import Array
from ding_like.model.networks import is_stock
from ding_like.packing import Snapshot
from ding_like.policy.weights import FlatWeights

if TYPE_CHECKING:
    from ding_like.policy.base import Policy


class Shard:
    """Envs that share a forward pass, and the random numbers that a model may draw in it."""

    def __init__(self, rows: slice, rng: np.random.Generator) -> None:
        self.rows = rows
        self.rng_state = torch.Generator().manual_seed(int(rng.integers(2**63))).get_state()


class Actor:
    def __init__(self, policy: "Policy") -> None:
        self.policy = policy
        self._model = copy.deepcopy(policy.model).eval()
        self._weights = FlatWeights(self._model)
        self._version: int | None = None
        self._in_numpy = self._model.in_numpy() if is_stock(self._model) else None

    @property
    def row_by_row(self) -> bool:
        """Whether an env's result is the same in a batch of any size."""
        return self._in_numpy is not None

    def load(self, weights: Snapshot | None, first_iteration: bool = False) -> None:
        """Before anything is published, every node's model still has the weights that the seed gave it."""
        if weights is None and first_iteration:
            return
        if not isinstance(weights, Snapshot):
            raise PipelineError(
                "ctx.weights holds no snapshot, so the actors would go on with their first weights. "
                "After training, set ctx.weights = policy.learn_mode.snapshot()."
            )
        if weights.version != self._version:
            self._weights.load(weights.data)
            self._version = weights.version

    def forward(self, obs: Array, shards: Sequence[Shard]) -> dict[str, Array]:
        """The model's outputs. A torch model makes one pass for each shard."""
        if self._in_numpy is not None:
            return self._in_numpy(obs)
        parts, theirs = [], torch.get_rng_state()
        try:
            with torch.no_grad(), torch_threads(1):
                for shard in shards:
                    torch.set_rng_state(shard.rng_state)
                    # Copied, so that the model neither changes the envs' array nor sees it at another alignment.
                    parts.append(self._rows(torch.tensor(obs[shard.rows])))
                    shard.rng_state = torch.get_rng_state()
        finally:
            torch.set_rng_state(theirs)
        return {name: np.concatenate([part[name] for part in parts]) for name in self.policy.outputs}

    def _rows(self, obs: torch.Tensor) -> dict[str, Array]:
        out = self._model(obs)
        # One `log_std` may serve the whole batch.
        return {
            name: out[name].expand(len(obs), *shape).numpy(force=True) for name, shape in self.policy.outputs.items()
        }
