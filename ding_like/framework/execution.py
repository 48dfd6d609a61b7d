"""One call of `task.run()` on one node: agree with the others, set up, lead or follow, and clean up."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from ding_like.errors import UsageError
from ding_like.framework.agreement import agree
from ding_like.framework.context import Context, Field
from ding_like.framework.follower import dismiss_followers, follow
from ding_like.framework.interrupts import Interrupts
from ding_like.framework.lead import Lead
from ding_like.framework.parallel.node import tell_launcher_of_folder
from ding_like.framework.parallel.router import current_router
from ding_like.framework.plan import Plan
from ding_like.framework.scope import Scope, running_scope
from ding_like.framework.threads import single_threaded
from ding_like.run.folder import RunFolder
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
        self._plan, self._ctx, self._declared = plan, ctx, declared
        self._scope, self._record, self._interrupts = scope, record, interrupts
        self._lead: Lead | None = None

    @property
    def ctx(self) -> Context:
        return self._ctx if self._lead is None else self._lead.ctx

    def run(self, max_step: float, renew_first: bool) -> dict[str, Any] | None:
        plan, router, config = self._plan, current_router(), self._config()
        with self._interrupts.deferring(), ExitStack() as cleanup:
            cleanup.callback(self._scope.release)
            cleanup.callback(running_scope.reset, running_scope.set(self._scope))
            if plan.tagged or router is not None:
                cleanup.enter_context(single_threaded())
            with self._interrupts.abandonable():
                nodes = agree(plan, config, router)
            peers = router if plan.tagged else None
            if peers is not None and peers.node_id != plan.lead_node:
                follow(plan, self._ctx, peers, self._interrupts, cleanup)
                return None

            self._lead = Lead(plan, self._ctx, self._declared, self._scope, self._record, peers, self._interrupts)
            with self._interrupts.abandonable():
                self._lead.set_up(cleanup)
            if idle := [str(node) for node, roles in enumerate(plan.node_roles) if not roles]:
                logger.warning("The pipeline has no role left for node %s, which stays idle.", ", ".join(idle))
            if plan.tagged or router is None or router.node_id == 0:
                self._open_folder(config, nodes)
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
        told = [hook(self._plan) for step in self._plan.steps if (hook := step.hook("_run_config"))]
        config: Mapping[str, Any] | None = next(iter(told or options.compiled[-1:]), None)
        return config

    def _open_folder(self, config: Mapping[str, Any] | None, nodes: list[dict[str, Any]]) -> None:
        path = current_options().run_dir or (config or {}).get("run_dir")
        if self._record.folder is not None or (path is None and config is None):
            return
        label = "run" if config is None else "-".join(filter(None, [config["algo"], config["env"]["id"]]))
        self._record.folder = folder = RunFolder.create(path, label)
        tell_launcher_of_folder(str(folder.path))
        if config is not None:
            # Without run_dir, so that `--config` can take it back for a new run.
            folder.write_config({**config, "run_dir": None})
        folder.write_nodes(nodes)
