"""Gives each env its own state of the global generators of `random`, numpy and torch.

The state is swapped around every call of an env. The libraries' own functions for that take 100 µs together, which is
ten steps of CartPole. Copying the generators' memory takes 1 to 2 µs.
"""

import _random
import ctypes
import random
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
from numpy.random import mtrand

_PROCESS = -1
"""The index of the generator state that all other code in the process draws from."""
_WORDS = 624
"""All three are Mersenne Twisters, with so many words of 32 bits."""
_TORCH_BYTES = 48 + 4 * _WORDS
"""The size of torch's state: its seed, position, words and two cached normal numbers."""
_NO_SPARE = None, bytes(16)
_MARK = 0x0123_4567_89AB_CDEF


def seed_globals(seed: int, with_torch: bool = True) -> None:
    # Equal seeds would give numpy and torch the same numbers.
    for_python, for_numpy, for_torch = np.random.SeedSequence(seed).generate_state(3).tolist()
    random.seed(for_python)
    np.random.seed(for_numpy)
    if with_torch:
        _live().seed_torch(for_torch)


class OwnGenerators:
    """A state for each of `count` envs. Call `seed` and `switch` in a `with` block, which restores the process's."""

    def __init__(self, count: int) -> None:
        self._live = _live()
        self._states = [self._live.read()] * (count + 1)
        self._active, self.is_entered = _PROCESS, False

    def __enter__(self) -> Self:
        live = self._live
        self._displaced = mtrand.get_bit_generator()
        if self._displaced is not live.bits:  # the program has installed another kind
            mtrand.set_bit_generator(live.bits)
        self._states[_PROCESS], self.is_entered = live.read(), True
        return self

    def __exit__(self, *_: object) -> None:
        self.switch(_PROCESS)
        self.is_entered = False
        if self._displaced is not self._live.bits:
            mtrand.set_bit_generator(self._displaced)

    def switch(self, env: int) -> None:
        """Load this env's generator state. The previous env's state is saved only if it has changed."""
        live = self._live
        position, _, _, _, spare = self._states[self._active]
        if spare or position != (live.python_position.raw, live.numpy_position.raw, live.torch_position.raw):
            self._states[self._active] = live.read()
            live.set_spare(_NO_SPARE)
        _, live.python.raw, live.numpy.raw, live.torch.raw, spare = self._states[env]
        if spare:
            live.set_spare(spare)
        self._active = env

    def position(self) -> tuple[Any, ...]:
        """A value that changes when anything draws from the generators."""
        live = self._live
        return live.python_position.raw, live.numpy_position.raw, live.torch_position.raw

    def seed(self, env: int, seed: int) -> None:
        self.switch(env)
        seed_globals(seed)
        self.keep(env)

    def keep(self, env: int) -> None:
        """Take the present state for this env's, after it was set by other means than drawing."""
        self._states[env] = self._live.read()


@contextmanager
def same_in_every_process() -> Iterator[None]:
    """Seed the global generators equally in every process, as for a table that an env's module draws on import."""
    with OwnGenerators(1) as generators:
        generators.seed(0, 0)
        yield


