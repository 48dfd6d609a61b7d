"""A node other than the lead answers tickets until the lead has no more."""

import os
from collections.abc import Callable
from contextlib import ExitStack, nullcontext

from ding_like.errors import RunError
from ding_like.framework.call_chain import call
from ding_like.framework.context import Context
from ding_like.framework.parallel.launch.control_pipe import pass_signal_on
from ding_like.framework.parallel.transport.router import Router
from ding_like.framework.plan import Plan
from ding_like.framework.runtime.exchange import TICKETS, carry, replies
from ding_like.framework.runtime.section import SectionWorker
from ding_like.framework.scope import Scope, running_scope
from ding_like.run.options import current_options
from ding_like.system.activity import board
from ding_like.system.interrupts import Interrupts


def follow(
    plan: Plan, ctx: Context, router: Router, interrupts: Interrupts, cleanup: ExitStack, joined: Callable[[], None]
) -> None:
    sections = {section.role: section for section in plan.sections if router.node_id in section.nodes}
    scope = running_scope.get()
    cleanup.enter_context(scope.lifetimes)  # closing this makes an extra learner leave its team
    with interrupts.abandonable():
        if router.replaces and not _await_welcome(plan, router, scope):
            return
        router.replaces = current_options().party_size > 0  # a replacement is a member like any other from now on
        joined()
        workers = {role: SectionWorker(plan, section, router.node_id, ctx) for role, section in sections.items()}
        for worker in workers.values():
            worker.set_up(cleanup)
    board.start_timing()
    # After an interrupt the lead completes its update before it saves, so an extra learner stays until the lead ends.
    is_needed = False
    while True:
        if is_needed and interrupts.signum is not None:
            pass_signal_on(interrupts.signum)
        with nullcontext() if is_needed else interrupts.abandonable():
            ticket = router.receive(plan.lead_node, TICKETS, "a ticket")
            if ticket is None:
                return
            if "assist" in ticket:
                step, is_needed = plan.steps[ticket["assist"]], True
                call(step, step.fn.assist_learner, ticket)
                continue
            if "restore" in ticket:
                workers[ticket["role"]].restore(ticket)
                if "deal" in ticket:
                    router.send(plan.lead_node, replies(sections[ticket["role"]]), {"deal": ticket["deal"]})
                continue
            reply = workers[ticket["role"]].serve(ticket)
        section = sections[ticket["role"]]
        carry(section, "reply", router.send, plan.lead_node, replies(section), reply)


def _await_welcome(plan: Plan, router: Router, scope: Scope) -> bool:
    """Wait until the lead admits this node, and skip the tickets that were for a lost one. False if the run ends."""
    while (ticket := router.receive(plan.lead_node, TICKETS, "a ticket")) != {"welcome": os.getpid()}:
        if ticket is None:
            return False
        if "refused" in ticket:
            raise RunError(f"the run refuses this node: {ticket['refused']}")
        scope.node_limits.update(ticket.get("core_limits", ()))
    return True


def dismiss_followers(router: Router) -> None:
    router.tell_members(TICKETS, None)
