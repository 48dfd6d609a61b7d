"""The minibatch that a loss gets."""

from typing import Any

import torch
from torch import Tensor

from ding_like.envs.spaces import MASK
from ding_like.learning.returns import discounted_sum
from ding_like.values.tree import Tree


class LossBatch(dict[str, Any]):
    """A dict of the stored leaves. Further keys are computed when a loss reads them, so they cost the others nothing.

    `reward` is the discounted sum of a row's rewards, and `discount` the factor of its next value. `outputs` is what
    the model gave in the latest `forward(batch)`.
    """

    def __init__(self, rows: Tree, discount: float) -> None:
        super().__init__(rows)
        self._discount, self._read = discount, set[str]()
        self.outputs: dict[str, Tensor] | None = None
        self.passes: dict[object, tuple[dict[str, Any], Tree]] = {}
        """What recurrent models gave for the batch's sequences."""
        if "sequence" in rows:  # by `rows`, `forward` notices observations that it would not read
            self["sequence"] = {"rows": {name: rows[name] for name in ("obs", "next_obs")}, **rows["sequence"]}

    def __getitem__(self, key: str) -> Any:
        self._read.add(key)
        return super().__getitem__(key)

    def __missing__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        if key == "outputs":
            return self.outputs
        if key == "reward":
            return discounted_sum(self["nstep_reward"], self._discount)
        return torch.where(has_no_next_value(self), 0.0, self._discount ** self.get("nstep_length", 1))

    def __contains__(self, key: object) -> bool:
        if key == "outputs" and self.outputs is not None:
            return True
        source = {"reward": "nstep_reward", "discount": "next_obs"}.get(str(key), key)
        return super().__contains__(key) or super().__contains__(source)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def was_taken_for_one_step(self) -> bool:
        """Whether the loss has read an n-step reward without reading the number of steps or the matching discount."""
        return "nstep_reward" in self and "reward" in self._read and "nstep_length" not in self._read


def has_no_next_value(batch: Tree) -> Tensor:
    """`[B]`: the episode has terminated, or a time limit has left no legal action to bootstrap from."""
    terminated: Tensor = batch["terminated"]
    return terminated | ~batch[f"next_{MASK}"].flatten(1).any(-1) if f"next_{MASK}" in batch else terminated
