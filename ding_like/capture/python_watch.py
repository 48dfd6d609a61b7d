"""Notes the names that a call's Python code uses, line by line, as a debugger would."""

import builtins
import dis
import gc
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.util import resolve_name
from threading import RLock, get_ident
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from easydict import EasyDict
from torch.nn.modules import module as torch_modules

from ding_like.capture import trace
from ding_like.capture.python_kinds import is_library
from ding_like.capture.python_state import PythonState

_GLOBAL_HOOKS = [it for name, it in vars(torch_modules).items() if name.startswith("_global_") and isinstance(it, dict)]
_ONE_AT_A_TIME = RLock()
_WITH_EFFECTS = frozenset({"print", "open", "input", "breakpoint", "eval", "exec"})
_WITH_CONSTANT_GLOBALS = tuple(f"ding_like.{it}." for it in ("envs", "learning", "model", "values"))
"""Like torch, these serve every algorithm. Their globals would be half of all the values to check."""
_RESEEDING = frozenset({"manual_seed", "set_rng_state"})
_BY_ANY_NAME = frozenset(
    {"vars", "globals", "dir", "attrgetter", "methodcaller", "__dict__", "__getattribute__", "case ...()"}
)
"""These read attributes that the code does not name. The libraries use them only with names that they spell out."""
_BY_NAME = [
    *((builtins, it) for it in ("getattr", "hasattr", "setattr", "delattr")),
    *((EasyDict, it) for it in ("__getitem__", "__contains__", "get")),
]
"""These take the name as an argument. A config's keys are its attributes."""
_OF_ALL_KEYS = ("__iter__", "__len__", "__eq__", "__ne__", "keys", "values", "items", "copy")


class _Line(NamedTuple):
    globals: list[str]
    attributes: list[str]
    """Of objects whose type the code does not show."""
    of_parameters: list[tuple[str, str]]
    """As in `self.weight`: a parameter that the code never assigns, and its attribute."""
    of_globals: list[tuple[str, str]]
    imports: list[str]


@contextmanager
def watching(function: object) -> Iterator[PythonState]:
    """Gives the values that the block can have read, each as it was before the block first used its name."""
    state, previous = PythonState(), sys.gettrace()
    with torch._C.DisableTorchFunction():
        state.add_name("__call__", type)
        state.add_root(function)
        state.add_root(_GLOBAL_HOOKS)
    with _ONE_AT_A_TIME, ExitStack() as restore:
        for owner, name in _BY_NAME:
            _announce(owner, name, lambda it, attribute, *rest: _add_typed(state, type(it), attribute), restore)
        for name in _OF_ALL_KEYS:
            _announce(EasyDict, name, lambda mapping, *rest: state.add_keys(mapping), restore)
        restore.enter_context(torch.autograd.set_multithreading_enabled(False))  # a GPU's backward pass has a thread
        if gc.isenabled():  # its callbacks would run, and be watched, at moments that differ between processes
            gc.disable()
            restore.callback(gc.enable)
        restore.callback(sys.settrace, previous)
        sys.settrace(_Tracer(state).on_call)
        yield state


def _announce(owner: Any, name: str, listener: Callable[..., None], restore: ExitStack) -> None:
    """Until `restore` closes, this thread's calls of a built-in function go to `listener` first."""
    original, thread = getattr(owner, name), get_ident()

    def announced(*args: Any, **kwargs: Any) -> Any:
        if get_ident() == thread and sys._getframe(1).f_trace and (tracer := sys.gettrace()):
            sys.settrace(None)
            try:
                with torch._C.DisableTorchFunction():
                    listener(*args)
            finally:
                sys.settrace(tracer)
        return original(*args, **kwargs)

    restore.callback(setattr, owner, name, original) if name in vars(owner) else restore.callback(delattr, owner, name)
    setattr(owner, name, announced)


