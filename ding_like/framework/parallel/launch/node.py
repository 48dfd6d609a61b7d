"""The entry point of a node process: it connects to the other nodes, runs `main` and reports the outcome."""

import faulthandler
import os
import pickle
import signal
import sys
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ding_like.errors import PeerLost
from ding_like.framework.parallel.events.bus import Bus
from ding_like.framework.parallel.events.emitter import install_bus
from ding_like.framework.parallel.launch.control_pipe import ControlPipe, Dismissed, run_ended
from ding_like.framework.parallel.launch.exit_reports import Failure, explain
from ding_like.framework.parallel.launch.log_forwarder import CarriedStream, LogForwarder
from ding_like.framework.parallel.launch.node_group import Order
from ding_like.framework.parallel.launch.recovery import run_with_retries
from ding_like.framework.parallel.launch.settings import Launch
from ding_like.framework.parallel.roles import Role
from ding_like.framework.parallel.transport.connections import Connections
from ding_like.framework.parallel.transport.introductions import generation_of
from ding_like.framework.parallel.transport.pickling import dumps
from ding_like.framework.parallel.transport.router import Router, using_router
from ding_like.run.logs import NodeLog, logging_node
from ding_like.run.options import RunOptions, using_options
from ding_like.system.activity import board
from ding_like.system.console import console, fill_closed_streams
from ding_like.system.env_programs import marking
from ding_like.system.interrupts import Interrupted, asked_to_stop
from ding_like.system.process_marks import set_mark
from ding_like.system.signals import STOP_SIGNALS
from ding_like.system.threads import cap_node
from ding_like.values import tensors

_for_good = ExitStack()


@dataclass(frozen=True)
class NodeSpec:
    launch: Launch
    node_id: int
    order: Order
    folder: Path
    mark: int
    token: bytes = field(repr=False)
    main: bytes = field(repr=False)
    environ: dict[str, str] = field(repr=False)

    @property
    def rank(self) -> int:
        """The node's index among all the nodes of the run."""
        return self.order.members.index(self.node_id)

    @property
    def options(self) -> RunOptions:
        return self.order.options[self.node_id]

    @property
    def stem(self) -> Path:
        """The path of the node's files without a suffix. A replacement node gets a different one."""
        return self.folder / f"{self.rank}-{generation_of(self.order.identity)}"

    @property
    def crash_file(self) -> Path:
        return self.stem.with_suffix(".crash")

    @property
    def activity_file(self) -> Path:
        return self.stem.with_suffix(".activity")


def run_node(pipe: ControlPipe, spec: NodeSpec) -> None:
    """Run a node, as mpire's task. This never raises, because mpire hangs on an exception that it cannot pickle."""
    fill_closed_streams(_for_good)
    forwarder = LogForwarder(pipe.send)
    if spec.launch.sends_console:
        sys.stdout, sys.stderr = (CarriedStream(forwarder, name, getattr(sys, name)) for name in ("stdout", "stderr"))
    with logging_node(spec.node_id, prefixed=spec.rank > 0) as log:
        pipe.on_folder = lambda path: log.move_to(path) if path else log.forward_to(forwarder.take)
        kind, value = _run_main(pipe, spec, log)
        log.note(value.message if kind == "failed" else f"main {kind}")
        log.flush()
        if pipe.router is not None and kind != "failed":
            pipe.router.say_goodbye(value if kind == "interrupted" else None)
        forwarder.flush()
        pipe.send(kind, value)
        pipe.dismissed.wait()
        if pipe.router is not None:
            pipe.router.close(run_ended())


def _run_main(pipe: ControlPipe, spec: NodeSpec, log: NodeLog) -> tuple[str, Any]:
    launch, order = spec.launch, spec.order

    def fail(error: BaseException) -> None:
        """Report a failure from another thread straight to the launcher, since `main` may be blocked."""
        log.note(explain(error))
        pipe.send("failed", Failure.of(error))

    try:
        with pipe.interruptible():
            _prepare_process(spec)
            address, host = launch.listen_address(spec.node_id, spec.stem), launch.advertised(order.host)
            connections = Connections(spec.node_id, order.identity, address, spec.token, host, launch.heartbeat_timeout)
            pipe.router = router = Router(connections, order.members, order.topology, launch.start_timeout)
            router.on_failure, router.takes_guests = fail, spec.options.elastic
            install_bus(Bus(router, fail))
            log.note(f"listening on {connections.address}")
            router.shake_hands(pipe.ask("listening", connections.address), () if launch.joins else launch.targets)
            if router.attached:  # wait for the siblings, or the attached run might end while one still dials it
                pipe.ask("attached", None)
            with using_router(router), using_options(spec.options):
                main, args, kwargs = pickle.loads(spec.main)
                result = run_with_retries(partial(main, *args, **kwargs))
        return "returned", dumps(result, f"what main returned on node {spec.node_id}")
    except Interrupted as interrupt:
        return "interrupted", int(interrupt.signum)
    except Dismissed:
        return "failed", Failure(PeerLost, str(run_ended()))
    except BaseException as error:
        if signum := asked_to_stop():
            return "interrupted", int(signum)
        if isinstance(error, SystemExit) and not error.code:
            return "returned", pickle.dumps(None)
        return "failed", Failure.of(error)


def _prepare_process(spec: NodeSpec) -> None:
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    os.environ.update(spec.environ)
    set_mark(spec.mark)
    marking.inherit()
    console.inherit()
    board.publish(spec.activity_file)
    faulthandler.enable(os.open(spec.crash_file, os.O_WRONLY | os.O_CREAT), all_threads=True)
    # With a busy main thread, each message would wait for the GIL for the default 5 ms.
    sys.setswitchinterval(0.0005)
    roles = spec.options.roles
    cap_node(learns=Role.LEARNER in roles[spec.rank] if roles else spec.rank == 0)
    # Reseed, or the children of the fork server would all draw the same numbers.
    np.random.seed()
    if "torch" in sys.modules:
        tensors.torch_module().default_generator.seed()
