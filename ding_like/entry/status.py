"""`ditask status`."""

import json
import socket
import time
from contextlib import suppress
from typing import Any

import psutil

from ding_like.run.folder import NODES, SUMMARY, RunFolder
from ding_like.system.activity import WAITING

SILENT_S = 10.0
_FACTS = ("env_step", "train_iter", "wall_s", "eval_return", "best_eval_return")
_LIVE = ("ok", "starting", "silent")


def command(run_dir: str, as_json: bool) -> str:
    report = status_of(RunFolder.find(run_dir))
    if as_json:
        return json.dumps(report)
    head = [report["status"]]
    for key, form in zip(
        _FACTS, ("{:,} steps", "{:,} updates", "{:,.0f} s", "eval {:.5g}", "best {:.5g}"), strict=True
    ):
        head += [form.format(report[key])] if report[key] is not None else []
    table = [["node", "roles", "host", "pid", "health", "restarts", "waiting", "now"]]
    for node in report["nodes"]:
        share = "" if node["waiting"] is None else f"{node['waiting']:.0%}"
        cells = [
            node["node_id"],
            " + ".join(node["roles"]),
            node["host"],
            node["pid"],
            node["health"],
            node["restarts"],
        ]
        table.append([*map(str, cells), share, node["doing"] or ""])
    hint = ["", "--resume goes on with it."] * (report["status"] in ("killed", "interrupted", "failed"))
    return "\n".join([", ".join(head), "", *aligned(table), *hint])


def aligned(table: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]


def status_of(folder: RunFolder) -> dict[str, Any]:
    summary, nodes = folder.read_json(SUMMARY) or {}, []
    progress: dict[str, Any] = {}
    for node in folder.read_json(NODES) or []:
        status = node_status(folder, node["node_id"])
        progress |= status.get("progress", {})
        if status.get("pid") != node["pid"]:  # the file is from the process that this one replaced
            status = {}
        health, spent = _health(node, status, ended=bool(summary)), status.get("spent", {})
        waited = sum(seconds for label, seconds in spent.items() if label.startswith(WAITING))
        waiting = round(waited / total, 4) if (total := sum(spent.values())) else None
        nodes.append(
            {**node, "health": health, "waiting": waiting, "doing": status.get("doing") if health != "ended" else None}
        )
    live = any(node["health"] in _LIVE for node in nodes)
    facts = {key: (progress | summary).get(key) for key in _FACTS}
    return {"status": summary.get("status") or ("running" if live else "killed"), **facts, "nodes": nodes}


def node_status(folder: RunFolder, node_id: int) -> dict[str, Any]:
    return folder.read_json(f"status/node-{int(node_id)}.json") or {}


def _health(node: dict[str, Any], status: dict[str, Any], ended: bool) -> str:
    if status.get("ended"):
        return "ended"
    if ended or is_gone(node["host"], node["pid"], status.get("born")):
        return "dead"
    if not status:
        return "starting"
    return "ok" if time.time() - status["time"] < SILENT_S else "silent"


def is_gone(host: str, pid: int, born: float | None) -> bool:
    """True if the process was on this host, and has ended."""
    if host != socket.gethostname():
        return False
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        # The id may have gone to another process. A change of the clock shifts the time of birth a little.
        is_another = born is not None and abs(process.create_time() - born) >= 60
        return is_another or process.status() == psutil.STATUS_ZOMBIE
    return True
