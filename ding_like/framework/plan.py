"""Turns a list of middleware into a checked plan: who runs what, and what travels."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ding_like.errors import PipelineError, suggest
from ding_like.framework.context import FINISH, USUAL_WRITERS, Field, OnlineRLContext
from ding_like.framework.parallel.roles import Role, default_roles
from ding_like.framework.tags import Step


@dataclass(frozen=True)
class Section:
    """The middleware of one role other than the lead's."""

    role: str
    steps: tuple[Step, ...]
    nodes: tuple[int, ...]
    awaited: bool
    """Whether anything reads the reply."""

    @property
    def lag(self) -> int:
        return max(step.lag for step in self.steps)

    @property
    def writes(self) -> frozenset[str]:
        return _writes(self.steps) - {FINISH}


class Plan:
    def __init__(
        self,
        steps: Sequence[Step],
        fields: Mapping[str, Field],
        nodes: Sequence[int],
        roles: list[list[str]] | None = None,
    ) -> None:
        """`roles` has an entry for each of `nodes`."""
        self.nodes = tuple(nodes)
        self.steps = tuple(steps)
        self.fields = {name: Field() for step in steps for name in (step.reads | step.writes) - {FINISH}} | dict(fields)
        named = list(dict.fromkeys(step.role for step in steps if step.role))
        self.tagged = bool(named)
        self.saves = any(step.hook("restore_run") for step in steps)
        """True if the pipeline writes checkpoints."""
        self.lead_role = Role.LEARNER.value if Role.LEARNER in named or not named else named[0]
        staying = [role for role in named if any(step.role == role and step.stays_on_lead for step in steps)]
        others = [role for role in named if role != self.lead_role and role not in staying]
        if self.tagged:
            given = roles or default_roles(self.lead_role, others, len(nodes))
            self.node_roles = _with_lead(given, self.lead_role, [it for it in staying if it != self.lead_role])
            self._check_roles(named)
        else:
            self.node_roles = [[self.lead_role] for _ in nodes]
        self.lead_node = self.nodes_of(self.lead_role)[0]
        self.assistants = self.nodes_of(self.lead_role)[1:] if self.tagged else ()
        """The ids of the learner nodes other than the lead."""
        self.stages = self._group()
        self.sections = [stage for stage in self.stages if isinstance(stage, Section)]
        self.lead_steps = [stage for stage in self.stages if isinstance(stage, Step)]
        self._check_reads()
        self._check_lags()

    def nodes_of(self, role: str) -> tuple[int, ...]:
        return tuple(node for node, roles in zip(self.nodes, self.node_roles, strict=True) if role in roles)

    def roles_of(self, node: int) -> list[str]:
        return self.node_roles[self.nodes.index(node)] if self.tagged else []

    def ticket_fields(self, steps: Iterable[Step]) -> list[str]:
        """What a ticket must hold for these middleware of one section to run in order."""
        needed: set[str] = set()
        written: set[str] = set()
        for step in steps:
            needed |= step.reads - written
            # A summed field is also sent to its writer, which adds to it.
            needed |= {name for name in step.writes - {FINISH} if self.fields[name].merge == "sum"}
            written |= step.writes
        return sorted(needed - {FINISH})

    def late_fields(self) -> frozenset[str]:
        """The fields whose replies are not waited for."""
        late = [section.writes for section in self.sections if not section.awaited]
        return frozenset().union(*late) - _writes(self.lead_steps)

    def describe(self) -> str:
        if not self.tagged:
            return "\n".join(["No middleware has a role, so every node runs:", *(f"  {s.name}" for s in self.steps)])
        lines = [f"node {node}: {' + '.join(self.roles_of(node)) or 'idle'}" for node in self.nodes]
        lines += ["", "Each iteration:"]
        for stage in self.stages:
            if isinstance(stage, Step):
                lines.append(f"  {_label(stage)}  [{stage.role or 'untagged'}, on the lead: node {self.lead_node}]")
                if self.assistants and stage.hook("assist_learner"):
                    lines.append(f"      each minibatch is shared with node {', '.join(map(str, self.assistants))}")
                continue
            nodes = ("nodes " if len(stage.nodes) > 1 else "node ") + ", ".join(map(str, stage.nodes))
            waiting = "waited for" if stage.awaited else "not waited for"
            lines += [
                f"  {', '.join(map(_label, stage.steps))}  [{stage.role}: {nodes}; lag {stage.lag}]",
                f"      ticket: {', '.join(self.ticket_fields(stage.steps)) or 'no fields'}",
                f"      reply:  {', '.join(map(self._with_rule, sorted(stage.writes))) or 'no fields'}; {waiting}",
            ]
        return "\n".join(lines)

    def outline(self) -> list[dict[str, Any]]:
        """The content of `plan.json`: an entry for each stage of an iteration."""
        stages: list[dict[str, Any]] = []
        for stage in self.stages:
            if isinstance(stage, Step):
                stages.append({"role": self.lead_role, "middleware": [stage.name]})
                continue
            travels = {"ticket": self.ticket_fields(stage.steps), "reply": sorted(stage.writes)}
            timing = {"lag": stage.lag, "awaited": stage.awaited}
            stages.append({"role": stage.role, "middleware": [step.name for step in stage.steps], **travels, **timing})
        return stages

    def _with_rule(self, name: str) -> str:
        rule = self.fields[name].merge
        return (
            name if rule is None else f"{name} ({getattr(rule, '__name__', rule if type(rule) is str else 'merged')})"
        )

    def _group(self) -> list[Step | Section]:
        stages: list[Step | Section] = []
        for role, group in itertools.groupby(self.steps, lambda step: step.role or self.lead_role):
            steps = tuple(group)
            if role == self.lead_role:
                stages += steps
                continue
            if earlier := [stage for stage in stages if isinstance(stage, Section) and stage.role == role]:
                between = self.steps[self.steps.index(earlier[0].steps[-1]) + 1]
                raise PipelineError(
                    f"the {role} middleware must stand together, but {between.name} "
                    f"({between.role or 'untagged, so on the lead'}) stands between {earlier[0].steps[-1].name} and "
                    f"{steps[0].name}. Move {between.name}, or give it the role {role!r}."
                )
            stages.append(Section(role, steps, self.nodes_of(role), self._is_read(steps)))
        return stages

    def _is_read(self, section: Sequence[Step]) -> bool:
        # The section's own reads do not count: its reply is taken before its next ticket in any case.
        others = [step for step in self.steps if step not in section]
        read = frozenset({FINISH}).union(*(step.reads for step in others))
        return any(step.role is None for step in others) or bool(_writes(section) & read)

    def _check_roles(self, named: Sequence[str]) -> None:
        for role in itertools.chain.from_iterable(self.node_roles):
            if role not in named:
                raise PipelineError(
                    f"--roles names {role!r}, but the pipeline's roles are {', '.join(named)}.{suggest(role, named)}"
                )
        for step in self.steps:
            if step.role and not self.nodes_of(step.role):
                raise PipelineError(
                    f"{step.name} has the role {step.role!r}, which no node holds. "
                    "Add it to --roles, or claim it with task.add_role."
                )
        if len(self.nodes_of(self.lead_role)) > 1 and not any(step.hook("assist_learner") for step in self.steps):
            raise PipelineError(
                f"the role {self.lead_role!r} leads the run, so give it to one node only in --roles. Several learners "
                "share the gradient steps of a Trainer, such as multistep_trainer, and this pipeline has none."
            )

    def _check_lags(self) -> None:
        for section in self.sections:
            for name in sorted(section.writes.intersection(self.ticket_fields(section.steps))):
                if section.lag and self.fields[name].keep and self.fields[name].merge != "sum":
                    writer = next(step for step in section.steps if name in step.writes)
                    raise PipelineError(
                        f"{writer.name} updates the kept field ctx.{name}, but with a lag its tickets hold old values, "
                        "so updates would be lost. Declare it with merge='sum', or keep the state in the middleware."
                    )

    def _check_reads(self) -> None:
        for place, step in enumerate(self.steps):
            for name in sorted(step.reads - {"total_step", FINISH}):
                suppliers = self.steps if self.fields[name].keep else self.steps[:place]
                if any(other.role is None or name in other.writes for other in suppliers):
                    continue
                if name in OnlineRLContext._kept and not self.fields[name].keep:
                    raise PipelineError(
                        f"{step.name} reads ctx.{name}, which this context does not keep. "
                        "Start the task with task.start(ctx=OnlineRLContext())."
                    )
                writer = next((other for other in self.steps if name in other.writes), None)
                if writer is None:
                    usual = f", such as {USUAL_WRITERS[name]}" if name in USUAL_WRITERS else ""
                    raise PipelineError(
                        f"{step.name} reads ctx.{name}, which nothing writes.{suggest(name, _writes(self.steps))} "
                        f"Add a middleware that supplies it{usual}, or add {name!r} to the `writes` of one that does."
                    )
                move = "Put a middleware that writes it first" if writer is step else f"Move {writer.name} before it"
                raise PipelineError(
                    f"{step.name} reads ctx.{name} before {'it' if writer is step else writer.name} writes it, and the "
                    f"field starts afresh each iteration. {move}, or keep the value: task.field({name!r}, keep=True)."
                )


def _with_lead(node_roles: list[list[str]], lead_role: str, moving: list[str]) -> list[list[str]]:
    """Give these roles to the first node with the lead's role, and to no other."""
    lead = next((place for place, roles in enumerate(node_roles) if lead_role in roles), None)
    kept = [[role for role in roles if role not in moving] for roles in node_roles]
    return [roles + moving * (place == lead) for place, roles in enumerate(kept)]


def _writes(steps: Iterable[Step]) -> frozenset[str]:
    return frozenset().union(*(step.writes for step in steps))


def _label(step: Step) -> str:
    return f"{step.name} (when due)" if step.due else step.name
