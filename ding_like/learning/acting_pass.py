"""One forward pass of an actor's model, from arrays to arrays: replayed where that is possible, and else eager."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from ding_like.capture import library
from ding_like.capture.recording import Recording
from ding_like.data.batches import to_device
from ding_like.learning.algorithm import Algorithm
from ding_like.learning.device import seeded
from ding_like.model.layers import Array
from ding_like.system.threads import torch_threads
from ding_like.values.tree import Tree, map_leaves

Result = tuple[Tree, Tree]
"""The model's outputs, and its next state."""
_MOST_LAYOUTS = 16
"""A run has a few. A server that acts on batches of any size runs further ones eagerly."""
_CPU = torch.device("cpu")


class ActingPass:
    """Takes the observation's leaves, and for a recurrent model then those of the state, and `first`.

    A replay rounds otherwise than an eager pass, so the choice between them must not depend on a process's past.
    Every pass is replayed, the first too, until a Python value that the model reads differs from when this was built.
    """

    def __init__(self, policy: Algorithm, model: nn.Module, why_not: str | None) -> None:
        self.why_not, self._device = why_not, next(model.parameters()).device
        """Why it runs eagerly."""
        self._model, self._memory, self._shapes = model, policy.memory, dict(policy.outputs)
        self._spaces = spaces = policy.spaces
        self._free: dict[object, list[_Replay] | None] = {}
        """By layout, the replays that no thread is using, or None if it cannot be replayed."""
        self._had_effect: object = None
        """The layout whose recording changed a Python value, as when it fills a cache. It gets one more try."""
        if not why_not:
            arrays = spaces.listed(spaces.empty_observations(1))
            if self._memory:
                arrays += [*(it.numpy() for it in self._memory.initial(model, 1).values()), np.ones(1, bool)]
            for _ in range(2):  # the first call in a process may fill a cache
                with _acting(0):
                    self._as_built = Recording(self._run, _as_tensors(arrays), library.load_if_built, can_undo=True)
                    self._as_built.undo()
                self.why_not = self._as_built.obstacle or self._as_built.effect
                if not self.why_not:
                    break

    def __call__(self, arrays: list[Array], seed: int, without: tuple[str, ...] = ()) -> Result:
        """`seed` is for the numbers that the model draws. A replay does not compute the outputs named in `without`."""
        if not self.why_not:
            free = self._free.get(layout := (without, *[(it.shape, it.dtype) for it in arrays]))
            try:
                replay = free.pop() if free else None
            except IndexError:  # another thread was quicker
                replay = None
            if changed := (replay.recording if replay else self._as_built).find_change():
                self.why_not = f"{changed} has changed"
            elif replay and free is not None:
                result = replay(arrays, seed)
                free.append(replay)
                return result
            elif free is not None or (layout not in self._free and len(self._free) < _MOST_LAYOUTS):
                return self._record(layout, arrays, seed, without)
        with _acting(seed, self._device):
            return map_leaves(_as_array, self._run(to_device(_as_tensors(arrays), self._device), without))

    def _record(self, layout: object, arrays: list[Array], seed: int, without: tuple[str, ...]) -> Result:
        with _acting(seed):
            recording = Recording(
                partial(self._run, without=without), _as_tensors(arrays), library.load_if_built, can_undo=True
            )
            if recording.obstacle or (recording.effect and layout == self._had_effect):
                self._free[layout] = None
            else:
                recording.redo_as_replay()
                self._had_effect = recording.effect and layout
            result: Result = map_leaves(_as_array, recording.first_result())
        if not (recording.obstacle or recording.effect) and (free := self._free.setdefault(layout, [])) is not None:
            free.append(_Replay(recording))
        return result

    def _run(self, inputs: Tree, without: tuple[str, ...] = ()) -> Result:
        tensors, count, state = list(inputs.values()), len(self._spaces.leaves), dict[str, Any]()
        obs = self._spaces.nested(tensors[:count])
        if self._memory is None:
            out = self._model(obs)
        else:
            out, state = self._memory.unroll(self._model, obs, _numbered(tensors[count:-1]), tensors[-1][None])
        shapes = {name: shape for name, shape in self._shapes.items() if name not in without}
        # One `log_std` may serve the whole batch.
        return {name: out[name].expand(len(tensors[0]), *shape) for name, shape in shapes.items()}, state


class _Replay:
    """Replays a recording without a call of torch, unless its tape has one."""

    def __init__(self, recording: Recording) -> None:
        assert recording.tape is not None
        self.recording, self._tape = recording, recording.tape
        self._inputs = [column.numpy() for column in recording.inputs.columns]
        self._out, self._state = map_leaves(torch.Tensor.numpy, recording.output)

    def __call__(self, arrays: list[Array], seed: int) -> Result:
        for target, source in zip(self._inputs, arrays, strict=True):
            target[...] = source
        if self._tape.left_to_torch:
            with _acting(seed):
                self._tape.replay()
        else:
            self._tape.replay()
        state = {name: it.copy() for name, it in self._state.items()} if self._state else {}
        return {name: it.copy() for name, it in self._out.items()}, state


@contextmanager
def _acting(seed: int, device: torch.device = _CPU) -> Iterator[None]:
    with seeded(seed, device), torch.inference_mode(False), torch.no_grad(), torch_threads(1):
        yield


def _as_tensors(arrays: list[Array]) -> Tree:
    """Copies, so that the model neither changes the envs' arrays nor sees them at another alignment."""
    return _numbered([torch.from_numpy(it).clone() for it in arrays])


def _numbered(values: list[Any]) -> Tree:
    return {str(place): it for place, it in enumerate(values)}


def _as_array(tensor: torch.Tensor) -> Array:
    array: Array = tensor.numpy(force=True).copy()
    return array
