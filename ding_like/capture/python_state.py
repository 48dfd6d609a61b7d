"""The Python values that a recording has frozen: all that its function can reach by the names that it used.

A value is kept as it was when it was first reached. `is_untouched` then compares identities, which takes microseconds.
If that fails, two descriptions say whether anything differs that matters.
"""

import gc
import threading
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from operator import attrgetter
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from easydict import EasyDict
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from xxhash import xxh3_64_hexdigest

from ding_like.capture.probes import Probe, all_hold, probe
from ding_like.capture.python_kinds import Kind, kind_of

MOST_VALUES, MOST_ARRAY_BYTES = 20_000, 2**18
"""More would take longer to compare than a replay saves."""
_BOOKKEEPING = frozenset({"__doc__", "__module__", "__annotations__", "__dict__", "__init__", "__new__"})
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_LOWEST_ADDRESS = 2**40
_REQUIRES_GRAD, _GRAD = attrgetter("requires_grad"), attrgetter("grad")


class Mark(NamedTuple):
    label: str
    """The value's name in messages."""
    text: str
    """The same in any process."""
    identity: int
    is_data: bool = False


class Description(NamedTuple):
    marks: dict[str, Mark]
    """By the path to each value."""
    memory: dict[int, tuple[str, torch.UntypedStorage]]
    """By its address, each block of the tensors' memory, with the label of the first tensor in it."""

    def first_difference(self, other: "Description") -> str | None:
        marks = other.marks | self.marks
        return next((it.label for path, it in marks.items() if self.marks.get(path) != other.marks.get(path)), None)

    def first_moved(self, other: "Description") -> str | None:
        """Of two that do not differ, the label of a tensor that has other memory in each."""
        pairs = zip(self.memory, other.memory, strict=True)
        return next((self.memory[then][0] for then, now in pairs if then != now), None)


class _Node:
    """An object, with those of its attributes and items that have been reached."""

    __slots__ = ("attributes", "items", "kind", "namespace", "storage", "text", "value")

    def __init__(self, value: Any, kind: Kind) -> None:
        self.value, self.kind = value, kind
        self.namespace: Any = value if kind is Kind.GLOBALS else _namespace_of(value) if kind.has_attributes else None
        self.attributes: dict[str, _Node] = {}
        self.items: dict[str, _Node] | None = None
        self.text, self.storage = _text_of(value, kind), value.untyped_storage() if kind is Kind.TENSOR else None