class _Live:
    """The generators' present state, as objects whose attribute `raw` reads and writes it.

    A `position` is a few bytes that change with every draw and every seed: the index into the words, and one word.
    """

    def __init__(self) -> None:
        self._generator: Any = vars(random)["_inst"]
        header = object.__basicsize__
        self.python = _memory(id(self._generator) + header, _random.Random.__basicsize__ - header)
        self.python_position = _memory(id(self._generator) + header, 12)
        present: Any = mtrand.get_bit_generator()
        self.bits = present if type(present) is np.random.MT19937 else np.random.MT19937(0)
        self.numpy = _memory(self.bits.ctypes.state_address, 4 * (_WORDS + 1))
        self.numpy_position = _memory(self.bits.ctypes.state_address + 4 * (_WORDS - 1), 8)
        self._normal = _spare_normal_of_numpy()
        self.torch: Any = SimpleNamespace(raw=0)
        """Until torch is imported, this holds only a seed."""
        self.torch_position: Any = self.torch
        self._torch_generator: Any = None
        if (torch := sys.modules.get("torch")) is None:
            sys.meta_path.insert(0, self)
        elif (address := _address_in_torch(torch)) is None:
            self._use_functions_of(torch.default_generator)
        else:
            self._torch_generator, self.torch = torch.default_generator, _memory(address, _TORCH_BYTES)
            self.torch_position = _memory(address, 28)

    def read(self) -> tuple[Any, ...]:
        position = self.python_position.raw, self.numpy_position.raw, self.torch_position.raw
        torch, spare = self.torch.raw, (self._generator.gauss_next, self._normal.raw)
        has_spare = spare[0] is not None or spare[1][0] or (type(torch) is bytes and _has_spare_normal(torch))
        return position, self.python.raw, self.numpy.raw, torch, spare if has_spare else None

    def set_spare(self, spare: tuple[Any, bytes]) -> None:
        """Set the cached normal numbers. They are drawn in pairs, and taking the second does not move the position."""
        self._generator.gauss_next, self._normal.raw = spare

    def seed_torch(self, seed: int) -> None:
        if self._torch_generator is None:
            self.torch.raw = seed
        else:
            self._torch_generator.manual_seed(seed)

    def find_spec(self, *_: Any) -> None:
        """An import hook that seeds torch's generator if an env imports torch in the middle of a call."""
        if self._torch_generator is None and hasattr(core := sys.modules.get("torch._C"), "default_generator"):
            seed = self.torch.raw
            self._use_functions_of(vars(core)["default_generator"])
            self.torch.raw = seed

    def _use_functions_of(self, generator: Any) -> None:
        self._torch_generator, self.torch, self.torch_position = generator, _TorchState(generator), _NeverEqual()


_live = cache(_Live)


class _TorchState:
    """Accesses torch's generator state through torch's API. It also accepts seeds from before torch was imported."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator

    @property
    def raw(self) -> Any:
        return self._generator.get_state()

    @raw.setter
    def raw(self, state: Any) -> None:
        self._generator.manual_seed(state) if type(state) is int else self._generator.set_state(state)


class _NeverEqual:
    @property
    def raw(self) -> object:
        return object()


def _has_spare_normal(torch_state: bytes) -> bool:
    """Whether torch has a cached normal number. Its state ends in a float and a double, each followed by a flag."""
    return bool(torch_state[-20] or torch_state[-8])


def _memory(address: int, size: int) -> Any:
    return (ctypes.c_char * size).from_address(address)


def _spare_normal_of_numpy() -> Any:
    """numpy draws normal numbers in pairs, and keeps the second, behind a flag, in the `RandomState`."""
    trial, marked = np.random.RandomState(0), struct.pack("Q", _MARK)
    trial.set_state((*trial.get_state()[:3], 1, *struct.unpack("d", marked)))  # type: ignore[arg-type, index]
    offset = ctypes.string_at(id(trial), type(trial).__basicsize__).index(marked)
    return _memory(id(mtrand._rand) + offset - 8, 16)


def _address_in_torch(torch: Any) -> int | None:
    """Return the address of the default generator's state, or None if a trial finds an unexpected memory layout."""
    trial = torch.Generator().manual_seed(_MARK)
    torch.randn((), generator=trial, dtype=torch.float64, device="cpu")
    state = trial.get_state().numpy().view(np.uint64)
    words, spare = state[3 : 3 + _WORDS].astype(np.uint32).tobytes(), state[4 + _WORDS].tobytes()
    offset = ctypes.string_at(trial._cdata, 256).find(struct.pack("Q", _MARK))
    found = ctypes.string_at(trial._cdata + offset, _TORCH_BYTES) if offset >= 0 else b""
    is_there = found[20:].startswith(words) and found[-16:].startswith(spare + b"\1")
    return int(torch.default_generator._cdata + offset) if is_there else None
