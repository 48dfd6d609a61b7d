"""Reads the task's state in a checkpoint of formats 1 to 3, which held no open episodes and no open tickets."""

from typing import Any

import numpy as np

from ding_like.errors import UsageError
from ding_like.values.packing import Snapshot

_OLD_KEYS = {"starts", "envs", "attributes"}


def upgraded_task(task: dict[str, Any]) -> dict[str, Any]:
    if "call" in task:
        return task
    if not task["first_call"]:
        raise UsageError("the checkpoint is from a later call of task.run(), and its format does not say which")
    middleware = {role: list(map(_with_envs_apart, nodes)) for role, nodes in task["middleware"].items()}
    new: dict[str, Any] = {
        "call": 0,
        "first_step": 0,
        "cut_at": None,
        "cut_fields": {},
        "asked_at": [],
        "sections": {},
        "rows": None,
    }
    return task | new | {"middleware": middleware} | dict.fromkeys(["finish", "concluded", "settling"], False)


def _with_envs_apart(states: dict[str, Any]) -> dict[str, Any]:
    """The collector's and the evaluator's state had what the envs' has now."""
    for name, state in states.items():
        if isinstance(state, Snapshot) and isinstance(state.data, dict) and state.data.keys() == _OLD_KEYS:
            changes = [[-1, "set_attr", key, [value], {}] for key, value in state.data["attributes"].items()]
            part = {"envs": state.data["envs"], "next_run": state.data["starts"], "changes": changes}
            part |= {"step": 0, "actions": np.zeros(0), "starts": {}, "now": []}
            return states | {name: Snapshot(0, {}), "EnvBatch": {"parts": [part] if range(*part["envs"]) else []}}
    return states
