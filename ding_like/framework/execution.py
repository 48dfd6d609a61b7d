"""One call of `task.run()` on one node: agree with the others, set up, lead or follow, and clean up."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from ding_like.errors import UsageError
from ding_like.framework.agreement import agree
from ding_like.framework.context import Context, Field
from ding_like.framework.follower import dismiss_followers, follow
from ding_like.framework.interrupts import Interrupts
from ding_like.framework.lead import Lead
from ding_like.framework.parallel.line import tell_launcher
from ding_like.framework.parallel.router import current_router
from ding_like.framework.plan import Plan
from ding_like.framework.scope import Scope, running_scope
from ding_like.framework.threads import single_threaded
from ding_like.run.folder import RunFolder
from ding_like.run.logs import logging_node
from ding_like.run.options import current_options
from ding_like.run.record import Record

logger = logging.getLogger("ding_like")


class Execution:
    def __init__(
        self,
        plan: Plan,
        ctx: Context,
        declared: Mapping[str, Field],
        scope: Scope,
        record: Record,
        interrupts: Interrupts,
    ) -> None:
        self.plan, self._ctx, self._declared = plan, ctx, declared
        self._scope, self._record, self._interrupts = scope, record, interrupts
        self._lead: Lead | None = None

    @property
    def ctx(self) -> Context:
        return self._ctx if self._lead is None else self._lead.ctx

    def run(self, max_step: float, renew_first: bool, claimed: Sequence[str]) -> dict[str, Any] | None:
        router, config = current_router(), self._config()
        run_dir = current_options().run_dir or (config or {}).get("run_dir")
        with self._interrupts.deferring(), ExitStack() as cleanup:
            cleanup.callback(self._scope.release)
            cleanup.callback(running_scope.reset, running_scope.set(self._scope))
            log = cleanup.enter_context(logging_node()) if run_dir or config else None
            if self.plan.tagged or router is not None:
                cleanup.enter_context(single_threaded())
            with self._interrupts.abandonable():
                self.plan, nodes = agree(self.plan, config, claimed, router)
            plan, peers = self.plan, router if self.plan.tagged else None
            if peers is not None:
                tell_launcher("roles", plan.roles_of(peers.node_id))
                if peers.node_id != plan.lead_node:
                    follow(plan, self._ctx, peers, self._interrupts, cleanup)
                    return None

            self._lead = Lead(plan, self._ctx, self._declared, self._scope, self._record, peers, self._interrupts)
            with self._interrupts.abandonable():
                self._lead.set_up(cleanup)
            if idle := [str(node) for node in plan.nodes if plan.tagged and not plan.roles_of(node)]:
                logger.warning("The pipeline has no role left for node %s, which stays idle.", ", ".join(idle))
            # Of an untagged pipeline's nodes, which all lead, the first keeps the folder.
            if log is not None and (router is None or router.node_id == plan.lead_node):
                log.move_to(self._open_folder(run_dir, config, nodes).path)
                log.prefixed = False
            self._lead.run(max_step, renew_first)
            if peers is not None:
                dismiss_followers(peers)
        return (self._lead and self._lead.summary) or None

    def _config(self) -> Mapping[str, Any] | None:
        """The config that the stock middleware were built with, else the one that this launch compiled."""
        options = current_options()
        if options.overrides and not options.compiled:
            raise UsageError(
                f"{options.overrides[0][0]} changes a config, but this pipeline has none. "
                "Call compile_config in it, or leave the flag out."
            )
        told = [hook(self.plan) for step in self.plan.steps if (hook := step.hook("_run_config"))]
        config: Mapping[str, Any] | None = next(iter(told or options.compiled[-1:]), None)
        return config

    def _open_folder(
        self, path: str | None, config: Mapping[str, Any] | None, nodes: list[dict[str, Any]]
    ) -> RunFolder:
        if (folder := self._record.folder) is None:
            label = "run" if config is None else "-".join(filter(None, [config["algo"], config["env"]["id"]]))
            options = current_options()
            # A main that runs again goes on in the folder of its first try.
            folder = (options.restarts and options.folder) or RunFolder.create(path, label)
            self._record.folder = options.folder = folder
            tell_launcher("folder", str(folder.path))
            if config is not None:
                # Without run_dir, so that `--config` can take it back for a new run.
                folder.write_config({**config, "run_dir": None})
        folder.write_nodes([{**node, "restarts": current_options().restarts} for node in nodes])
        return folder
