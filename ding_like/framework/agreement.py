"""Before the first step the nodes make sure that they are about to run the same thing."""

import difflib
import os
import socket
import time
from collections.abc import Mapping
from typing import Any

from ding_like.errors import PipelineError
from ding_like.framework.parallel.router import Router
from ding_like.framework.plan import Plan
from ding_like.tree import leaves

_CHANNEL = "plan"


def agree(plan: Plan, config: Mapping[str, Any] | None, router: Router | None) -> list[dict[str, Any]]:
    """Compare plan and config with every other node's, and return the nodes' entries for `nodes.json`."""
    outline = [
        f"{step.name}: {step.role} reads {sorted(step.reads)} writes {sorted(step.writes)}" for step in plan.steps
    ]
    outline += plan.describe().splitlines()
    outline += [f"{key}: {value!r}" for key, value in leaves(dict(config or {})) if key != "run_dir"]
    own: dict[str, Any] = {"outline": outline, "pid": os.getpid(), "host": socket.gethostname()}
    if router is not None:
        # Untagged nodes may differ. They still tell, so that a tagged one refuses at once instead of waiting.
        router.broadcast(_CHANNEL, own)
    if router is None or not plan.tagged:
        return [_entry(0, plan, own)]

    deadline = time.monotonic() + router.start_timeout
    entries = []
    for node in range(router.size):
        theirs = own if node == router.node_id else router.receive(node, _CHANNEL, "it to reach task.run()", deadline)
        if theirs["outline"] != outline:
            changes = [line for line in difflib.ndiff(outline, theirs["outline"]) if line[0] in "+-"]
            raise PipelineError(
                f"node {router.node_id} (-) and node {node} (+) have different plans:\n  "
                + "\n  ".join(changes[:8])
                + "\nEvery node must use the same middleware and config. Tag them with roles instead of branching."
            )
        entries.append(_entry(node, plan, theirs))
    return entries


def _entry(node: int, plan: Plan, told: Mapping[str, Any]) -> dict[str, Any]:
    return {"node_id": node, "roles": plan.node_roles[node], "pid": told["pid"], "host": told["host"], "restarts": 0}
