"""The update step that every algorithm shares: gradient, clipping and Adam over the flat buffer."""

import math
from typing import Any

import torch
from torch import Tensor

from ding_like.policy.weights import FlatWeights

_BETA1, _BETA2 = 0.9, 0.999


class UpdateStep:
    """Nothing in it reads a value back from the device.

    Adam is written out because it is five operations on a flat buffer, and torch.optim's first optimiser takes as
    long to build as CartPole takes to solve.
    """

    def __init__(self, weights: FlatWeights, max_grad_norm: float | None, eps: float) -> None:
        self._parameters = weights.trainable
        self._max_grad_norm, self._eps = max_grad_norm, eps
        self._flat = weights.flat[: sum(parameter.numel() for parameter in self._parameters)]
        self._grad, self._mean, self._square, self._scratch = (torch.zeros_like(self._flat) for _ in range(4))
        self.steps = 0

    def __call__(self, loss: Tensor, learning_rate: float) -> Tensor:
        """Take one step, and return the gradient's norm before clipping."""
        grads = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        grad = torch.cat([part.reshape(-1) for part in grads], out=self._grad)
        norm: Tensor = torch.linalg.vector_norm(grad)
        if self._max_grad_norm is not None:
            grad /= (norm / self._max_grad_norm).clamp_(min=1)

        self.steps += 1
        self._mean.lerp_(grad, 1 - _BETA1)
        self._square.lerp_(grad.mul_(grad), 1 - _BETA2)
        correction = math.sqrt(1 - _BETA2**self.steps)
        spread = torch.sqrt(self._square, out=self._scratch).add_(self._eps * correction)
        self._flat.addcdiv_(self._mean, spread, value=-learning_rate * correction / (1 - _BETA1**self.steps))
        return norm

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "mean": self._mean.numpy(force=True), "square": self._square.numpy(force=True)}
