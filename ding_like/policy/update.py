"""The update step that every algorithm shares: loss, gradient, clipping and Adam over the flat buffer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ding_like.errors import ConfigError
from ding_like.policy.capture.captured import Captured, Plan
from ding_like.policy.weights import FlatWeights
from ding_like.tree import Tree

Loss = Callable[[Tree], tuple[Tensor, dict[str, Tensor]]]


class Scalar:
    """A number in a tensor, where a captured step follows its changes."""

    def __init__(self, device: torch.device) -> None:
        self.tensor = torch.zeros((), device=device)
        self.set: Callable[[float], object] = self.tensor.numpy().fill if self.tensor.is_cpu else self.tensor.fill_


class UpdateStep:
    """Nothing in it reads a value back from the device, and all that changes between steps is in tensors."""

    def __init__(
        self, loss: Loss, weights: FlatWeights, max_grad_norm: float | None, eps: float, choose: Callable[[], Plan]
    ) -> None:
        self.names: list[str] = []
        """What each step measures."""
        self.take = Captured(self._step, "The update", choose)
        """One step on a batch. It returns the measurements in the order of `names`."""
        self._loss, self._parameters = loss, weights.trainable
        self.max_grad_norm, self._eps = max_grad_norm, eps
        self._weights = weights
        self._flat = weights.flat[: sum(parameter.numel() for parameter in self._parameters)]
        self._grad, self._mean, self._square = (torch.zeros_like(self._flat) for _ in range(3))
        self._count, self._excess = self._flat.new_zeros(()), self._flat.new_ones(())
        self.learning_rate = Scalar(self._flat.device)
        self.steps = 0

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "mean": self._mean.numpy(force=True), "square": self._square.numpy(force=True)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["mean"].shape != self._mean.shape:
            raise ConfigError("the model does not fit the checkpoint: other parameters were frozen there")
        self.steps = state["steps"]
        self._count.fill_(self.steps)
        self._mean.copy_(torch.from_numpy(state["mean"]))
        self._square.copy_(torch.from_numpy(state["square"]))

    def _step(self, batch: Tree) -> Tensor:
        with torch.enable_grad():
            loss, measured = self._loss(batch)
            grads = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        with torch.no_grad():
            self._weights.gather()
            norm = torch.linalg.vector_norm(torch.cat([part.reshape(-1) for part in grads], out=self._grad))
            if self.max_grad_norm is not None:
                torch.clamp(norm / self.max_grad_norm, min=1, out=self._excess)
            self.names = ["loss", "grad_norm", *measured]
            result = torch.stack([loss, norm, *measured.values()])
            self._count += 1
            self._adam()
        return result

    def _adam(self) -> None:
        # torch.optim's own kernel. Building its Adam would import torch._dynamo, which takes two seconds.
        torch._fused_adam_(
            [self._flat],
            [self._grad],
            [self._mean],
            [self._square],
            [],
            [self._count],
            lr=self.learning_rate.tensor,
            beta1=0.9,
            beta2=0.999,
            weight_decay=0.0,
            eps=self._eps,
            amsgrad=False,
            maximize=False,
            grad_scale=None if self.max_grad_norm is None else self._excess,
        )
