"""Sets up two-way links between nodes."""

import atexit
import logging
import queue
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from ding_like.errors import RunError
from ding_like.framework.parallel.transport.introductions import NO_CALL, Introduction
from ding_like.framework.parallel.transport.sockets import LinkClosed, PullSocket, PushSocket
from ding_like.system.activity import GRACE_S
from ding_like.system.clock import Deadline
from ding_like.system.threads import in_thread

logger = logging.getLogger("ding_like")

_MAX_WARNINGS = 3


class Listener(Protocol):
    def is_taken(self, node: int, launch: bytes) -> bool: ...
    def linked(self, node: int, launch: bytes, outlet: PushSocket) -> None: ...
    def received(self, message: memoryview) -> None: ...
    def lost(self, node: int, launch: bytes) -> None: ...
    def fail(self, failure: RunError) -> None: ...


@dataclass(eq=False)
class _Call:
    address: str
    answered: Future[int] = field(default_factory=Future)
    outlet: PushSocket = field(init=False)
    peer: tuple[int, bytes] | None = None

    def fail(self, reason: str) -> None:
        with suppress(InvalidStateError):
            self.answered.set_exception(RunError(f"cannot join the node at {self.address}: {reason}"))


class Connections:
    def __init__(
        self, node_id: int, launch: bytes, address: str, token: bytes, host: str | None = None, timeout: float = 30
    ) -> None:
        """Other nodes dial `host`, if given. A peer's host may be unreachable for `timeout` seconds without harm."""
        self.node_id, self.launch, self._token = node_id, launch, token
        self._drops: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._refusals = 0
        self._inlet = PullSocket(
            address,
            token,
            lambda pipe: self._drops.put(partial(self._pipe_dropped, pipe)),
            self._warn_of_refusal,
            timeout,
        )
        self.bound = self._inlet.address
        self.address = f"tcp://{host}:{self.bound.rpartition(':')[2]}" if host else self.bound
        self._linked: dict[int, tuple[int, bytes]] = {}
        self._awaited: dict[int, _Call] = {}
        self._calls: set[_Call] = set()
        self._threads: list[threading.Thread] = []
        self._closed = False
        atexit.register(self._leave_nng)

    def open(self, listener: Listener) -> None:
        self._listener = listener
        self._threads = [in_thread("receive", self._receive_all), in_thread("drops", self._handle_drops)]

    def call(self, address: str, echo: int = NO_CALL, id_taken: bool = False) -> Future[int]:
        """Dial until the peer listens, and introduce this node. The future's result is the peer's node id."""
        call, number = _Call(address), secrets.randbits(63) + 1
        call.outlet = PushSocket(address, self._token, lambda: self._drops.put(partial(self._outlet_dropped, call)))
        self._calls.add(call)
        if not id_taken:
            self._awaited[number] = call
        in_thread("introduction", partial(self._answer, call, number, echo, id_taken))
        if self._closed:
            self.close()
        return call.answered

    def close(self) -> None:
        self._closed = True
        self._drops.put(None)
        for call in list(self._calls):
            call.fail("the run has ended")
            call.outlet.close()
        self._inlet.close()

    def _leave_nng(self) -> None:
        """Stop the threads at exit. pynng's exit handler then frees nng, which would crash a thread still inside it."""
        self.close()
        deadline = Deadline(GRACE_S)  # a thread that takes longer is stuck elsewhere, such as at the console
        for thread in self._threads:
            deadline.join(thread)

    def _answer(self, call: _Call, number: int, echo: int, id_taken: bool = False) -> None:
        with suppress(LinkClosed):
            call.outlet.send(Introduction(self.node_id, self.launch, number, echo, id_taken, self.address).encode())

    def _receive_all(self) -> None:
        try:
            while not self._closed:
                pipe, message = self._inlet.receive()
                if pipe in self._linked:
                    self._listener.received(message)
                else:
                    self._admit(pipe, message)
                del message  # or a large one would stay in memory until the next comes
        except LinkClosed:
            pass
        except Exception as error:
            self._listener.fail(RunError(f"node {self.node_id} got a bad message: {error}"))

    def _admit(self, pipe: int, message: memoryview) -> None:
        peer = Introduction.decode(message)
        if peer is None or (peer.echo != NO_CALL and peer.echo not in self._awaited):
            self._warn_of_refusal()
            self._inlet.drop(pipe)
            return
        taken = self._listener.is_taken(peer.node, peer.launch)
        if peer.echo == NO_CALL:
            self.call(peer.address, peer.call, taken)
            return
        call = self._awaited.pop(peer.echo)
        if peer.id_taken or taken:
            twice = self.node_id if peer.id_taken else peer.node
            call.fail(f"two nodes have the id {twice}. Give each launcher its own --node-ids.")
            return
        if peer.call != NO_CALL:
            self._answer(call, NO_CALL, peer.call)
        self._linked[pipe] = call.peer = peer.node, peer.launch
        self._listener.linked(*call.peer, call.outlet)
        with suppress(InvalidStateError):
            call.answered.set_result(peer.node)

    def _warn_of_refusal(self) -> None:
        self._refusals += 1
        if self._refusals <= _MAX_WARNINGS:
            more = " Further refusals are not reported." if self._refusals == _MAX_WARNINGS else ""
            logger.warning("Refused a peer that did not prove that it holds the token.%s", more)

    def _handle_drops(self) -> None:
        while (handle := self._drops.get()) and not self._closed:
            handle()

    def _pipe_dropped(self, pipe: int) -> None:
        if peer := self._linked.pop(pipe, None):
            self._listener.lost(*peer)

    def _outlet_dropped(self, call: _Call) -> None:
        # A dropped link is not redialled: messages in flight are lost.
        call.fail("it hung up. Both sides need the same token (DITASK_TOKEN) and the same version of ding_like.")
        if call.peer:
            self._listener.lost(*call.peer)
        call.outlet.close()
        self._calls.discard(call)
