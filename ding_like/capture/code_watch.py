"""Notices when a program replaces a method of its policy or model, or one of the model's parts."""

from itertools import chain
from pathlib import Path
from typing import Any

from torch.nn.modules import module as torch_modules

import ding_like
from ding_like.model.kinds import HOOKS

_OUR_FOLDER = str(Path(ding_like.__file__).parent)
_LIBRARIES = ("abc", "builtins", "torch", "typing")
_GLOBAL_HOOKS = [getattr(torch_modules, f"_global{name}") for name in HOOKS]


class CodeWatch:
    """Detects replaced methods and submodules. It runs in every iteration, so it only compares short lists."""

    _values: list[Any]
    _sizes: list[int]

    def __init__(self, policy: Any) -> None:
        self._policy = policy
        self._note()

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the cached views, so that a copy inspects its own policy afresh."""
        return {"_policy": self._policy, "_modules": [], "_views": [], "_sizes": None}

    def has_changed(self) -> bool:
        """True if a method or a submodule has been replaced since the last call."""
        values, sizes = list(chain(*self._views)), list(map(len, self._modules))
        if sizes == self._sizes:
            try:
                if values == self._values:
                    return False
            except (RuntimeError, ValueError):  # an array that has been replaced cannot be compared
                pass
            if list(filter(callable, values)) == list(filter(callable, self._values)):
                self._values = values
                return False
        self._note()
        return True

    def _note(self) -> None:
        modules = list(self._policy.model.modules())
        classes = _classes_outside_torch([self._policy, *modules])
        holders = [vars(self._policy), *map(vars, classes), *(it._modules for it in modules if it._modules)]
        self._modules, self._views = list(map(vars, modules)), [holder.values() for holder in holders]
        self._values, self._sizes = list(chain(*self._views)), list(map(len, self._modules))


def runs_only_our_code(policy: Any) -> bool:
    """False if a method of the policy or of a module was wrapped or replaced, on the object or on its class."""
    parts = [policy, *policy.model.modules()]
    if any(_GLOBAL_HOOKS) or any(_hides_a_method(part) for part in parts):
        return False
    members = [
        it for kind in _classes_outside_torch(parts) for name, it in vars(kind).items() if not name.startswith("__")
    ]
    return all(_file_of(member).startswith(_OUR_FOLDER) for member in members if callable(member))


def _hides_a_method(part: Any) -> bool:
    return any(callable(it) and callable(getattr(type(part), name, None)) for name, it in vars(part).items())


def _classes_outside_torch(parts: list[Any]) -> list[type]:
    kinds = dict.fromkeys(kind for part in parts for kind in type(part).__mro__)
    return [it for it in kinds if it.__module__.partition(".")[0] not in _LIBRARIES]


def _file_of(function: Any) -> str:
    """Return the file of the function's code. Unlike the module and the name, `functools.wraps` does not copy it."""
    return str(getattr(getattr(getattr(function, "__func__", function), "__code__", None), "co_filename", ""))
