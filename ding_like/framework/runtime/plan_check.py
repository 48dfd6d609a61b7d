"""Before the first step the nodes make sure that they are about to run the same thing."""

import difflib
import os
import socket
from collections.abc import Mapping, Sequence
from typing import Any

from ding_like.errors import PipelineError
from ding_like.framework.parallel.roles import Role
from ding_like.framework.parallel.transport.router import Router
from ding_like.framework.plan import Plan
from ding_like.framework.runtime.cores import read_core_limits
from ding_like.framework.runtime.exchange import TICKETS
from ding_like.framework.scope import running_scope
from ding_like.run.options import current_options
from ding_like.system.clock import Deadline
from ding_like.system.package_versions import package_versions
from ding_like.system.source_digests import users_modules
from ding_like.values.tree import leaves

_CHANNEL = "plan"


class PlanCheck:
    def __init__(
        self,
        plan: Plan,
        config: Mapping[str, Any] | None,
        claimed: Sequence[str],
        router: Router | None,
        call_number: int,
    ) -> None:
        """Compare plan and config with every other node's. `self.plan` is under the roles that they have `claimed`."""
        self.plan, self._node = plan, router.node_id if router else 0
        self.call_number = call_number
        self._router, self._limits = router, running_scope.get().node_limits
        is_spread = current_options().spread and plan.tagged
        own: dict[str, Any] = {
            "outline": _outline(plan, config),
            "layout": plan.describe().splitlines(),
            "claimed": list(claimed),
            "call": call_number,
            "party_size": current_options().party_size,
            "pid": os.getpid(),
            "host": socket.gethostname(),
            "restarts": current_options().restarts,
            "code": users_modules() if is_spread else {},
            "packages": package_versions(config) if is_spread else {},
        }
        self._told: dict[int, Any] = {self._node: own}
        if router is None:
            return
        if plan.tagged:
            _check_launch(router)
            own["core_limits"] = self._limits[self._node] = read_core_limits()
        if router.replaces:  # the launcher gave this replacement its roles, and the lead compares the plans
            router.ask_to_join(plan.lead_node, own)
            return
        # Untagged nodes may differ. They still send their plan, so that a tagged node fails at once instead of waiting.
        router.tell_members(_CHANNEL, own)
        if not plan.tagged:
            return
        deadline = Deadline(router.start_timeout)
        for node in router.members:
            if node != router.node_id:
                self._compare(node, router.receive(node, _CHANNEL, "its call of task.run()", deadline))
        if current_options().roles is None and any(entry["claimed"] for entry in self._told.values()):
            named = dict.fromkeys(step.role for step in plan.steps)
            roles = [[role for role in named if role and role in self._told[node]["claimed"]] for node in plan.nodes]
            self.plan = Plan(plan.steps, plan.fields, router.members, roles)
            own["layout"] = self.plan.describe().splitlines()

    @property
    def nodes(self) -> list[dict[str, Any]]:
        """The content of `nodes.json`."""
        return [
            {"node_id": node, "roles": self.plan.roles_of(node) if node in self.plan.nodes else [Role.COLLECTOR.value]}
            | {key: told[key] for key in ("pid", "host", "restarts")}
            for node, told in sorted(self._told.items())
        ]

    def add(self, node: int, told: dict[str, Any]) -> None:
        """On the lead, check a replacement's plan, and send it the other nodes' core limits, which it lacks."""
        assert self._router is not None
        self._compare(node, told)
        self._router.send(node, TICKETS, {"core_limits": list(self._limits.items())})

    def add_guest(self, node: int, told: dict[str, Any]) -> None:
        self._compare(node, told | {"layout": self._told[self._node]["layout"]})

    def keep_guests(self, nodes: Sequence[int]) -> None:
        for gone in self._told.keys() - {*nodes, *self.plan.nodes}:
            del self._told[gone], self._limits[gone]

    def _compare(self, node: int, told: dict[str, Any]) -> None:
        own, theirs = ([*it["outline"], *it["layout"]] for it in (self._told[self._node], told))
        if own != theirs:
            changes = "".join(f"\n  {line}" for line in [it for it in difflib.ndiff(own, theirs) if it[0] in "+-"][:8])
            raise PipelineError(
                f"node {self._node} (-) and node {node} (+) have different plans:{changes}\n"
                "Every node must use the same middleware and config. Tag them with roles instead of branching."
            )
        code = self._told[self._node]["code"]
        if differing := [name for name, digest in told["code"].items() if code.get(name, digest) != digest]:
            raise PipelineError(
                f"node {self._node} and node {node}, on {told['host']}, have different versions of the module "
                f"{', '.join(sorted(differing)[:8])}. Copy the same code to every host."
            )
        for name, version in self._told[self._node]["packages"].items():
            if told["packages"].get(name, version) != version:
                raise PipelineError(
                    f"node {self._node} has {name} {version}, but node {node}, on {told['host']}, has "
                    f"{told['packages'][name]}. The result would depend on which host runs what. "
                    "Install the same version on every host."
                )
        self._told[node], self._limits[node] = told, told["core_limits"]


def _outline(plan: Plan, config: Mapping[str, Any] | None) -> list[str]:
    steps = [f"{step.name}: {step.role} reads {sorted(step.reads)} writes {sorted(step.writes)}" for step in plan.steps]
    settings = [f"{key}: {value!r}" for key, value in leaves(dict(config or {})) if key != "run_dir"]
    return [*steps, *settings]


def _check_launch(router: Router) -> None:
    if router.attached:
        raise PipelineError(
            "a tagged pipeline must know all its nodes before it starts. "
            "Give every launcher --world-size, with the number of nodes in all."
        )
    if router.topology == "alone" and len(router.members) > 1:
        raise PipelineError(
            "--topology alone does not connect the workers, but this pipeline has roles that must exchange data. "
            "Use mesh or star."
        )
