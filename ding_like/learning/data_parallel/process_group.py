"""The learners' process group: gloo between hosts, and NCCL on GPUs. torch's default group stays free."""

import os
import threading
from collections.abc import Sequence
from datetime import timedelta
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store
from torch.nn import functional as F

from ding_like.errors import RunError
from ding_like.framework.parallel.launch.settings import NEVER_S
from ding_like.framework.parallel.roles import Seat
from ding_like.framework.parallel.transport.codec import decode
from ding_like.framework.parallel.transport.router import Router
from ding_like.learning.data_parallel.group import Group
from ding_like.learning.data_parallel.interfaces import interface_of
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


class ProcessGroup(Group):
    def __init__(self, store: Store, seat: Seat, host: str, device: torch.device) -> None:
        super().__init__(seat, device)
        self._store = store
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
        if orderly:
            self._backend.shutdown()
        else:
            self._backend.abort()
        del self._backend  # gloo closes its sockets only now

    def add_up(self, vector: Tensor) -> None:
        with self._waiting("their gradients"):
            if vector.is_cpu and self.seat.size > 2:
                self._add_up_by_rank(vector)
            else:
                self._backend.allreduce([vector]).wait()

    def broadcast(self, vector: Tensor) -> None:
        with self._waiting("the data"):
            self._backend.broadcast([vector]).wait()

    def _add_up_by_rank(self, vector: Tensor) -> None:
        """In the order that learners on one host use, and not in gloo's. Each learner sums one part."""
        count = self.seat.size
        parts = F.pad(vector, (0, -len(vector) % count)).view(count, -1)
        self._backend.alltoall_base(own := torch.empty_like(parts), parts, [], []).wait()
        self._backend.allgather([list(parts)], [reduce(torch.add, own)]).wait()
        vector.copy_(parts.view(-1)[: len(vector)])
