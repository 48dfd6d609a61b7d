"""Before the first step the nodes make sure that they are about to run the same thing."""

import difflib
import os
import socket
import time
from collections.abc import Mapping, Sequence
from typing import Any

from ding_like.errors import PipelineError
from ding_like.framework.parallel.router import Router
from ding_like.framework.plan import Plan
from ding_like.run.options import current_options
from ding_like.tree import leaves

_CHANNEL = "plan"


def agree(
    plan: Plan, config: Mapping[str, Any] | None, claimed: Sequence[str], router: Router | None
) -> tuple[Plan, list[dict[str, Any]]]:
    """Compare plan and config with every other node's.

    Returns the plan under the roles that the nodes have `claimed`, and their entries for `nodes.json`.
    """
    own = {
        "outline": _outline(plan, config),
        "claimed": list(claimed),
        "pid": os.getpid(),
        "host": socket.gethostname(),
    }
    told: dict[int, Any] = {router.node_id if router else 0: own}
    if plan.tagged:
        _check_launch(router)
    if router is not None:
        # Untagged nodes may differ. They still tell, so that a tagged one refuses at once instead of waiting.
        router.tell_members(_CHANNEL, own)
    if router is not None and plan.tagged:
        deadline = time.monotonic() + router.start_timeout
        for node in router.members:
            if node != router.node_id:
                told[node] = router.receive(node, _CHANNEL, "its call of task.run()", deadline)
                _compare(router.node_id, own["outline"], node, told[node]["outline"])
        if current_options().roles is None and any(entry["claimed"] for entry in told.values()):
            named = dict.fromkeys(step.role for step in plan.steps)
            roles = [[role for role in named if role and role in told[node]["claimed"]] for node in router.members]
            plan = Plan(plan.steps, plan.fields, router.members, roles)
    return plan, [
        {"node_id": node, "roles": plan.roles_of(node), "pid": entry["pid"], "host": entry["host"]}
        for node, entry in sorted(told.items())
    ]


def _outline(plan: Plan, config: Mapping[str, Any] | None) -> list[str]:
    steps = [f"{step.name}: {step.role} reads {sorted(step.reads)} writes {sorted(step.writes)}" for step in plan.steps]
    settings = [f"{key}: {value!r}" for key, value in leaves(dict(config or {})) if key != "run_dir"]
    return [*steps, *plan.describe().splitlines(), *settings]


def _compare(node: int, own: Any, other: int, theirs: list[str]) -> None:
    if own != theirs:
        changes = "".join(f"\n  {line}" for line in [it for it in difflib.ndiff(own, theirs) if it[0] in "+-"][:8])
        raise PipelineError(
            f"node {node} (-) and node {other} (+) have different plans:{changes}\n"
            "Every node must use the same middleware and config. Tag them with roles instead of branching."
        )


def _check_launch(router: Router | None) -> None:
    if router and router.attached:
        raise PipelineError("a tagged pipeline cannot span several launchers yet. Start it without --attach-to.")
    if router and router.topology == "alone" and len(router.members) > 1:
        raise PipelineError("the topology alone links no nodes, but a tagged pipeline's must talk. Use mesh or star.")
    if current_options().retries:
        raise PipelineError("--auto-recover runs main afresh, so it is for untagged pipelines only. Leave it out.")
