"""Guests from another host, which has none of the run's files."""

import signal
import socket
import struct
import threading
from contextlib import contextmanager

import numpy as np

from ding_like.run import read_checkpoint
from tests.cluster.hosts import DAWDLE, finish
from tests.support import read_json, read_metrics, short, until

SLOW = """
import time
from pathlib import Path

from gymnasium.envs.classic_control import CartPoleEnv


class FiveMilliseconds(CartPoleEnv):
    def step(self, action):
        if not Path("/mnt/hurry").exists():
            time.sleep(0.005)
        return super().step(action)
"""
_EVERY_PROTOCOL = socket.htons(3)


@contextmanager
def captured(link):
    """The payload of every TCP packet on the link to a host."""
    packets, ended = [], threading.Event()

    def capture():
        while not ended.is_set():
            try:
                frame = tap.recv(2**17)
            except TimeoutError:
                continue
            if frame[12:14] == b"\x08\x00" and frame[23] == socket.IPPROTO_TCP:
                segment = frame[14 + 4 * (frame[14] & 15) :]
                packets.append(segment[4 * (struct.unpack_from("B", segment, 12)[0] >> 4) :])

    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, _EVERY_PROTOCOL) as tap:
        tap.bind((link, 0))
        tap.settimeout(0.1)
        (thread := threading.Thread(target=capture)).start()
        try:
            yield packets
        finally:
            ended.set()
            thread.join()


def steps_per_second(host, collectors):
    """The best of a few iterations with so many collectors."""
    until(
        lambda: (host.disk / "run/nodes.json").exists() and len(read_json(host.disk / "run/nodes.json")) == collectors
    )
    done = len(read_metrics(host.disk / "run", "learn/loss")) if (host.disk / "run/metrics.jsonl").exists() else 0
    host.wait_for_step(256 * (done + 5))
    return 256 / np.diff([row["wall_s"] for row in read_metrics(host.disk / "run", "learn/loss")[-4:]]).min()


def test_three_guests_triple_the_speed_leave_and_change_nothing_and_the_wire_shows_nothing(hosts):
    n1, n2, _ = hosts
    config = short("ppo", max_env_step=256 * 120, collect={"n_sample": 256}, log={"every": 1}, eval={"every": None})
    config |= {"env": {"id": "slow:FiveMilliseconds", "manager": "base"}, "checkpoint": {"every": 256}}
    n1.put("slow.py", SLOW)
    n1.put("short.json", config)
    with (
        captured("n2") as packets,
        n1.ditask(
            "train", "--config=short.json", "--elastic", "--address=0.0.0.0", "--ports=5000", "--run-dir=run"
        ) as run,
    ):
        alone = steps_per_second(n1, 1)
        with n2.ditask("join", f"tcp://{n1.address}:5000", "--parallel-workers=3") as guest:
            together = steps_per_second(n1, 4)
            sent = read_checkpoint(n1.disk / "run/ckpt/latest.safetensors")["model"]
            steps_per_second(n1, 4)
            assert [node["host"] for node in read_json(n1.disk / "run/nodes.json")] == ["n1", "n2", "n2", "n2"]
            guest.send_signal(signal.SIGKILL)
            guest.wait()
        until(lambda: len(read_json(n1.disk / "run/nodes.json")) == 1)
        n1.put("hurry", "")
        assert "start afresh" not in finish(run)[0]
    print(f"{alone:.0f} steps a second alone, and {together:.0f} with three guests")
    assert together > 3 * alone
    with n1.ditask("train", "--config=short.json", "--run-dir=alone") as whole:
        finish(whole)
    assert len({read_json(n1.disk / name / "summary.json")["weights_sha256"] for name in ("run", "alone")}) == 1

    traffic = b"".join(packets)
    assert len(traffic) > 100_000
    secrets = [
        b"max_env_step",
        b"FiveMilliseconds",
        b"trajectories",
        *(it.tobytes()[:12] for it in sent.values() if it.size > 8),
    ]
    assert [secret for secret in secrets if secret in traffic] == []


def test_a_guest_whose_host_is_cut_off_is_dropped(hosts, alone):
    n1, n2, _ = hosts
    n1.put("slow.py", DAWDLE)
    n1.put("short.json", short("ppo", max_env_step=25_600, use=["slow:dawdle"]))
    flags = "--config=short.json", "--elastic", f"--address={n1.address}", "--ports=5000", "--heartbeat-timeout=3"
    with (
        n1.ditask("train", *flags, "--run-dir=run") as run,
        n2.ditask("join", f"tcp://{n1.address}:5000", "--heartbeat-timeout=3") as guest,
    ):
        until(lambda: (file := n1.disk / "run/nodes.json").exists() and len(read_json(file)) == 2)
        with n2.cut_off():
            until(lambda: len(read_json(n1.disk / "run/nodes.json")) == 1)
            assert "is lost" in finish(guest, code=1)[0]
        n1.put("hurry", "")
        finish(run)
    assert read_json(n1.disk / "run/summary.json")["weights_sha256"] == alone("ppo", max_env_step=25_600)
