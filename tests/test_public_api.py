"""The stock algorithms and middleware use only what the docs give a user."""

import ast
import importlib
import re
import sys
from functools import cache

import pytest
import torch

from ding_like.policy import Policy
from tests.support import ROOT

PACKAGE = ROOT / "ding_like"
MIDDLEWARE = PACKAGE / "framework/middleware"
PUBLIC_PARTS = {
    "base": "BaseMiddleware",
    "base_trainer": "Trainer",
    "checkpoints": "Checkpoints",
    "for_policy": "for_policy",
}
"""The files behind public classes, which serve a user's middleware as they serve the stock ones."""
OWN_FILES = {
    "policy": [path for path in (PACKAGE / "policy").glob("*.py") if path.stem != "__init__"],
    "example": list((PACKAGE / "example").rglob("*.py")),
    "middleware": [path for path in MIDDLEWARE.glob("*.py") if path.stem not in ("__init__", *PUBLIC_PARTS)],
}
DOCS = " ".join(path.read_text() for path in (ROOT / "docs").glob("*.md") if path.stem != "architecture")
DOCUMENTED = {word for code in re.findall(r"```.*?```|`.*?`", DOCS, re.DOTALL) for word in re.findall(r"\w+", code)}


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


def members_in(paths):
    return {name for path in paths for name in members_of(path)}


@cache
def members_of(path):
    """The methods, properties and attributes that the file's classes define."""
    classes = [it for it in ast.walk(ast.parse(path.read_text())) if isinstance(it, ast.ClassDef)]
    names = set()
    for node in (node for kind in classes for node in [*kind.body, *ast.walk(kind)]):
        if isinstance(node, ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            names.add(node.target.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            names.add(node.attr)
    return names


def private_uses(source, own_files):
    """Imported names that are in no `__all__`, and members of the package's classes that no page names."""
    own_modules = set(map(module_of, own_files))
    others = members_in(set(PACKAGE.rglob("*.py")) - set(own_files))
    of_libraries = {name for kind in (dict, list, set, str, range, torch.Tensor, sys) for name in dir(kind)}
    hidden = others - DOCUMENTED - of_libraries - members_in(own_files)
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("ding_like") and node.module not in own_modules:
            public = {*getattr(importlib.import_module(node.module), "__all__", ()), *PUBLIC_PARTS.values()}
            yield from (it.name for it in node.names if it.name not in public | {"middleware", "Policy", "Objective"})
        elif isinstance(node, ast.Attribute) and node.attr[:2] != "__":
            is_own = ast.unparse(node.value) == "self" and not hasattr(Policy, node.attr)
            if node.attr in hidden or (node.attr[0] == "_" and not is_own):
                yield ast.unparse(node)


@pytest.mark.slow
@pytest.mark.parametrize("folder", OWN_FILES)
def test_stock_code_uses_only_public_names(folder):
    files = OWN_FILES[folder]
    assert len(files) > 6
    assert list(private_uses("\n".join(path.read_text() for path in files), files)) == []


def test_the_check_finds_a_private_import_and_private_members():
    source = "from ding_like.framework.scope import Scope\nlearner.set_freezing(1)\nenvs._manager\nenvs.step(0)"
    assert sorted(private_uses(source, [])) == ["Scope", "envs._manager", "learner.set_freezing"]
