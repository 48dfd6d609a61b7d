"""One call of `task.run()` on one node: agree with the others, set up, lead or follow, and clean up."""

import logging
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from ding_like.errors import UsageError
from ding_like.framework.context import Context, Field, counters_of
from ding_like.framework.parallel.launch.control_pipe import Joined, Running, tell_launcher
from ding_like.framework.parallel.launch.exit_reports import name_node
from ding_like.framework.parallel.roles import Role
from ding_like.framework.parallel.transport.router import Router, current_router
from ding_like.framework.plan import Plan
from ding_like.framework.runtime.follower import dismiss_followers, follow
from ding_like.framework.runtime.guests import GuestAdmission
from ding_like.framework.runtime.lead import Lead
from ding_like.framework.runtime.plan_check import PlanCheck
from ding_like.framework.runtime.replacements import Replacements
from ding_like.framework.runtime.status_file import profile, writing_status
from ding_like.framework.scope import Scope, running_scope
from ding_like.run.folder import RunFolder
from ding_like.run.logs import NodeLog, logging_node
from ding_like.run.options import current_options
from ding_like.run.plain_config import before_script, plain
from ding_like.run.record import Record
from ding_like.system.activity import board
from ding_like.system.console import console
from ding_like.system.env_programs import ending_programs
from ding_like.system.interrupts import Interrupts
from ding_like.system.malloc import keeping_freed_memory
from ding_like.system.threads import single_threaded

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
        self._options, self._router = current_options(), current_router()
        self._lead: Lead | None = None

    @property
    def ctx(self) -> Context:
        return self._ctx if self._lead is None else self._lead.ctx

    def run(self, max_step: float, call_number: int, claimed: Sequence[str]) -> dict[str, Any] | None:
        options, router, cfg = self._options, self._router, self._config()
        config = self._record.config = cfg and plain(cfg)
        self._record.config_before_script = before_script(cfg) if cfg else {}
        options.tagged |= self.plan.tagged
        if options.resume and not self.plan.saves:
            raise UsageError("there is no CkptSaver in this pipeline, so it has nothing to resume from")
        if options.elastic and not any(section.role == Role.COLLECTOR for section in self.plan.sections):
            raise UsageError(
                "--elastic adds collectors, but this pipeline lacks the role collector, or a learner to lead it"
            )
        # A script that starts again resumes its first task, so a later task cannot be recovered.
        tell_launcher("running", Running(self.plan.saves and options.calls == call_number, not options.calls))
        options.calls += 1
        with self._interrupts.deferring(), ExitStack() as cleanup:
            cleanup.callback(self._scope.release)
            cleanup.callback(running_scope.reset, running_scope.set(self._scope))
            log = None
            if options.run_dir or config:
                cleanup.enter_context(console.held())
                cleanup.enter_context(ending_programs())
                log = cleanup.enter_context(logging_node())
            if self.plan.tagged or router is not None or options.cores:
                cleanup.enter_context(single_threaded())
            if config:
                cleanup.enter_context(keeping_freed_memory())
            with self._interrupts.abandonable():
                plan_check = PlanCheck(self.plan, config, claimed, router, call_number)
            self.plan = plan = plan_check.plan
            board.start_timing()
            if log is not None:
                cleanup.enter_context(writing_status(log, self._progress))
            if options.profile:
                cleanup.callback(self._show_profile)
            peers = router if plan.tagged else None
            if peers is not None and peers.node_id != plan.lead_node:
                follow(plan, self._ctx, peers, self._interrupts, cleanup, self._join)
                return None
            self._join()
            lead = self._prepare_lead(plan_check, config, log, peers, cleanup, call_number)
            options.resume = lead.is_past
            if not lead.is_past:
                lead.run(max_step)
            if peers is not None:
                tell_launcher("ended", None)
                dismiss_followers(peers)
                lead.dismiss_guests()
        return (self._lead and self._lead.summary) or None

    def _prepare_lead(
        self,
        plan_check: PlanCheck,
        config: Mapping[str, Any] | None,
        log: NodeLog | None,
        peers: Router | None,
        cleanup: ExitStack,
        call_number: int,
    ) -> Lead:
        plan, options, record = self.plan, self._options, self._record

        def write_nodes() -> None:
            if record.folder is not None:
                record.folder.write_nodes(plan_check.nodes)

        replacements = Replacements(peers, plan_check, write_nodes) if peers and peers.replaceable else None
        guests = GuestAdmission(peers, plan_check, write_nodes) if peers and options.elastic else None
        self._lead = lead = Lead(
            plan,
            self._ctx,
            self._declared,
            self._scope,
            record,
            peers,
            self._interrupts,
            replacements,
            guests,
            call_number,
        )
        resume, options.resume, is_new = options.resume, False, record.folder is None
        cleanup.callback(lambda: record.folder.close() if record.folder else None)
        if resume:
            record.folder = record.folder or RunFolder.find(options.run_dir or "")
            record.folder.lock()
        with self._interrupts.abandonable():
            lead.set_up(cleanup)
            if resume:
                lead.resume()
        if idle := [str(node) for node in plan.nodes if plan.tagged and not plan.roles_of(node)]:
            why = "".join(f" {step.name} has to run on the lead." for step in plan.steps if step.stays_on_lead)
            logger.warning("The pipeline has no role left for node %s, which stays idle.%s", ", ".join(idle), why)
        # Every node of an untagged pipeline is a lead, so only the first writes the run folder.
        if log is not None and (self._router is None or self._router.node_id == plan.lead_node):
            folder = options.folder = record.folder = record.folder or self._new_folder(config)
            folder.lock()

            def announce() -> None:
                tell_launcher("folder", folder.ref)
                log.move_to(folder.ref)

            folder.on_replaced = announce
            tell_launcher("folder", folder.ref)
            if resume and not lead.is_past:
                record.rows = folder.reopen(record.rows)
            if is_new and config is not None and not lead.is_past:
                # Without run_dir, so that `--config` can take it back for a new run.
                folder.write_config({**config, "run_dir": None}, record.config_before_script)
            folder.write_plan(plan.outline())
            write_nodes()
            log.move_to(folder.ref)
            log.prefixed = False
        record.tensorboard = config is None or config["log"]["tensorboard"]
        return lead

    def _join(self) -> None:
        """Tell the launcher that this node has joined. From now on it can survive the loss of another node."""
        router, plan = self._router, self.plan
        if router is not None and plan.tagged:
            needed = {plan.lead_node, *plan.assistants, *router.members[: router.topology == "star"]}
            spare = frozenset(router.members) - needed
            router.replaceable = spare if self._options.retries else frozenset()
            all_roles = (
                [plan.lead_role, *(it.role for it in plan.sections)] if router.node_id == plan.lead_node else None
            )
            tell_launcher("joined", Joined(plan.roles_of(router.node_id), router.node_id in spare, all_roles))

    def _config(self) -> Mapping[str, Any] | None:
        """The config that the middleware were built with, else the one that this launch compiled."""
        options = self._options
        if options.overrides and not options.compiled:
            raise UsageError(
                f"{options.overrides[0][0]} changes a config, but this pipeline has none. "
                "Call compile_config in it, or leave the flag out."
            )
        built_with = [step.fn.run_config for step in self.plan.steps if hasattr(step.fn, "run_config")]
        return next(iter(built_with + options.compiled[-1:]), None)

    def _new_folder(self, config: Mapping[str, Any] | None) -> RunFolder:
        if self._options.restarts and self._options.folder:  # a restarted `main` keeps the folder of its first attempt
            return self._options.folder
        label = "run" if config is None else "-".join(filter(None, [config["algo"], config["env"]["id"]]))
        return RunFolder.create(self._options.run_dir or (config or {}).get("run_dir"), label, self._options.home)

    def _progress(self) -> dict[str, Any]:
        return {} if self._lead is None else {"progress": {**counters_of(self._lead.ctx), **self._record.state_dict()}}

    def _show_profile(self) -> None:
        node = self._router.node_id if self._router else 0
        summary = (self._lead and self._lead.summary) or {}
        table = profile(name_node(node, self.plan.roles_of(node)), board.spent(), summary.get("capture", {}))
        print(table, file=sys.stderr) if self._router is None else tell_launcher("profile", table)
