"""A recurrent model's state, which is any nest of tensors, in the form that a rollout holds."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from ding_like.errors import ConfigError
from ding_like.learning.returns import aligned_with
from ding_like.values.tensors import shapes_of
from ding_like.values.tree import Tree, map_leaves


class Memory:
    """Runs a recurrent model, and converts its state to and from the stored form.

    A stored state is a dict with a `[B, ...]` tensor for each leaf, whichever dimension the model keeps `B` in.
    """

    def __init__(self, model: Any) -> None:
        (two, self._structure), (three, _) = (tree_flatten(model.initial_state(count)) for count in (2, 3))
        self._batch_dims: list[int] = []
        for fewer, more in zip(two, three, strict=False):
            sizes = list(zip(fewer.shape, more.shape, strict=False)) if isinstance(fewer, Tensor) else []
            if [pair for pair in sizes if pair[0] != pair[1]] == [(2, 3)]:
                self._batch_dims.append(sizes.index((2, 3)))
        if not two or not len(self._batch_dims) == len(two) == len(three):
            raise ConfigError(
                "initial_state(n) must return a tensor, or a tuple or dict of tensors, each with one dimension of "
                f"size n, but for n = 3 it gave {shapes_of(three)}"
            )

    def initial(self, model: Any, count: int) -> Tree:
        with torch.no_grad():
            return map_leaves(Tensor.detach, self._stored(tree_leaves(model.initial_state(count))))

    def unroll(self, model: Any, obs: Any, state: Tree, first: Tensor) -> tuple[dict[str, Any], Tree]:
        """`first` is `[T, B]`. `obs` and the outputs are flat, `[T * B, ...]`."""
        given = [state[str(place)].movedim(0, dim).contiguous() for place, dim in enumerate(self._batch_dims)]
        result = model(
            map_leaves(lambda leaf: leaf.unflatten(0, first.shape), obs), tree_unflatten(given, self._structure), first
        )
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], dict)):
            raise ConfigError("a model with initial_state must return (dict, state) from forward(obs, state, first)")
        out, after = result[0], tree_leaves(result[1])
        if shapes_of(after) != shapes_of(given):
            raise ConfigError(f"the model was given a state of {shapes_of(given)}, but returned {shapes_of(after)}")
        flat = {}
        for name, value in out.items():
            if all(isinstance(leaf, Tensor) and leaf.shape[:2] == first.shape for leaf in tree_leaves(value)):
                flat[name] = tree_map(lambda leaf: leaf.flatten(0, 1), value)
            elif name == "log_std":  # one may serve the whole batch
                flat[name] = value
        return flat, self._stored(after)

    def replay(self, model: Any, sequence: Tree) -> dict[str, Any]:
        """The outputs `[T * B, ...]` for the `sequence` of a minibatch from replay, after its burn-in."""
        obs, state, first = sequence["obs"], sequence["state"], sequence["first"].T
        if burn_in := len(first) - 1:
            with torch.no_grad():
                _, warm = self.unroll(model, map_leaves(lambda it: _by_time(it[:, :-1]), obs), state, first[:-1])
                usable = sequence["has_burn_in"]
                state = {key: torch.where(aligned_with(it, usable), warm[key], it) for key, it in state.items()}
        seen = tree_map(lambda now, later: _by_time(torch.cat([now[:, burn_in:], later], 1)), obs, sequence["next_obs"])
        goes_on = first.new_zeros(tree_leaves(sequence["next_obs"])[0].shape[1], first.shape[1])
        later = sequence["next_first"].T if "next_first" in sequence else goes_on
        return self.unroll(model, seen, state, torch.cat([first[-1:], later]))[0]

    def _stored(self, leaves: Sequence[Tensor]) -> Tree:
        return {str(place): leaves[place].movedim(dim, 0) for place, dim in enumerate(self._batch_dims)}


def at_steps(out: dict[str, Any], steps: Tensor) -> dict[str, Any]:
    """From what `Memory.replay` gave, the rows `[B * L, ...]` that lie `steps [B, L]` into their sequences."""
    rows = (steps * len(steps) + torch.arange(len(steps), device=steps.device)[:, None]).flatten()
    return {
        name: value if name == "log_std" and value.dim() == 1 else tree_map(lambda it: it.index_select(0, rows), value)
        for name, value in out.items()
    }


def _by_time(leaf: Tensor) -> Tensor:
    return leaf.transpose(0, 1).flatten(0, 1)
