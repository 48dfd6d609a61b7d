"""Derives this rank's launch flags on a platform that runs the same command for each rank."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from ding_like.entry.platforms.spec import Spec, TaskSpec
from ding_like.errors import UsageError
from ding_like.framework.parallel.launch.settings import as_list, check_targets


class Ranks(NamedTuple):
    own: int
    hosts: list[str]
    """The host of each rank."""
    port: int
    """The first port on each host, unless a flag says otherwise."""
    job: str = ""


class _Place(NamedTuple):
    host: str
    ids: list[int]
    ports: list[int]


def launch_flags(ranks: Ranks, spec: Spec, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the launch flags that follow from the rank. They override `flags`."""
    count, workers = len(ranks.hosts), flags["parallel_workers"] or 1
    if flags["node_ids"] is not None or len(flags["ports"] or ()) > 1:
        raise UsageError(
            "every rank has the same flags, so --platform takes no --node-ids, and only one number in --ports, to "
            "count up from. --platform-spec can set both for each rank."
        )
    if flags["world_size"] not in (None, count * workers):
        raise UsageError(f"--world-size is {flags['world_size']}, but there are {count} ranks of {workers} worker(s)")
    if spec.resources:
        raise UsageError("--platform-spec has resources, which only Ray takes. Ask the engine itself for them.")
    if len(tasks := spec.tasks or [TaskSpec()] * count) != count:
        raise UsageError(f"--platform-spec has {len(tasks)} tasks, but there are {count} ranks")
    if count == 1 and not spec.tasks:
        return {}

    places, task = _places(ranks, tasks, workers, (flags["ports"] or [ranks.port])[0]), tasks[ranks.own]
    own = places[ranks.own]
    found = {
        "parallel_workers": workers,
        "node_ids": own.ids,
        "address": task.address or flags["address"] or "0.0.0.0",
        "labels": [*as_list(flags["labels"]), *task.labels],
        "job": ranks.job,
    }
    targets = [_resolved(target, places) for target in task.attach_to]
    if flags["topology"] == "alone":  # each launcher is on its own, with the links that the spec gives it
        return found | {"ports": own.ports, "advertise": flags["advertise"] or own.host, "attach_to": targets}

    first = check_targets(flags["attach_to"]) or [f"tcp://{places[0].host}:{places[0].ports[0]}"]
    return found | {
        "world_size": count * workers,
        "ports": own.ports if task.ports or flags["ports"] else None,
        "attach_to": first if ranks.own else None,
        "meeting_port": urlsplit(first[0]).port,
        "hosts": {node: place.host for place in places for node in place.ids},
    }


def _places(ranks: Ranks, tasks: list[TaskSpec], workers: int, port: int) -> list[_Place]:
    def each(numbers: list[int]) -> list[int]:
        return numbers if len(numbers) > 1 else list(range(numbers[0], numbers[0] + workers))

    places, before = [], Counter[str]()
    for rank, (host, task) in enumerate(zip(ranks.hosts, tasks, strict=True)):
        named = task.address if task.address and task.address != "0.0.0.0" else host
        ids, ports = task.node_ids or [rank * workers], task.ports or [port + before[host] * workers]
        places.append(_Place(named, each(ids), each(ports)))
        before[host] += 1
    return places


def _resolved(target: str, places: list[_Place]) -> str:
    if not (match := re.fullmatch(r"\$node\.(\d{1,10})", target)):
        return target
    for place in places:
        for node, port in zip(place.ids, place.ports, strict=False):
            if node == int(match[1]):
                return f"tcp://{place.host}:{port}"
    raise UsageError(f"--platform-spec attaches to {target}, but no rank has that node")
