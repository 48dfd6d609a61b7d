"""The update step that every algorithm shares: loss, gradient, clipping and Adam over the flat buffer."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ding_like.capture.captured import Captured, Settings
from ding_like.errors import ConfigError
from ding_like.learning.minibatch_share import Share
from ding_like.learning.objective import Objective
from ding_like.learning.weights import FlatWeights
from ding_like.values.tensors import shapes_of
from ding_like.values.tree import Tree

_REQUIRES_GRAD = attrgetter("requires_grad")


def _scalars_in(measured: dict[str, Tensor]) -> dict[str, Tensor]:
    for name, value in measured.items():
        if not isinstance(value, Tensor) or value.dim() > (name == "td_error"):
            wanted = "[B]" if name == "td_error" else "a tensor of one number, such as a mean"
            raise ConfigError(f"the loss's {name!r} must be {wanted}, but is {shapes_of([value])}")
    return {name: value for name, value in measured.items() if not value.dim()}


class Scalar:
    """A number in a tensor, where a captured step follows its changes."""

    def __init__(self, device: torch.device) -> None:
        self.tensor = torch.zeros((), device=device)
        self.set: Callable[[float], object] = self.tensor.numpy().fill if self.tensor.is_cpu else self.tensor.fill_


class UpdateStep:
    """The gradient step of an `Objective`.

    It reads no value back from the device, and keeps all that changes between steps in tensors.
    """

    def __init__(
        self,
        objective: Objective,
        weights: FlatWeights,
        progress: Tensor,
        max_grad_norm: float | None,
        adam: tuple[float, float, float],
        capture: Settings,
    ) -> None:
        """`adam` is both betas and epsilon."""
        self.objective, self.max_grad_norm = objective, max_grad_norm
        self._capture = capture
        self.share_through(None)
        self._weights, self._progress, self._adam_settings = weights, progress, adam
        if not objective.parameters:
            raise ConfigError(f"the model has no parameter for the {objective.name or 'first'} loss to train")
        self._all, self._excess = list(objective.parameters), weights.flat.new_ones(())
        self.learning_rate = Scalar(weights.flat.device)
        self.steps = 0
        self._latest: Tensor | None = None
        self._names: list[str] = []
        self._arrange({}, {})

    def follow_freezing(self) -> None:
        """Train the parameters that require a gradient now. Adam starts afresh for one that was frozen."""
        if list(map(_REQUIRES_GRAD, self._all)) != self._flags:
            self._arrange(self._since, self._moments_by_place(self._since, self._mean, self._square))

    def share_through(self, add_up: Callable[[Tensor], None] | None) -> None:
        """Set the function that sums a vector over the learners, or None for a single learner.

        With `add_up`, the step takes minibatch shares, and is captured in two parts: before the sum and after it.
        """
        name, self._add_up = self.objective.name, add_up
        what = f"The {name}'s update" if name else "The update"
        self.take = Captured(self._step if add_up is None else self._gradient, what, self._capture, is_main=not name)
        self._finish = Captured(self._descend_along, None, self._capture)

    def __call__(self, batch: Any, number: int, check_token: object = None) -> Tensor | None:
        """Take a step if minibatch `number` is due, and return the measurements of the latest step taken."""
        if not number % self.objective.every:
            self._latest = (
                self.take(batch, check_token) if self._add_up is None else self._step_with_others(batch, self._add_up)
            )
            self.steps += 1
        return self._latest

    def by_name(self, results: Sequence[Tensor]) -> dict[str, Tensor]:
        """Each measurement's `[steps]` values. The rows' `td_error` is `[steps, B]`."""
        names = self._names
        if len(results) == 1 and len(results[0]) == len(names):
            return dict(zip(names, results[0].split_with_sizes([1] * len(names)), strict=True))
        table = torch.stack(list(results), dim=1)
        errors = {"td_error": table[len(names) :].T} if len(table) > len(names) else {}
        return dict(zip(names, table[: len(names)].unbind(), strict=True)) | errors

    def state_dict(self) -> dict[str, Any]:
        moments = {"mean": self._mean.numpy(force=True), "square": self._square.numpy(force=True)}
        latest = {"latest": self._latest, "names": self._names} if self.objective.every > 1 else {}
        captures = {"capture": self.take.state_dict(), "capture after the sum": self._finish.state_dict()}
        return {"steps": self.steps, **moments, "since": dict(self._since), **captures, **latest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        since = state.get("since", dict.fromkeys(self._since, 0))
        if len(state["mean"]) != sum(self._all[place].numel() for place in since if place < len(self._all)):
            raise ConfigError("the model does not fit the checkpoint: other parameters were trained there")
        self.steps, moments = state["steps"], (torch.from_numpy(state[name]) for name in ("mean", "square"))
        self._arrange(since, self._moments_by_place(since, *moments))
        self.take.load_state_dict(state.get("capture", {}))
        self._finish.load_state_dict(state.get("capture after the sum", {}))
        if state.get("latest") is not None:
            self._latest, self._names = state["latest"].to(self._grad.device), state["names"]

    def _moments_by_place(self, places: Iterable[int], *flat: Tensor) -> dict[int, tuple[Tensor, ...]]:
        sizes = {place: self._all[place].numel() for place in places}
        return dict(zip(sizes, zip(*(it.split(list(sizes.values())) for it in flat), strict=True), strict=False))

    def _arrange(self, since: Mapping[int, int], moments: Mapping[int, tuple[Tensor, ...]]) -> None:
        """Allocate the gradient and Adam's state for the trainable parameters, keeping any known `moments`."""
        self._flags = list(map(_REQUIRES_GRAD, self._all))
        self._since = {place: since.get(place, self.steps) for place, it in enumerate(self._all) if it.requires_grad}
        """The step at which each parameter began training, by its index among the objective's parameters."""
        self._parameters, new = [self._all[place] for place in self._since], self._weights.flat.new_zeros
        self._counts = {began: new(()) + (self.steps - began) for began in self._since.values()}
        spans = [
            (span, self._counts[began])
            for began, places in itertools.groupby(self._since, self._since.__getitem__)
            for span in self._weights.spans([self._all[place] for place in places])
        ]
        sizes = [len(span) for span, _ in spans]
        self._grad, self._mean, self._square = flats = [new(sum(sizes)) for _ in range(3)]
        parts = zip(*(flat.split(sizes) for flat in flats), strict=True)
        in_model = set(self._weights.module.parameters())
        self._decaying = self._weights.spans([it for it in self._parameters if it in in_model])
        self._pieces = [(span, *part, count) for (span, count), part in zip(spans, parts, strict=False)]
        for place, own in self._moments_by_place(self._since, self._mean, self._square).items():
            for moment, known in zip(own, moments.get(place, ()), strict=False):
                moment.copy_(known)

    def _step(self, batch: Tree) -> Tensor:
        (loss, *scalars), errors = self._differentiate(batch)
        with torch.no_grad():
            norm = torch.linalg.vector_norm(self._grad)
            result = torch.stack([loss, norm, *scalars])
            result = torch.cat([result, *errors]) if errors else result
            self._descend(norm)
        return result

    def _gradient(self, batch: Tree) -> Tensor:
        scalars, errors = self._differentiate(batch)
        with torch.no_grad():
            return torch.cat([self._grad, torch.stack(scalars), *errors])

    def _step_with_others(self, share: Share, add_up: Callable[[Tensor], None]) -> Tensor:
        own, size = self.take(share.batch), len(self._grad)
        means = size + len(self._names) - 1
        whole = share.joined(own[:means], own[means:], add_up)
        result: Tensor = self._finish({"whole": whole})
        return result

    def _descend_along(self, given: Tree) -> Tensor:
        whole, size = given["whole"], len(self._grad)
        with torch.no_grad():
            self._descend(norm := torch.linalg.vector_norm(self._grad.copy_(whole[:size])))
        return torch.cat([whole[size : size + 1], norm[None], whole[size + 1 :]])

    def _differentiate(self, batch: Tree) -> tuple[list[Tensor], list[Tensor]]:
        """Fills the gradient. Gives the loss with the other scalars, and the rows' errors if priorities need them."""
        objective = self.objective
        with torch.enable_grad():
            loss, measured = objective.loss(batch, self._progress)
            is_frozen = not self._parameters or (not loss.requires_grad and len(self._parameters) < len(self._all))
            grads = () if is_frozen else torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        with torch.no_grad():
            self._weights.gather()
            torch.cat([part.reshape(-1) for part in grads], out=self._grad) if grads else self._grad.zero_()
        scalars = _scalars_in(measured)
        prefix = objective.name and f"{objective.name}_"
        self._names = [f"{prefix}loss", f"{prefix}grad_norm", *scalars]
        has_errors = len(scalars) < len(measured) and "importance" in batch
        return [loss, *scalars.values()], [measured["td_error"]] if has_errors else []

    def _descend(self, norm: Tensor) -> None:
        if self.max_grad_norm is not None:
            torch.clamp(norm / self.max_grad_norm, min=1, out=self._excess)
        for count in self._counts.values():
            count += 1
        if decay := self.objective.weight_decay:  # apart from the gradient, as in AdamW
            for span in self._decaying:
                span.mul_(1 - self.learning_rate.tensor * decay)
        for piece in self._pieces:
            self._adam(*piece)
        if self.objective.then:
            self.objective.then()

    def _adam(self, weights: Tensor, grad: Tensor, mean: Tensor, square: Tensor, count: Tensor) -> None:
        beta1, beta2, eps = self._adam_settings
        # torch.optim's own kernel. Building its Adam would import torch._dynamo, which takes two seconds.
        torch._fused_adam_(
            [weights],
            [grad],
            [mean],
            [square],
            [],
            [count],
            lr=self.learning_rate.tensor,
            beta1=beta1,
            beta2=beta2,
            weight_decay=0.0,
            eps=eps,
            amsgrad=False,
            maximize=False,
            grad_scale=None if self.max_grad_norm is None else self._excess,
        )
