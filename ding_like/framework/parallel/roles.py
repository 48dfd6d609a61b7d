"""Assigns roles to nodes."""

import re
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from ding_like.errors import UsageError

MAX_NODES = 1024


class Role(StrEnum):
    """The stock roles. Any other string is a role too."""

    LEARNER = "learner"
    COLLECTOR = "collector"
    EVALUATOR = "evaluator"
    FETCHER = "fetcher"  # DI-engine's scripts name it


class Seat(NamedTuple):
    """A node's place among the nodes of one role."""

    rank: int = 0
    size: int = 1

    def share(self, total: int) -> range:
        """Return this node's contiguous block of `total` items. Earlier nodes each get one of the remainder."""
        each, odd = divmod(total, self.size)
        start = self.rank * each + min(self.rank, odd)
        return range(start, start + each + (self.rank < odd))


def default_roles(lead: str, others: Sequence[str], workers: int) -> list[list[str]]:
    """Node 0 leads, other roles get a node each while there are enough, and the collector gets the rest."""
    nodes: list[list[str]] = [[lead]] + [[] for _ in range(workers - 1)]
    free = list(range(1, workers))
    collects = Role.COLLECTOR in others
    for role in others:
        if role != Role.COLLECTOR:
            nodes[free.pop(0) if len(free) > collects else 0].append(role)
    if collects:
        for node in free or [0]:
            nodes[node].append(Role.COLLECTOR.value)
    return nodes


def roles_before_the_plan(rank: int, workers: int, given: list[list[str]] | None, claimed: Sequence[str]) -> set[str]:
    """Return a node's roles from `--roles` and its own claims, or without either its roles in a stock pipeline."""
    if given is None and not claimed:
        given = default_roles(Role.LEARNER, [Role.COLLECTOR, Role.EVALUATOR], workers)
    return {*(given[rank] if given else ()), *claimed}


def parse_roles(text: str) -> list[list[str]]:
    """Each node's roles, from a text such as `learner+evaluator,collector*3`."""
    nodes: list[list[str]] = []
    for part in text.split(","):
        match = re.fullmatch(r"([^*]*)(?:\*\s*([1-9]\d*)\s*)?", part)
        roles = [role.strip() for role in match[1].split("+")] if match else [""]
        if not match or not all(roles):
            raise UsageError(f"cannot read {part!r} in the roles. Write them like learner+evaluator,collector*3.")
        roles = [role.lower() if role.lower() in set(Role) else role for role in roles]
        count = int(match[2] or 1)
        if len(nodes) + count > MAX_NODES:
            raise UsageError(f"the roles name more than {MAX_NODES} nodes")
        nodes += [list(dict.fromkeys(roles)) for _ in range(count)]
    return nodes