class _Tracer:
    def __init__(self, state: PythonState) -> None:
        self._state = state
        self._done: defaultdict[object, set[int]] = defaultdict(set)
        """The lines that have run, for each code and the types of its parameters."""
        self._is_paused = False

    def on_call(self, frame: FrameType, event: str, arg: object) -> Any:
        code = frame.f_code
        if self._is_paused:
            return None
        is_operation = code is trace.Trace.__torch_dispatch__.__code__  # a replay calls the same one
        if code.co_filename in (__file__, trace.__file__) and not is_operation:
            return None
        variables = {} if is_operation else frame.f_locals
        is_signal_handler = any(it is frame.f_back for it in variables.values())
        if is_operation or is_signal_handler or code.co_filename.startswith("<frozen importlib"):
            self._is_paused, frame.f_trace_lines = True, False
            return self._until_return
        lines, parameters = _lines_of(code)
        types = {name: type(variables.get(name)) for name in parameters}
        done = self._done[(code, id(frame.f_globals), *types.values())]

        def on_line(frame: FrameType, event: str, arg: object) -> Any:
            if frame.f_lineno not in done:
                done.add(frame.f_lineno)
                with torch._C.DisableTorchFunction():
                    self._state.add_code(code)
                    self._state.add_name(code.co_name, type)  # nothing names a method such as `__getitem__`
                    if line := lines.get(frame.f_lineno):
                        self._add(line, frame, types)
            return on_line

        return on_line

    def _until_return(self, frame: FrameType, event: str, arg: object) -> Any:
        self._is_paused = event != "return"
        return self._until_return

    def _add(self, line: _Line, frame: FrameType, types: dict[str, type]) -> None:
        state, code, namespace = self._state, frame.f_code, frame.f_globals
        names = [*line.globals, *line.attributes, *(name for _, name in (*line.of_parameters, *line.of_globals))]
        refused = _WITH_EFFECTS.intersection(line.globals).difference(namespace) | _RESEEDING.intersection(names)
        if not is_library(namespace.get("__name__")):
            refused |= _BY_ANY_NAME.intersection(names)
            if not str(namespace.get("__name__")).startswith(_WITH_CONSTANT_GLOBALS):
                self._add_globals(line, namespace)
        elif _BY_ANY_NAME.intersection(names):
            for constant in code.co_consts:
                if isinstance(constant, str):
                    state.add_name(constant)
        if refused:
            state.refuse(f"{code.co_qualname} uses `{min(refused)}`")
        for name in line.attributes:
            state.add_name(name)
        for parameter, name in line.of_parameters:
            _add_typed(state, types[parameter], name)

    def _add_globals(self, line: _Line, namespace: dict[str, Any]) -> None:
        state = self._state
        for name in line.globals:
            state.add_root(namespace, are_globals=True)
            state.add_name(name, id(namespace))
        for owner, name in line.of_globals:
            _add_typed(state, type(namespace.get(owner)), name)
        for name in (resolve_name(it, namespace.get("__package__")) for it in line.imports):
            for module in (name, name.partition(".")[0]):
                state.add_root(sys.modules[module]) if module in sys.modules else state.refuse(f"it imports {module}")


def _add_typed(state: PythonState, kind: type, name: str) -> None:
    """An instance's attribute may be its class's."""
    state.add_name(name, kind)
    state.add_name(name, type)


@cache
def _lines_of(code: CodeType) -> tuple[dict[int, _Line], set[str]]:
    """What each line names, and the parameters that occur in `of_parameters`."""
    steps = [it for it in dis.get_instructions(code) if it.opname != "EXTENDED_ARG" or it.is_jump_target]
    stored = [it.argval for it in steps if "STORE_FAST" in it.opname]
    constant = set(code.co_varnames[: code.co_argcount]).difference(*([it] if type(it) is str else it for it in stored))
    lines = defaultdict[int, _Line](lambda: _Line([], [], [], [], []))
    for place, step in enumerate(steps):
        if step.opname == "MATCH_CLASS" and step.positions:
            lines[step.positions.lineno or code.co_firstlineno].attributes.append("case ...()")
        elif step.opcode in dis.hasname and step.positions:
            line, before = lines[step.positions.lineno or code.co_firstlineno], steps[place - 1]
            if step.opname == "IMPORT_NAME":
                line.imports.append("." * steps[place - 2].argval + step.argval)
            elif "GLOBAL" in step.opname or "NAME" in step.opname:
                line.globals.append(step.argval)
            elif before.opname == "LOAD_FAST" and before.argval in constant and not _owner_is_unknown(step):
                line.of_parameters.append((before.argval, step.argval))
            elif before.opname == "LOAD_GLOBAL" and not _owner_is_unknown(step):
                line.of_globals.append((before.argval, step.argval))
            else:
                line.attributes.append(step.argval)
    return dict(lines), {parameter for line in lines.values() for parameter, _ in line.of_parameters}


def _owner_is_unknown(step: dis.Instruction) -> bool:
    """True for the attribute in `(a if flag else b).name`, and in `super().name`."""
    return step.is_jump_target or "SUPER" in step.opname
