"""The learners' process group: gloo on CPUs, and NCCL on GPUs. torch's default group stays free for the user."""

import os
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

from ding_like.errors import PeerLost, RunError
from ding_like.framework.parallel.launch.settings import NEVER_S
from ding_like.framework.parallel.roles import Seat
from ding_like.framework.parallel.transport.codec import decode
from ding_like.framework.parallel.transport.router import Router
from ding_like.learning.data_parallel.interfaces import interface_of
from ding_like.system.activity import board
from ding_like.system.clock import Deadline


class WireStore(Store):
    """Where the backend swaps addresses. torch's own store would open a port that asks for no token."""

    def __init__(self, router: Router, nodes: Sequence[int], channel: str) -> None:
        """Every learner must create its store before any learner sets a key."""
        super().__init__()
        self._router, self._channel = router, channel
        self._others = [node for node in nodes if node != router.node_id]
        self._values: dict[str, bytes] = {}
        self._changed = threading.Condition()
        router.subscribers[channel] = lambda node, body: self._note(*decode(body))

    def set(self, key: str, value: Any) -> None:
        self._note(key, value := value.encode() if isinstance(value, str) else bytes(value))
        for node in self._others:
            self._router.send(node, self._channel, (key, value))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._values[key]

    def wait(self, keys: list[str], timeout: object = None) -> None:
        with self._changed:
            deadline = Deadline(self._router.start_timeout)
            if not deadline.wait(lambda left: self._changed.wait_for(lambda: self.check(keys), left)):
                raise RunError(f"the learners did not meet in {self._router.start_timeout:g} s (--start-timeout)")

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    def clone(self) -> "WireStore":
        return self

    def _note(self, key: str, value: bytes) -> None:
        with self._changed:
            self._values[key] = value
            self._changed.notify_all()


class ProcessGroup:
    def __init__(self, store: Store, seat: Seat, host: str, device: torch.device) -> None:
        self.seat, self.device, self._store = seat, device, store
        # The launchers tell a slow learner from a lost one, which a time-out here could not.
        patience, backends = timedelta(seconds=NEVER_S), vars(dist)
        if device.type == "cuda":
            torch.cuda.set_device(device)
            if interface := interface_of(host):  # else NCCL listens on an outward interface of its own choice
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")  # without "=", eth1 would match eth10
            kind = backends["ProcessGroupNCCL"]
            options = kind.Options()
        else:
            kind = backends["ProcessGroupGloo"]
            options = kind._Options()
            # by default gloo uses the address that the host's name resolves to
            options._devices = [kind.create_device(hostname=host)]
        options._timeout = patience
        self._backend = kind(store, seat.rank, seat.size, options)

    def close(self, orderly: bool) -> None:
        """Close the group. An `orderly` close may wait for the other members, so use it only if they close too."""
        if orderly:
            self._backend.shutdown()
        else:
            self._backend.abort()
        del self._backend  # gloo closes its sockets only now

    def add_up(self, vector: Tensor) -> None:
        """Sum `vector` over the learners, in place. Every learner gets the same bits."""
        self._wait("their gradients", lambda: self._backend.allreduce([vector]))

    def spread(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Broadcast rank 0's tensors in one message.

        Other ranks pass tensors of equal shapes and types, on any device.
        """
        order = sorted(range(len(tensors)), key=lambda place: -tensors[place].element_size())  # so each is aligned
        sizes = [tensors[place].nbytes for place in order]
        packed = torch.empty(sum(sizes), dtype=torch.uint8, device=self.device)
        views = {
            place: part.view(tensors[place].dtype).view(tensors[place].shape)
            for place, part in zip(order, packed.split(sizes), strict=True)
        }
        if self.seat.rank == 0:
            for place, view in views.items():
                view.copy_(tensors[place].detach())
        self._wait("the data", lambda: self._backend.broadcast([packed]))
        return [views[place] for place in range(len(tensors))]

    def _wait(self, awaited: str, begin: Callable[[], Any]) -> None:
        board.wait(f"the other learners: {awaited}")
        try:
            begin().wait()
        except RuntimeError as error:
            raise PeerLost(f"learner {self.seat.rank} lost its link to the other learners: {error}") from None
        finally:
            board.wait(None)
