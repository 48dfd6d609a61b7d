"""Sorts Python values by the ways in which they can change."""

import functools
import operator
import re
import sys
import threading
import types
import weakref
from collections import deque
from enum import Enum, auto
from typing import Any, cast

import numpy as np
import torch
from easydict import EasyDict


class Kind(Enum):
    PLAIN = auto()
    """A number, a text or the like."""
    TENSOR = auto()
    ARRAY = auto()
    INSTANCE = auto()
    """An object whose state is in its attributes."""
    CONFIG = auto()
    MAPPING = auto()
    SEQUENCE = auto()
    SET = auto()
    HOLDER = auto()
    """Its state is the objects that it refers to, as for a closure's cell, or an object with slots."""
    FIXED_HOLDER = auto()
    """The same, but it always refers to the same objects, as a bound method does."""
    WEAK_REFERENCE = auto()
    FUNCTION = auto()
    CLASS = auto()
    MODULE = auto()
    LIBRARY_CLASS = auto()
    """A class of torch or the like. Only those of its methods that have run are followed."""
    LIBRARY_MODULE = auto()
    GLOBALS = auto()
    STATELESS = auto()
    """Written in C, with results that follow from its arguments."""
    OPAQUE = auto()
    """Written in C, with a state or effects that Python cannot see: a random generator, a clock, a file."""

    @functools.cached_property
    def has_attributes(self) -> bool:
        return self.name not in ("PLAIN", "ARRAY", "GLOBALS", "STATELESS", "OPAQUE")

    @functools.cached_property
    def can_change_items(self) -> bool:
        return self.name in ("CONFIG", "MAPPING", "SEQUENCE", "SET", "HOLDER")

    @functools.cached_property
    def can_gain_attributes(self) -> bool:
        return self.name in ("INSTANCE", "CONFIG", "CLASS", "MODULE", "GLOBALS", "HOLDER", "TENSOR")

    @functools.cached_property
    def counts_by_identity(self) -> bool:
        """False if an equal object may take its place. A recording may share an array's memory."""
        return self.name in ("ARRAY", "CLASS", "MODULE", "LIBRARY_CLASS", "LIBRARY_MODULE", "STATELESS", "OPAQUE")


_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, np.generic, np.dtype)
_BY_BASE: dict[Kind, tuple[type, ...]] = {
    Kind.PLAIN: (*_PLAIN, torch.dtype, torch.device, torch.Size),
    Kind.TENSOR: (torch.Tensor,),
    Kind.ARRAY: (np.ndarray,),
    Kind.MAPPING: (dict,),
    Kind.SEQUENCE: (list, tuple, deque),
    Kind.SET: (set, frozenset),
    Kind.HOLDER: (types.CellType, functools._lru_cache_wrapper),
    Kind.FIXED_HOLDER: (
        *(types.MethodType, types.MethodWrapperType, types.MappingProxyType, type({}.keys()), type({}.values())),
        *(functools.partial, property, classmethod, staticmethod, operator.itemgetter),
    ),
    Kind.WEAK_REFERENCE: (weakref.ref,),
    Kind.FUNCTION: (types.FunctionType,),
    Kind.MODULE: (types.ModuleType,),
    Kind.STATELESS: (
        *(types.MemberDescriptorType, types.GetSetDescriptorType, types.MethodDescriptorType, types.EllipsisType),
        *(types.WrapperDescriptorType, types.GenericAlias, types.UnionType, types.NotImplementedType, re.Pattern),
        type(functools._CacheInfo.hits),  # a named tuple's field
    ),
}
_LIBRARIES = re.compile(
    r"_?(abc|builtins|c?math|collections|contextlib|copy|copyreg|dataclasses|easydict|enum|functools|itertools|operator|typing"
    r"|types|warnings|weakref|collections_abc|pybind11_builtins|frozen_importlib|importlib|torch|numpy(?!\.random))(\..*)?$"
)
_IMMUTABLE, _ON_HEAP = 1 << 8, 1 << 9
"""Flags of a type. A class that is written in Python has only the second."""


def kind_of(value: Any) -> Kind:
    kind = Kind.STATELESS if value is sys.modules else _kind_of_instances(cast(Any, type(value)))
    if kind is Kind.CLASS:
        return _kind_of_class(value)
    if kind is Kind.MODULE and is_library(vars(value).get("__name__")):
        return Kind.LIBRARY_MODULE
    if type(value) is types.BuiltinFunctionType:
        if not isinstance(value.__self__, types.ModuleType | types.NoneType) and value.__module__ is None:
            return Kind.FIXED_HOLDER
        is_trusted = is_library(value.__module__) and value.__name__ not in ("print", "open", "getattr")
        return Kind.STATELESS if is_trusted else Kind.OPAQUE
    if kind is Kind.TENSOR and value.layout is not torch.strided:
        return Kind.OPAQUE
    return Kind.OPAQUE if kind is Kind.ARRAY and value.dtype.hasobject else kind


@functools.lru_cache(maxsize=4096)
def _kind_of_class(kind: type) -> Kind:
    natives = list(filter(_is_native, kind.__mro__))
    if not all(is_library(it.__module__) or it is threading.local for it in natives):
        return Kind.OPAQUE
    return Kind.STATELESS if natives[0] is kind else Kind.LIBRARY_CLASS if is_library(kind.__module__) else Kind.CLASS


@functools.lru_cache(maxsize=4096)
def _kind_of_instances(kind: type) -> Kind:
    if issubclass(kind, type):
        return Kind.CLASS
    if issubclass(kind, EasyDict):
        return Kind.CONFIG
    if found := next((it for it, bases in _BY_BASE.items() if issubclass(kind, bases)), None):
        return found
    native = next(it for it in kind.__mro__ if _is_native(it))
    if native in (object, types.SimpleNamespace, threading.local):
        return Kind.HOLDER if any(vars(it).get("__slots__") for it in kind.__mro__) else Kind.INSTANCE
    if native.__name__ == "_lru_list_elem":  # its cache refers to the key and the result too
        return Kind.STATELESS
    is_stateless = kind.__module__.startswith(("torch", "numpy", "typing", "_abc")) and "Script" not in kind.__name__
    return Kind.STATELESS if is_stateless and is_library(kind.__module__) else Kind.OPAQUE


def _is_native(kind: type) -> bool:
    has_own_memory = isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
    return has_own_memory or kind.__flags__ & (_IMMUTABLE | _ON_HEAP) != _ON_HEAP


@functools.lru_cache(maxsize=4096)
def is_library(module: str | None) -> bool:
    """Whether the module's code is trusted to depend on its arguments alone, so that its globals need no watching."""
    return bool(_LIBRARIES.match(module or ""))