class PythonState:
    def __init__(self, names: dict[object, set[Any]] | None = None) -> None:
        self.obstacle: str | None = None
        """Why no recording can follow these values, if that is so."""
        self._names = defaultdict(set, names or {})
        """By their scope: a type, the id of a module's globals, or None for any object."""
        self._by_scope: defaultdict[object, list[_Node]] = defaultdict(list)
        self._by_code: defaultdict[CodeType, list[tuple[_Node, str]]] = defaultdict(list)
        """Functions, and classes with the name of a method, whose code has not run so far."""
        self._nodes: dict[int, _Node] = {}
        self._roots: dict[int, _Node] = {}
        self._size, self._probes = 0, list[Probe]()

    def add_root(self, value: object, are_globals: bool = False) -> None:
        if id(value) not in self._roots:
            self._roots[id(value)] = self._reach(value, Kind.GLOBALS if are_globals else None)

    def add_name(self, name: str, scope: object = None) -> None:
        """Follow this attribute of the objects in `scope`."""
        if name not in self._names[scope] and name not in _BOOKKEEPING:
            self._names[scope].add(name)
            for node in [it for it in self._by_scope[scope] if name in it.namespace]:
                self._add_attribute(node, name)

    def add_code(self, code: CodeType) -> None:
        """Follow the methods and the closures that have this code."""
        self._names[CodeType].add(code)
        for node, name in self._by_code.pop(code, ()):
            self._follow_code(code, node, name)

    def add_keys(self, config: EasyDict) -> None:
        """Follow all of a config's keys. Until code uses it as a mapping, only those that it names count."""
        if id(config) in self._nodes and (keys := tuple(dict.keys(config))) not in self._names[dict]:
            self._names[dict].add(keys)
            for node in [
                it for it in self._nodes.values() if it.kind is Kind.CONFIG and (*dict.keys(it.value),) == keys
            ]:
                self._add_contents(node)

    def refuse(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason

    def again(self) -> "PythonState":
        """The present values under the same names."""
        fresh = PythonState(self._names)
        for node in self._roots.values():
            fresh.add_root(node.value, node.kind is Kind.GLOBALS)
        fresh._probes = fresh._probe()
        return fresh

    def is_untouched(self) -> bool:
        """For a state from `again`: whether every name still leads to the very same object."""
        return all_hold(self._probes)

    @cached_property
    def description(self) -> Description:
        marks, first_paths, memory, blocks = dict[str, Mark](), dict[int, str](), dict[int, Any](), dict[int, int]()
        pending = [(node, f"{node.kind.name} {_name_of(node)}", _name_of(node)) for node in self._roots.values()]
        for node, path, label in pending:
            if node.kind is not Kind.PLAIN and first_paths.setdefault(id(node), path) is not path:
                marks[path] = Mark(label, node.text, hash(first_paths[id(node)]), _is_data(node))
                continue
            identity = id(node.value) if node.kind.counts_by_identity else 0
            if node.kind is Kind.FUNCTION:
                identity = id(node.value.__code__)
            if node.storage is not None:
                identity = blocks.setdefault(node.storage.data_ptr(), len(blocks))
                memory.setdefault(node.storage.data_ptr(), (label, node.storage))
            marks[path] = Mark(label, node.text, identity, _is_data(node))
            if node.kind is Kind.OPAQUE:
                self.refuse(f"it uses {label}, which can change unseen")
            owner = label if node.kind is Kind.CONFIG else node.attributes and _name_of(node)
            pending += [(it, f"{path}.{key}", f"{owner}.{key}") for key, it in sorted(node.attributes.items())]
            pending += [(it, path + key, label + key * ("[" in key)) for key, it in (node.items or {}).items()]
        return Description(marks, memory)

    def _reach(self, value: Any, kind: Kind | None = None) -> _Node:
        if kind is None and (node := self._nodes.get(id(value))):
            return node
        kind = kind or kind_of(value)
        if kind is Kind.ARRAY and value.nbytes > MOST_ARRAY_BYTES:
            self.refuse(f"it uses a numpy array of over {MOST_ARRAY_BYTES:,} bytes in place of a tensor")
            kind = Kind.OPAQUE
        try:
            node = _Node(value, kind)
        except (RuntimeError, ValueError):  # a tensor without memory, such as a lazy module's
            node = _Node(value, kind := Kind.OPAQUE)
        self._nodes[-id(value) if kind is Kind.GLOBALS else id(value)] = node
        if kind is not Kind.PLAIN:
            self._add_contents(node)
        if node.namespace is not None:
            self._add_attributes(node)
        return node

    def _add_contents(self, node: _Node) -> None:
        value, kind = node.value, node.kind
        if kind is Kind.FUNCTION:
            self._follow_code(value.__code__, node, "")
        elif kind is Kind.TENSOR:
            held = {"hooks": value._backward_hooks or None, "grad": value.grad if value.is_leaf else None}
            self._add_items(node, ((name, it) for name, it in held.items() if it is not None))
        elif kind in (Kind.CLASS, Kind.LIBRARY_CLASS):
            self._add_items(node, enumerate(value.__bases__), "<{}>")
            for name, member in list(node.namespace.items()):
                if type(member) is FunctionType:
                    self._follow_code(member.__code__, node, name)
        elif kind is Kind.MAPPING or (kind is Kind.CONFIG and tuple(dict.keys(value)) in self._names[dict]):
            keys = [it for it in dict.keys(value) if kind_of(it) is not Kind.PLAIN]
            self._add_items(node, [*((key, dict.get(value, key)) for key in _keys_of(value)), *enumerate(keys)])
        elif kind is Kind.SEQUENCE:
            self._add_items(node, enumerate(value))
        elif kind is Kind.WEAK_REFERENCE:
            self._add_items(node, enumerate([value()]), "<{}>")
        elif kind is Kind.SET:
            self._add_items(node, ((it, it) for it in value))
        elif kind in (Kind.HOLDER, Kind.FIXED_HOLDER):
            self._add_items(node, enumerate(it for it in gc.get_referents(value) if it is not node.namespace), "<{}>")
        is_of_python = kind.has_attributes and kind_of(type(value)) in (Kind.CLASS, Kind.LIBRARY_CLASS)
        if is_of_python and kind is not Kind.CONFIG and type(value) not in (Tensor, torch.nn.Parameter):
            node.attributes["__class__"] = self._reach(type(value))

    def _add_attributes(self, node: _Node) -> None:
        scopes: Any = {
            Kind.GLOBALS: [id(node.value)],
            Kind.LIBRARY_MODULE: [ModuleType],
            Kind.LIBRARY_CLASS: [],
            Kind.CLASS: [None, type],
        }.get(node.kind, [None, type(node.value)])
        for scope in scopes:
            self._by_scope[scope].append(node)
            for name in self._names[scope] & node.namespace.keys():
                self._add_attribute(node, name)

    def _add_attribute(self, node: _Node, name: str) -> None:
        if name not in node.attributes:
            node.attributes[name] = self._reach(node.namespace[name])

    def _add_items(self, node: _Node, items: Iterable[tuple[Any, Any]], form: str = "[{!r}]") -> None:
        node.items = {}
        for place, (key, value) in enumerate(items):
            self._size += 1
            if self._size > MOST_VALUES:
                self.refuse(f"it uses more than {MOST_VALUES:,} Python values")
                return
            label = form.format(key) if kind_of(key) is Kind.PLAIN else f"<key {place}>"
            node.items[label + f"<{place}>" * (label in node.items)] = self._reach(value)

    def _follow_code(self, code: CodeType, node: _Node, method: str) -> None:
        if code not in self._names[CodeType]:
            self._by_code[code].append((node, method))
        elif method:
            self._add_attribute(node, method)
        else:
            function = node.value
            defaults = {"defaults": function.__defaults__, "keyword defaults": function.__kwdefaults__}
            cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
            self._add_items(node, [*cells, *(it for it in defaults.items() if it[1])], "[{}]")

    def _probe(self) -> list[Probe]:
        """Read all that can change."""
        nodes = list(self._nodes.values())
        # Any new hook shows in `RemovableHandle.next_id`.
        no_hooks = {it for node in nodes for name, it in node.attributes.items() if name in _HOOKS and not it.items}
        dicts = {it: _dict_behind(it.namespace) for it in nodes if it.namespace is not None}
        named = [
            (own, name)
            for it, own in dicts.items()
            for name, to in it.attributes.items()
            if name in own and to not in no_hooks
        ]
        whole = [it for it in nodes if it.items is not None and it.kind.can_change_items]
        whole = [it for it in whole if not isinstance(it.value, tuple | frozenset) and it not in no_hooks]
        instances, tensors, arrays = (
            [it.value for it in nodes if it.kind is kind] for kind in (Kind.INSTANCE, Kind.TENSOR, Kind.ARRAY)
        )
        return [
            probe(dict.get, (namespace for namespace, _ in named), (name for _, name in named)),
            probe(gc.get_referents, (it.value for it in whole if it.items or it.kind is Kind.HOLDER)),
            probe(list, (it.value for it in whole if it.items and isinstance(it.value, dict))),
            probe(len, (it.value for it in whole if it.kind is not Kind.HOLDER)),
            probe(len, (own for it, own in dicts.items() if it.kind.can_gain_attributes)),
            probe(getattr, [RemovableHandle], ["next_id"]),
            probe(type, instances),
            probe(Tensor.data_ptr, tensors),
            probe(_REQUIRES_GRAD, tensors),
            probe(_GRAD, (it for it in tensors if it.requires_grad and it.is_leaf)),
            probe(_digest_of, arrays),
        ]


def _namespace_of(value: object) -> Any:
    return vars(value) if type(value).__dictoffset__ or isinstance(value, threading.local) else None


def _dict_behind(namespace: Any) -> dict[str, Any]:
    """A class shows only a view of its namespace."""
    return namespace if isinstance(namespace, dict) else gc.get_referents(namespace)[0]


def _keys_of(mapping: dict[Any, Any]) -> Iterable[Any]:
    return dict.keys(mapping) if isinstance(mapping, EasyDict) else mapping  # an OrderedDict has an order of its own


def _text_of(value: Any, kind: Kind) -> str:
    if kind is Kind.PLAIN:
        return repr(value)
    if kind is Kind.ARRAY:
        return _digest_of(value)
    if kind is Kind.TENSOR:
        layout = value.shape, value.stride(), value.storage_offset(), value.untyped_storage().nbytes()
        return f"{value.dtype} {value.device} {layout} {value.requires_grad}"
    if kind is Kind.FUNCTION:
        return f"{value.__code__.co_qualname} {value.__code__.co_firstlineno}"
    return value.__name__ if type(value) is BuiltinFunctionType else type(value).__name__


def _is_data(node: _Node) -> bool:
    """Whether another process that runs the same program has the same value here."""
    is_address = type(node.value) is int and node.value >= _LOWEST_ADDRESS
    return node.kind in (Kind.PLAIN, Kind.ARRAY, Kind.TENSOR, Kind.FUNCTION, Kind.STATELESS) and not is_address


def _digest_of(array: np.ndarray) -> str:
    return f"{array.dtype} {array.shape} {xxh3_64_hexdigest(array.tobytes())}"


def _name_of(node: _Node) -> str:
    if node.kind is Kind.GLOBALS:
        return str(node.value.get("__name__"))
    return str((node.value if isinstance(node.value, type | ModuleType | FunctionType) else type(node.value)).__name__)
