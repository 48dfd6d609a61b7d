"""Carries messages between nodes: each arrives once and in order, or the run fails.

Only the router knows the topology. Sequence numbers are kept for each source and destination, so a loss anywhere on the
way is noticed, even at a star's hub. *Members* are the nodes under one supervisor. Any other peer was connected by
`--attach-to`, from either side, and has a direct link. A member that replaces a lost one has direct links too.
In an elastic run the other peers are *guests*, which are linked to the lead alone, and may vanish.
"""

import queue
import struct
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any
from urllib.parse import urlsplit

from ding_like.errors import PeerLost, RunError
from ding_like.framework.parallel.transport.codec import Encoded, decode
from ding_like.framework.parallel.transport.connections import Connections
from ding_like.framework.parallel.transport.introductions import generation_of, launcher_of
from ding_like.framework.parallel.transport.mailbox import Mailbox
from ding_like.framework.parallel.transport.sockets import Frame, LinkClosed, PushSocket
from ding_like.system.activity import board
from ding_like.system.clock import Deadline
from ding_like.system.interrupts import Interrupted
from ding_like.system.threads import in_thread
from ding_like.values.packing import aligned

_ENVELOPE = struct.Struct("<IIQH")  # source, destination, sequence number, length of the channel's name
_READY, _GOODBYE, _FAREWELL, _JOIN = "ready", "goodbye", "farewell", "join"
_GENERATION_SHIFT = 44
"""A replacement's sequence numbers start above all of the lost node's, so that node's late messages are dropped."""


class Away(Exception):
    """The node is a guest that has left, or it is lost and will be replaced, for which `Router.admit` waits."""


class _Returned(Exception):
    """A peer's `main` has returned."""


@dataclass(eq=False)
class _Peer:
    launch: bytes
    first: int
    outlet: PushSocket | None = None
    admitted: bool = True
    hello: Any = None
    left: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)
    mailbox: Mailbox = field(default_factory=Mailbox)
    farewell: queue.SimpleQueue[None] = field(default_factory=queue.SimpleQueue)

    def __post_init__(self) -> None:
        self.sent = self.received = self.first

    def count(self) -> None:
        self.sent += 1

    def hang_up(self) -> None:
        """Close the socket to this peer. A send to an unreachable host would otherwise block for 15 minutes."""
        if self.outlet is not None:
            self.outlet.close()


