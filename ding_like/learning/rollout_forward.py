"""The learner's model over a whole rollout, without gradients."""

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ding_like.capture.captured import Captured, Settings
from ding_like.learning.algorithm import Algorithm
from ding_like.learning.modes import evaluating
from ding_like.learning.normalizer import Normalizer
from ding_like.system.threads import torch_threads
from ding_like.values.tensors import is_tensor_tree, to_dict
from ding_like.values.tree import Tree, map_leaves

_ROWS, _ELEMENTS = 1024, 2**22
"""The most rows and elements in one forward pass. On the CPU a batch should fit the cache."""


def inputs_in(rows: Any, policy: Algorithm) -> Tree:
    """Return the model's inputs from `rows`, as plain dicts."""
    given = {name: rows[name] for name in (("obs", "state", "first") if policy.memory else ("obs",))}
    return map_leaves(lambda leaf: to_dict(leaf) if is_tensor_tree(leaf) else leaf, given)


class RolloutForward:
    """Computes the outputs in `names`. A captured pass skips work that only other outputs need."""

    def __init__(
        self,
        policy: Algorithm,
        names: Sequence[str],
        normalizer: Normalizer,
        capture: Settings,
    ) -> None:
        self._policy, self._normalizer = policy, normalizer
        self._shapes = {name: policy.outputs[name] for name in names}
        self.captured = Captured(self._pass, None, capture)

    def __call__(self, rows: Any, device: torch.device) -> tuple[dict[str, Tensor], Tree]:
        """Return the outputs, and the next states of a recurrent model. Dropout is off, and no statistics change."""
        policy = self._policy
        given = inputs_in(rows, policy)
        elements = sum(math.prod(leaf.space.shape) for leaf in policy.spaces.leaves)
        size, results, states = min(_ELEMENTS // elements + 1, _ROWS if device.type == "cpu" else _ELEMENTS), [], []
        with torch.no_grad(), evaluating(policy.model), torch_threads(1):
            for start in range(0, self._count(given), size):
                result, state = self.captured(map_leaves(itemgetter(slice(start, start + size)), given))
                results.append(result)
                states.append(state)
        after = {name: torch.cat([state[name] for state in states]) for name in states[0]}
        return self._parted(results[0] if len(results) == 1 else torch.cat(results)), after

    def _pass(self, rows: Tree) -> tuple[Tensor, Tree]:
        model, memory, obs = self._policy.model, self._policy.memory, self._normalizer.observation(rows["obs"])
        out, state = (
            (model(obs), {}) if memory is None else memory.unroll(model, obs, rows["state"], rows["first"][None])
        )
        return self._joined(out, rows), state

    def _count(self, rows: Tree) -> int:
        return len(self._policy.spaces.listed(rows["obs"])[0])

    def _joined(self, out: dict[str, Tensor], rows: Tree) -> Tensor:
        count = self._count(rows)  # one `log_std` may serve them all
        return torch.cat(
            [out[name].expand(count, *shape).reshape(count, -1) for name, shape in self._shapes.items()], 1
        )

    def _parted(self, joined: Tensor) -> dict[str, Tensor]:
        parts = joined.split_with_sizes([math.prod(shape) for shape in self._shapes.values()], 1)
        return {name: it.reshape(-1, *self._shapes[name]) for name, it in zip(self._shapes, parts, strict=True)}
