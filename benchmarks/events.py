"""An event's round trip, and the speed of 8 MB arrays, beside bare pynng between the same two processes."""

import argparse
import queue
import tempfile
import time
from statistics import median

import numpy as np
import pynng
from pynng import ffi

from ding_like.framework import Parallel, task

TRIPS, ARRAYS = 3000, 100
SMALL, LARGE = bytes(100), np.ones(10**6)


def timed(fn, *args):
    start = time.perf_counter()
    fn(*args)
    return time.perf_counter() - start


def bare_trips(socket, first):
    for _ in range(TRIPS):
        socket.send(SMALL if first else socket.recv())
        if first:
            socket.recv()


def bare_arrays(socket, first):
    """With no copy beyond the one into nng's message, which is the fastest that pynng goes."""
    for _ in range(ARRAYS):
        socket.send(ffi.from_buffer(LARGE)) if first else socket.recv_msg()
    socket.recv() if first else socket.send(SMALL)


def event_trips(first):
    """Node 1 answers from a listener."""
    for _ in range(TRIPS * first):
        task.emit("ping", SMALL, only_remote=True)
        task.wait_for("pong")
    task.emit("over", only_remote=True) if first else task.wait_for("over")


def event_arrays(first, answers):
    for _ in range(ARRAYS):
        task.emit("array", LARGE, only_remote=True) if first else answers.get()
    task.wait_for("all here") if first else task.emit("all here", only_remote=True)


def node(address, rounds):
    first, answers = task.router.node_id == 0, queue.SimpleQueue()
    with task.start(), pynng.Pair0(**{"listen" if first else "dial": address}, block_on_dial=False) as socket:
        task.on("ping", lambda payload: task.emit("pong", payload, only_remote=True))
        task.on("array", lambda array: answers.put(array[-1]))
        measures = [(bare_trips, socket, first), (event_trips, first)]
        measures += [(bare_arrays, socket, first), (event_arrays, first, answers)]
        return [[timed(*measure) for measure in measures] for _ in range(rounds + 1)][1:]  # the first warms up


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        seconds = np.array(Parallel.runner(2)(node, f"ipc://{folder}/bare", rounds)[0])
    print(f"\nEvents on ipc, medians of {rounds} interleaved rounds")
    for name, bare, ours, show in [
        ("round trip of 100 B", *seconds.T[:2], lambda spent: f"{spent / TRIPS * 1e6:.0f} us"),
        ("8 MB arrays", *seconds.T[2:], lambda spent: f"{ARRAYS * LARGE.nbytes / spent / 1e9:.2f} GB/s"),
    ]:
        ratios = ours / bare
        print(
            f"  {name:20} bare pynng {show(median(bare))}, ding_like {show(median(ours))}: "
            f"{median(ratios):.2f} x the time ({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    main()