class Router:
    def __init__(self, connections: Connections, members: Sequence[int], topology: str, start_timeout: float) -> None:
        self.node_id, self.members, self.topology = connections.node_id, list(members), topology
        self.start_timeout = start_timeout
        self.attached = self.takes_guests = False
        self.replaces = generation_of(connections.launch) > 0
        """Whether this node must ask the lead to join, since it takes a lost one's place or is a guest."""
        self.replaceable: frozenset[int] = frozenset()
        """The members that the launcher replaces if they are lost. Messages to a lost one are dropped meanwhile."""
        self._join_requests = Mailbox()
        self.failure: RunError | None = None
        self.subscribers: dict[str, Callable[[int, memoryview], None]] = {}
        """A callback for each channel. It runs on the receive thread, so it must never block."""
        self.on_leave: Callable[[int], None] = lambda node: None
        self.on_return: Callable[[], None] | None = None
        self.on_failure: Callable[[RunError], None] = lambda failure: None
        self._connections, self._hub = connections, members[0]
        reachable = [] if topology == "alone" else members
        self._peers = {node: self._new_peer(connections.launch) for node in reachable if node != self.node_id}

    @property
    def peers(self) -> list[int]:
        """The nodes that can be reached, and whose `main` still runs."""
        return [node for node, peer in list(self._peers.items()) if not peer.left]

    @property
    def host(self) -> str:
        """An address of this host at which the other nodes reach it."""
        bound, told = (urlsplit(it) for it in (self._connections.bound, self._connections.address))
        if bound.scheme != "tcp":
            return "127.0.0.1"
        return str(told.hostname if bound.hostname in ("0.0.0.0", "::") else bound.hostname)

    @property
    def deserted(self) -> bool:
        return bool(self._peers) and not self.peers

    @property
    def asking_to_join(self) -> list[int]:
        return [node for node in self.replaceable if self._peers[node].hello is not None]

    @property
    def guests_asking(self) -> dict[int, Any]:
        """The `hello` of each guest that has called `ask_to_join`, and has had no answer."""
        peers = list(self._peers.items())
        return {node: it.hello for node, it in peers if it.hello is not None and not it.left and self.is_guest(node)}

    def is_guest(self, node: int) -> bool:
        return self.takes_guests and node not in self.members

    def answer_guest(self, node: int, channel: str, value: Any) -> None:
        self._peers[node].hello = None
        self.send(node, channel, value)

    def drop_guest(self, node: int) -> None:
        if (peer := self._peers.get(node)) and self.is_guest(node):
            peer.left = True
            peer.mailbox.end(Away())
            peer.hang_up()
            self.on_leave(node)

    def ask_to_join(self, node: int, hello: Any) -> None:
        self.send(node, _JOIN, hello)

    def admit(self, node: int) -> Any:
        """Wait until `node`'s replacement calls `ask_to_join`, and return its `hello`. Receive from it only then."""
        board.wait(f"node {node}: its replacement")
        try:
            while (peer := self._peers[node]).hello is None:
                if isinstance(
                    request := self._join_requests.get(str(node), Deadline(self.start_timeout)), BaseException
                ):
                    raise request
        except queue.Empty:
            raise self._gave_up(f"node {node}", "its replacement") from None
        finally:
            board.wait(None)
        hello, peer.hello, peer.admitted = peer.hello, None, True
        return hello

    def shake_hands(self, addresses: Mapping[int, str], attach_to: Sequence[str] = ()) -> None:
        """Return once every member, and every node to attach to, can be sent to."""
        deadline, rank = Deadline(self.start_timeout), self.members.index(self.node_id)
        self.attached = bool(attach_to)
        self._connections.open(self)
        earlier = {"mesh": self.members[:rank], "star": self.members[: min(rank, 1)], "alone": []}[self.topology]
        called = [*(addresses[node] for node in (self._peers if self.replaces else earlier)), *attach_to]
        for address, answer in [(address, self._connections.call(address)) for address in called]:
            board.wait(f"the node at {address} to answer")
            try:
                node = deadline.get(answer.result)
            except TimeoutError:
                raise self._gave_up(f"the node at {address}", "it to answer") from None
            if node not in self.members:  # once it is ready, this node gets its events too
                self.receive(node, _READY, "its answer", deadline)
        board.wait(None)
        if self.replaces:
            return
        # Each caller reports once it is linked. A star's hub then answers, to show that it can relay to every node.
        for node in earlier:
            self.send(node, _READY, None)
        if self.topology == "mesh" or (self.topology == "star" and rank == 0):
            for node in self.members[rank + 1 :]:
                self.receive(node, _READY, "its start", deadline)
        if self.topology == "star":
            self.tell_members(_READY, None) if rank == 0 else self.receive(self._hub, _READY, "its start", deadline)

    def send(self, node: int, channel: str, value: Any) -> None:
        self.send_frame(node, channel, Encoded(value))

    def tell_members(self, channel: str, value: Any) -> None:
        frame = Encoded(value)
        for node in self.members:
            if node in self._peers:
                self.send_frame(node, channel, frame)

    def send_frame(self, node: int, channel: str, frame: Frame) -> None:
        """Send an encoded message. Sending to a node that has left is not an error."""
        peer, (length, name) = self._peers[node], _padded(channel)
        outlet = self._way_to(peer)
        assert outlet is not None
        try:
            with peer.lock:
                outlet.send(_ENVELOPE.pack(self.node_id, node, peer.sent, length) + name, frame, peer.count)
        except LinkClosed:
            if self.failure or not (peer.left or node in self.replaceable or self.is_guest(node)):
                raise self.failure or self._lost(node) from None

    def receive(self, node: int, channel: str, awaited: str, deadline: Deadline | None = None) -> Any:
        """Return the next value from `node`, or raise if that node ends. `awaited` names the value in errors."""
        if not (peer := self._peers[node]).admitted:
            raise Away
        board.wait(f"node {node}: {awaited}")
        try:
            item = peer.mailbox.get(channel, deadline)
        except queue.Empty:
            raise self._gave_up(f"node {node}", awaited) from None
        finally:
            board.wait(None)
        if isinstance(item, _Returned):
            raise RunError(f"main returned on node {node} while node {self.node_id} was waiting for {awaited}")
        if isinstance(item, BaseException):
            raise item
        return decode(item)

    def say_goodbye(self, signum: int | None) -> None:
        """Tell the peers that `main` has returned or was interrupted. The router keeps relaying until `close()`."""
        deadline = Deadline(self.start_timeout)
        if self.on_return and signum is None:
            with suppress(RunError):
                self.on_return()
        peers = [(node, peer) for node, peer in list(self._peers.items()) if self._way_to(peer)]
        for node, _ in peers:
            self._tell(node, _GOODBYE, signum)
        # Closing a socket drops unsent messages, so wait for attached peers to confirm. Members need not confirm: they
        # stay open until the launcher has heard from all.
        for node, peer in peers:
            if node not in self.members and not self.takes_guests:
                with suppress(queue.Empty):
                    deadline.get(partial(peer.farewell.get, True))

    def close(self, failure: RunError) -> None:
        """End every wait and every later call with `failure`."""
        self.failure = self.failure or failure
        self._join_requests.end(self.failure)
        for node, peer in list(self._peers.items()):
            peer.mailbox.end(self.failure)
            peer.farewell.put(None)
            self.on_leave(node)
        self._connections.close()

    # `Connections` calls the following methods from its threads.

    def is_taken(self, node: int, launch: bytes) -> bool:
        if node in self.members:
            return launcher_of(launch) != launcher_of(self._connections.launch)
        return node in self.peers and self._peers[node].launch != launch

    def linked(self, node: int, launch: bytes, outlet: PushSocket) -> None:
        if (old := self._peers.get(node)) is None or old.launch != launch:
            new = self._new_peer(launch, outlet)
            new.admitted = old is None or node not in self.members or new.first == old.first
            self._peers[node] = new
            if old is not None and not new.admitted:
                old.mailbox.end(Away())
                old.hang_up()
                self.on_leave(node)
        self._peers[node].outlet = self._peers[node].outlet or outlet
        if node not in self.members:
            self._tell(node, _READY, None)

    def received(self, message: memoryview) -> None:
        source, destination, sequence, length = _ENVELOPE.unpack_from(message)
        if destination != self.node_id:
            if outlet := self._peers[destination].outlet:
                with suppress(LinkClosed):  # the lost link is reported separately
                    outlet.send(message)
            return
        peer = self._peers[source]
        if sequence < peer.first:
            return
        if sequence != peer.received:
            raise ValueError(f"number {sequence} came from node {source} where {peer.received} was due")
        peer.received += 1
        channel = str(message[_ENVELOPE.size : _ENVELOPE.size + length], "utf-8")
        body = message[aligned(_ENVELOPE.size + length) :]
        if subscriber := self.subscribers.get(channel):
            subscriber(source, body)
        elif channel == _GOODBYE:
            self._take_leave(source, peer, decode(body))
        elif channel == _JOIN:
            peer.hello = decode(body)
            if not self.is_guest(source):
                self._join_requests.put(str(source), body)
        elif channel == _FAREWELL:
            peer.farewell.put(None)
        else:
            peer.mailbox.put(channel, body)

    def lost(self, node: int, launch: bytes) -> None:
        if (peer := self._peers[node]).launch == launch:
            peer.farewell.put(None)
            if self.is_guest(node):
                self.drop_guest(node)
            elif node in self.replaceable:
                peer.mailbox.end(Away())
            elif not peer.left:
                self.fail(self._lost(node))
            peer.hang_up()

    def fail(self, failure: RunError) -> None:
        if self.failure is None:
            self.close(failure)
            self.on_failure(failure)

    def _new_peer(self, launch: bytes, outlet: PushSocket | None = None) -> _Peer:
        return _Peer(launch, max(map(generation_of, (launch, self._connections.launch))) << _GENERATION_SHIFT, outlet)

    def _take_leave(self, node: int, peer: _Peer, signum: int | None) -> None:
        member = node in self.members
        if self.is_guest(node):
            peer.left = True
            in_thread("guest", partial(self.drop_guest, node))  # closing a socket may block
            return
        if signum is not None and not member:
            self.fail(RunError(f"node {node}, of another launcher, was interrupted"))
            return
        peer.left = True
        peer.mailbox.end(_Returned() if signum is None else Interrupted(signum))
        self.on_leave(node)
        if not member:
            in_thread("farewell", partial(self._tell, node, _FAREWELL, None))

    def _way_to(self, peer: _Peer) -> PushSocket | None:
        """Return the socket that leads to `peer`, directly or through the hub. It is None only before the handshake."""
        relayed = self.topology == "star" and self.node_id != self._hub
        return peer.outlet or (self._peers[self._hub].outlet if relayed else None)

    def _tell(self, node: int, channel: str, value: Any) -> None:
        with suppress(RunError):
            self.send(node, channel, value)

    def _lost(self, node: int) -> PeerLost:
        outlet = self._peers[node].outlet
        where = f" at {outlet.address}" if outlet and outlet.address.startswith("tcp") else ""
        return PeerLost(
            f"node {self.node_id} lost its link to node {node}{where}, which has failed or cannot be reached"
        )

    def _gave_up(self, whom: str, awaited: str) -> RunError:
        return RunError(
            f"node {self.node_id} gave up on {whom} after waiting {self.start_timeout:g} s for {awaited}. "
            "Allow more with --start-timeout."
        )


@cache
def _padded(channel: str) -> tuple[int, bytes]:
    name = channel.encode()
    return len(name), name.ljust(aligned(_ENVELOPE.size + len(name)) - _ENVELOPE.size, b"\0")


_current: list[Router] = []


def current_router() -> Router | None:
    """This process's router, if it is a node."""
    return _current[-1] if _current else None


@contextmanager
def using_router(router: Router) -> Iterator[None]:
    _current.append(router)
    try:
        yield
    finally:
        _current.pop()
