"""The update step that every algorithm shares: loss, gradient, clipping and Adam over the flat buffer."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ding_like.errors import ConfigError
from ding_like.policy.tape import Tape
from ding_like.policy.weights import FlatWeights
from ding_like.tree import Tree, leaves, map_leaves

logger = logging.getLogger("ding_like")

Loss = Callable[[Tree], tuple[Tensor, dict[str, Tensor]]]
_MAX_TAPES = 4


class _Recording(NamedTuple):
    tape: Tape
    inputs: list[Tensor]
    measured: Tensor


class UpdateStep:
    """Nothing in it reads a value back from the device. With `capture`, a batch's shape runs Python only once."""

    def __init__(
        self, loss: Loss, weights: FlatWeights, max_grad_norm: float | None, eps: float, capture: bool
    ) -> None:
        self.names: list[str] = []
        """What each step measures."""
        self.steps = 0
        self._loss, self._parameters, self.capture = loss, weights.trainable, capture
        self.max_grad_norm, self._eps = max_grad_norm, eps
        self._weights = weights
        self._flat = weights.flat[: sum(parameter.numel() for parameter in self._parameters)]
        self._grad, self._mean, self._square = (torch.zeros_like(self._flat) for _ in range(3))
        self._count, self._excess = self._flat.new_zeros(()), self._flat.new_ones(())
        self._recordings: dict[tuple[Any, ...], _Recording] = {}

    def __call__(self, batch: Tree, learning_rate: float) -> Tensor:
        """Take one step, and return its measurements in the order of `names`."""
        measured = self._replayed(batch) if self.capture else self._gradient(batch)
        self.steps += 1
        # torch.optim's own kernel. Building its Adam would import torch._dynamo, which takes two seconds.
        torch._fused_adam_(
            [self._flat],
            [self._grad],
            [self._mean],
            [self._square],
            [],
            [self._count],
            lr=learning_rate,
            beta1=0.9,
            beta2=0.999,
            weight_decay=0.0,
            eps=self._eps,
            amsgrad=False,
            maximize=False,
            grad_scale=self._excess,
        )
        return measured

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "mean": self._mean.numpy(force=True), "square": self._square.numpy(force=True)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["mean"].shape != self._mean.shape:
            raise ConfigError("the model does not fit the checkpoint: other parameters were frozen there")
        self.steps = state["steps"]
        self._count.fill_(self.steps)
        self._mean.copy_(torch.from_numpy(state["mean"]))
        self._square.copy_(torch.from_numpy(state["square"]))

    def _gradient(self, batch: Tree) -> Tensor:
        with torch.enable_grad():
            loss, measured = self._loss(batch)
            grads = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        with torch.no_grad():
            self._weights.gather()
            norm = torch.linalg.vector_norm(torch.cat([part.reshape(-1) for part in grads], out=self._grad))
            if self.max_grad_norm is not None:
                torch.clamp(norm / self.max_grad_norm, min=1, out=self._excess)
            self._count += 1
            self.names = ["loss", "grad_norm", *measured]
            return torch.stack([loss, norm, *measured.values()])

    def _replayed(self, batch: Tree) -> Tensor:
        named = list(leaves(batch))
        layout = tuple([(name, leaf.shape, leaf.dtype) for name, leaf in named])
        if recording := self._recordings.get(layout):
            torch._foreach_copy_(recording.inputs, [leaf for _, leaf in named])
            recording.tape.replay()
            return recording.measured.clone()
        if len(self._recordings) == _MAX_TAPES:
            return self._gradient(batch)

        inputs = map_leaves(lambda leaf: leaf.detach().clone(), batch)
        with Tape() as tape:
            measured = self._gradient(inputs)
        if tape.obstacle is None:
            self._recordings[layout] = _Recording(tape, [leaf for _, leaf in leaves(inputs)], measured)
        else:
            logger.warning("The update cannot be captured, because it calls %s. It runs eagerly.", tape.obstacle)
            self.capture = False
        return measured.clone()
