"""Gives each env its own state of the global generators of `random`, numpy and torch.

The state is swapped around every call of an env. The libraries' own functions for that take 100 µs together, which is
ten steps of CartPole. Copying the generators' memory takes 0.5 µs.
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
"""The place of the state that all other code in the process draws from."""
_WORDS = 624
"""All three are Mersenne Twisters, with so many words of 32 bits."""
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
        self._active = _PROCESS

    def __enter__(self) -> Self:
        self._displaced = mtrand.get_bit_generator()
        if self._displaced is not self._live.bits:  # the program has installed another kind
            mtrand.set_bit_generator(self._live.bits)
        return self

    def __exit__(self, *_: object) -> None:
        self.switch(_PROCESS)
        if self._displaced is not self._live.bits:
            mtrand.set_bit_generator(self._displaced)

    def switch(self, env: int) -> None:
        """From now on the generators are this env's. `read` is written out, since this runs in every step."""
        live, states = self._live, self._states
        python, numpy, normal, torch, generator = live.python, live.numpy, live.normal, live.torch, live.generator
        states[self._active] = python.raw, generator.gauss_next, numpy.raw, normal.raw, torch.raw
        python.raw, generator.gauss_next, numpy.raw, normal.raw, torch.raw = states[env]
        self._active = env

    def seed(self, env: int, seed: int) -> None:
        self.switch(env)
        seed_globals(seed)


@contextmanager
def same_in_every_process() -> Iterator[None]:
    """What is drawn meanwhile, such as a table that an env's module makes as it is imported."""
    with OwnGenerators(1) as generators:
        generators.seed(0, 0)
        yield


class _Live:
    """The generators' present state, as objects whose attribute `raw` reads and writes it."""

    def __init__(self) -> None:
        self.generator: Any = vars(random)["_inst"]
        header = object.__basicsize__
        self.python = _memory(id(self.generator) + header, _random.Random.__basicsize__ - header)
        present: Any = mtrand.get_bit_generator()
        self.bits = present if type(present) is np.random.MT19937 else np.random.MT19937(0)
        self.numpy = _memory(self.bits.ctypes.state_address, 4 * (_WORDS + 1))
        self.normal = _spare_normal_of_numpy()
        self.torch: Any = SimpleNamespace(raw=0)
        """Until torch is imported it holds a seed."""
        if torch := sys.modules.get("torch"):
            self._torch_generator = torch.default_generator
            self.torch = _memory_of_torch(torch) or _TorchState(torch.default_generator)
        else:
            self._torch_generator = None
            sys.meta_path.insert(0, self)

    def read(self) -> tuple[Any, ...]:
        return self.python.raw, self.generator.gauss_next, self.numpy.raw, self.normal.raw, self.torch.raw

    def seed_torch(self, seed: int) -> None:
        if self._torch_generator is None:
            self.torch.raw = seed
        else:
            self._torch_generator.manual_seed(seed)

    def find_spec(self, *_: Any) -> None:
        """Python calls it for each import, so an env that imports torch in the middle of a call finds it seeded."""
        if self._torch_generator is None and hasattr(core := sys.modules.get("torch._C"), "default_generator"):
            self._torch_generator = vars(core)["default_generator"]
            seed, self.torch = self.torch.raw, _TorchState(self._torch_generator)
            self.torch.raw = seed


_live = cache(_Live)


class _TorchState:
    """Through torch's own functions. It also takes the seeds from before torch was imported."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator

    @property
    def raw(self) -> Any:
        return self._generator.get_state()

    @raw.setter
    def raw(self, state: Any) -> None:
        self._generator.manual_seed(state) if type(state) is int else self._generator.set_state(state)


def _memory(address: int, size: int) -> Any:
    return (ctypes.c_char * size).from_address(address)


def _spare_normal_of_numpy() -> Any:
    """numpy draws normal numbers in pairs, and keeps the second, behind a flag, in the `RandomState`."""
    trial, marked = np.random.RandomState(0), struct.pack("Q", _MARK)
    trial.set_state((*trial.get_state()[:3], 1, *struct.unpack("d", marked)))  # type: ignore[arg-type, index]
    offset = ctypes.string_at(id(trial), type(trial).__basicsize__).index(marked)
    return _memory(id(mtrand._rand) + offset - 8, 16)


def _memory_of_torch(torch: Any) -> Any:
    """Its seed, position, words and two spare normal numbers. None unless a trial finds them where expected."""
    trial = torch.Generator().manual_seed(_MARK)
    torch.randn((), generator=trial, dtype=torch.float64, device="cpu")
    state = trial.get_state().numpy().view(np.uint64)
    words, spare = state[3 : 3 + _WORDS].astype(np.uint32).tobytes(), state[4 + _WORDS].tobytes()
    offset, size = ctypes.string_at(trial._cdata, 256).find(struct.pack("Q", _MARK)), 48 + len(words)
    found = ctypes.string_at(trial._cdata + offset, size) if offset >= 0 else b""
    is_there = found[20:].startswith(words) and found[-16:].startswith(spare)
    return _memory(torch.default_generator._cdata + offset, size) if is_there else None
