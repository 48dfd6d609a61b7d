"""Builds the middleware that the config's `use` names, and places each in the stock pipeline by its tag."""

import inspect
from typing import Any

from ding_like.errors import ConfigError
from ding_like.framework import Role
from ding_like.framework.tags import Middleware, Step, is_tagged
from ding_like.system.import_by_name import call_by_name, find_callable

_OF_THE_LAST_ITERATION = {"env_step", "env_episode", "train_iter", "weights", "last_eval_value", "last_eval_iter"}
"""Kept fields, which a middleware can read before this iteration's writer has run."""


def build_named(name: str, **offered: Any) -> Middleware:
    """Build an entry of `use`, which names a tagged function of `ctx`, or a factory of a tagged middleware."""
    module, _, attribute = name.rpartition(":")
    found: Middleware = find_callable(module, attribute, f"use {name!r}")
    if inspect.isclass(found) or not (is_tagged(found) or "ctx" in inspect.signature(found).parameters):
        found = call_by_name(name, "use", **offered)
    if not callable(found) or Step(found).role is None:
        raise ConfigError(
            f"use {name!r} must give a middleware with a tag, which decides its place in the pipeline. "
            "Add one such as @tag(Role.LEARNER, reads=['trajectories'], writes=['trajectories'])."
        )
    return found


def place_for(middleware: Middleware, pipeline: list[Middleware]) -> int:
    """Where to insert a middleware: after the writers of its fields, and as late as the readers of its own allow."""
    new, steps = Step(middleware), list(map(Step, pipeline))
    is_in_section = new.role != Role.LEARNER
    needs = new.reads - _OF_THE_LAST_ITERATION | (frozenset() if is_in_section else new.writes)
    earliest = max((index + 1 for index, step in enumerate(steps) if step.writes & needs), default=0)
    if is_in_section and (section := [index for index, step in enumerate(steps) if step.role == new.role]):
        acting = next((index for index in section if "weights" in steps[index].reads), None)
        return acting if acting is not None and earliest <= acting else section[-1] + 1
    latest = next((index for index in range(earliest, len(steps)) if steps[index].reads & new.writes), len(steps))
    # The middleware of a section must stand together.
    inside = {index for index in range(1, len(steps)) if steps[index - 1].role == steps[index].role != Role.LEARNER}
    free = [index for index in range(earliest, len(steps) + 1) if index not in inside]
    return max((index for index in free if index <= latest), default=free[0])
