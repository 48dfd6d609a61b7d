"""A module's parameters as views of one flat buffer, so that a step, a copy or a snapshot is one operation."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from ding_like.errors import ConfigError, PipelineError
from ding_like.values.tensors import as_array


class FlatWeights:
    """A module whose parameters are views of one tensor, `flat`."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.parameters = named = dict(module.named_parameters())
        for name, parameter in named.items():
            if parameter.dtype != torch.float32:
                raise ConfigError(f"the model's parameter {name} is {parameter.dtype}, but must be float32")
        if not any(parameter.requires_grad for parameter in named.values()):
            raise ConfigError("the model has no parameter to train")
        ordered = list(named.items())
        self.flat = torch.cat([parameter.detach().reshape(-1) for _, parameter in ordered])
        self._places, start = {}, 0
        for name, parameter in ordered:
            self._places[name] = (slice(start, start + parameter.numel()), tuple(parameter.shape))
            parameter.data = self.flat[self._places[name][0]].view(parameter.shape)
            start += parameter.numel()
        self._homes = [
            (module.get_submodule(owner)._parameters, key, parameter, parameter.data)
            for name, parameter in ordered
            for owner, _, key in [name.rpartition(".")]
        ]
        self._has_buffers = any(True for _ in module.buffers())
        self._parts: list[tuple[str, nn.Module]] = []
        self._children: list[Any] = []
        self._children_then: list[Any] = []
        self._checked: object = None
        self._addresses = [home.data_ptr() for *_, home in self._homes]
        self._array = as_array(self.flat) if self.flat.is_cpu else None

    def __reduce__(self) -> tuple[Any, ...]:
        """Rebuild from the module when copied. Views that are copied separately would no longer share a buffer."""
        return FlatWeights, (self.module,)

    def gather(self) -> None:
        """Move parameters back into the flat buffer after `weight.data = ...` or cuDNN's RNNs have moved them out."""
        for (owner, key, parameter, home), address in zip(self._homes, self._addresses, strict=True):
            if owner.get(key) is not parameter:
                raise PipelineError(
                    f"the model's parameter {key!r} was replaced, so the new one would never be trained. "
                    "Change it in place instead, under torch.no_grad()."
                )
            if parameter.data_ptr() != address:
                if home.data_ptr() != address:
                    raise PipelineError("the model's memory was moved. Call share_memory() before task.run().")
                parameter.data = home.copy_(parameter.data)

    def check_parts(self) -> None:
        """Raise if a layer with parameters has been added or replaced."""
        if self._checked is (parts := self.parts()):
            return
        if {id(it) for it in self.module.parameters()} != {id(parameter) for _, _, parameter, _ in self._homes}:
            raise PipelineError(
                "a layer of the model was replaced or added, so it would never be trained or saved. "
                "Change its weights in place instead, under torch.no_grad()."
            )
        self._checked = parts

    def parts(self) -> list[tuple[str, nn.Module]]:
        """Each submodule with its prefix. It is the same list until one is added or replaced."""
        if not self._parts or self._children != self._children_then:
            self._parts = [(name and f"{name}.", it) for name, it in self.module.named_modules()]
            self._children = [part._modules for _, part in self._parts]
            self._children_then = list(map(dict, self._children))
        return self._parts

    def dump(self) -> dict[str, Any]:
        """A copy on the host."""
        self.gather()
        return {
            "flat": _on_host(self.flat) if self._array is None else self._array.copy(),
            "buffers": {name: _on_host(buffer) for name, buffer in self.buffers()},
        }

    def load(self, dumped: dict[str, Any]) -> None:
        """Load a `dump`. Call `gather` first if the module's `forward` has run."""
        flat: Any = self.flat if self._array is None else self._array
        if dumped["flat"].shape != flat.shape:
            raise ConfigError("the learner's model and this one differ in size. Build the same model on every node.")
        flat[:] = torch.from_numpy(dumped["flat"]) if self._array is None else dumped["flat"]
        for name, buffer in self.buffers():
            buffer.copy_(torch.from_numpy(dumped["buffers"][name]))

    def load_named(self, named: Mapping[str, NDArray[Any]]) -> None:
        """Load weights in the form that `by_name` returns."""
        self.gather()
        own = {name: self.flat[place].view(shape) for name, (place, shape) in self._places.items()} | dict(
            self.buffers()
        )
        for name in {**own, **named}:
            ours, theirs = (list(side[name].shape) if name in side else "missing" for side in (own, named))
            if ours != theirs:
                raise ConfigError(f"the model does not fit the checkpoint: {name} is {ours} here, and {theirs} there")
        for name, tensor in own.items():
            tensor.copy_(torch.from_numpy(named[name]))

    def spans(self, parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Return flat views that cover `parameters` in order, merging neighbours.

        A parameter outside the module gets its own view.
        """
        places: dict[torch.Tensor, slice] = {
            parameter: self._places[name][0] for name, parameter in self.module.named_parameters()
        }
        pieces: list[slice | torch.Tensor] = []
        for parameter in parameters:
            if (place := places.get(parameter)) is None:
                pieces.append(parameter.detach().view(-1))
            elif pieces and isinstance(last := pieces[-1], slice) and last.stop == place.start:
                pieces[-1] = slice(last.start, place.stop)
            else:
                pieces.append(place)
        return [self.flat[piece] if isinstance(piece, slice) else piece for piece in pieces]

    def move_towards(self, other: "FlatWeights", share: float) -> None:
        """Move the parameters by the fraction `share` towards `other`'s, and copy its buffers."""
        self.flat.copy_(other.flat) if share == 1 else self.flat.lerp_(other.flat, share)
        for (_, own), (_, theirs) in zip(self.buffers(), other.buffers(), strict=True):
            own.copy_(theirs)

    def by_name(self, dumped: dict[str, Any]) -> dict[str, NDArray[Any]]:
        """What `dump()` gave, under the names of the module's parameters and buffers."""
        parameters = {name: dumped["flat"][place].reshape(shape) for name, (place, shape) in self._places.items()}
        return {**parameters, **dumped["buffers"]}

    def buffers(self) -> list[tuple[str, torch.Tensor]]:
        """What `named_buffers` gives, which is too slow for every iteration. A module may replace its buffers."""
        if not self._has_buffers:
            return []
        found: dict[int, tuple[str, torch.Tensor]] = {}
        for prefix, part in self.parts():
            for key, buffer in part._buffers.items():
                if buffer is not None:
                    found.setdefault(id(buffer), (prefix + key, buffer))
        return list(found.values())


def named_arrays(module: nn.Module) -> dict[str, NDArray[Any]]:
    return {name: as_array(it) for name, it in (*module.named_parameters(), *module.named_buffers())}


def _on_host(tensor: torch.Tensor) -> NDArray[Any]:
    array: NDArray[Any] = as_array(tensor)
    return array.copy() if tensor.is_cpu else array


def sha256(named: dict[str, NDArray[Any]]) -> str:
    digest = hashlib.sha256()
    for name in sorted(named):
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(named[name]).tobytes())
    return digest.hexdigest()
