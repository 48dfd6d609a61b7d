"""The protocol between the lead and the extra learners. Messages use the router, and tensors a `Group`.

Before each iteration's steps the lead sends all that its middleware may have changed: weights, buffers, frozen
parts, the normaliser and the config. It sends the model again after `before_updates`, which may draw random numbers.
Optimisers and target networks are sent once, and then keep step by themselves.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ding_like.config.seeds import generator
from ding_like.data.lazy_batch import Batch, as_tree
from ding_like.framework.parallel.roles import Seat
from ding_like.framework.parallel.transport.router import Router
from ding_like.framework.runtime.exchange import TICKETS
from ding_like.framework.scope import running_scope
from ding_like.learning.data_parallel.group import Group
from ding_like.learning.data_parallel.process_group import ProcessGroup, WireStore
from ding_like.learning.data_parallel.shared_memory import SharedMemoryGroup, meet_on_one_host
from ding_like.learning.device import allowed_gpus, assign_gpus, checked_gpu, generators_for, gpu_uuid
from ding_like.learning.learner import Learner
from ding_like.learning.minibatch_share import Share, share_of
from ding_like.run.plain_config import plain
from ding_like.system.clock import Deadline
from ding_like.values.tree import Tree, map_leaves

_CHANGING = ("learn", "user")


class Member:
    group: Group
    leads = False

    def __init__(self, learner: Learner, router: Router, nodes: Sequence[int], key: int) -> None:
        """`key` is the trainer's place in the pipeline."""
        self.is_in_step = False
        """False until the further learners have the lead's whole state."""
        self._learner, self._router, self._nodes, self._key = learner, router, nodes, key
        self._channel = f"learners/{key}"
        self._store = WireStore(router, nodes, f"{self._channel}/store")
        self._seat = Seat(nodes.index(router.node_id), len(nodes))

    def close(self) -> None:
        """Shut the process group down. If an error or a signal ends the run, the other learners are not waited for."""
        self.group.close(orderly=sys.exception() is None)

    def add_up(self, vector: Tensor) -> None:
        self.group.add_up(vector)

    def _form_group(self) -> None:
        router, device = self._router, self._learner.device
        nearby = meet_on_one_host(router, self._nodes, self._channel) if device.type == "cpu" else None
        self.group = nearby or ProcessGroup(self._store, self._seat, router.host, device)

    def _announce(self, value: Any = None) -> Any:
        """Return the lead's plain value."""
        if isinstance(self.group, SharedMemoryGroup):
            return self.group.announce(value)
        if not self.leads:
            return self._router.receive(self._nodes[0], self._channel, "a minibatch")
        self._tell(self._channel, value)
        return value

    def _tell(self, channel: str, value: Any) -> None:
        for node in self._nodes[1:]:
            self._router.send(node, channel, value)

    def _spread_model(self) -> None:
        weights = self._learner.weights
        self.group.broadcast(weights.flat)
        if buffers := [buffer for _, buffer in weights.buffers()]:
            for buffer, leads in zip(buffers, self.group.spread(buffers), strict=True):
                buffer.copy_(leads)

    def _share(self, batch: Tree) -> Share:
        spread = iter(self.group.spread(_tensors_in(batch)))
        return share_of(map_leaves(lambda _: next(spread), batch), self._seat, self._learner.policy.memory is not None)


class Leader(Member):
    leads = True

    def assemble(self) -> None:
        router, others, device = self._router, self._nodes[1:], self._learner.device
        self._tell(TICKETS, {"assist": self._key, "nodes": list(self._nodes)})
        self._tell(self._channel, on_gpus := device.type == "cuda")
        deadline = Deadline(router.start_timeout)
        allowed = [router.receive(node, self._channel, "its set-up", deadline) for node in others]
        numbers = assign_gpus(gpu_uuid(device.index), allowed) if on_gpus else [None] * len(others)
        for node, number in zip(others, numbers, strict=True):
            router.send(node, self._channel, number)
        self._form_group()
        self._sent: dict[str, Any] = {}
        self._layout: Tree = {}

    def shares(self, batches: Iterable[Batch], env_step: int) -> Iterator[Share]:
        """Send the lead's state to the other learners, and return an iterator over its own minibatch shares.

        Call this before the iteration's training changes any state.
        """
        learner = self._learner
        settings = {name: learner.policy.cfg[name] for name in _CHANGING}
        ticket = {"assist": self._key, "env_step": env_step, "freezing": learner.freezing(), **learner.statistics()}
        if settings != self._sent:
            ticket["settings"] = self._sent = plain(settings)
        self._tell(TICKETS, ticket | ({} if self.is_in_step else {"state": learner.state_dict()}))
        self.is_in_step = True
        self._spread_model()
        return self._deal(batches)

    def _deal(self, batches: Iterable[Batch]) -> Iterator[Share]:
        self._spread_model()
        for batch in map(as_tree, batches):
            layout = map_leaves(lambda leaf: [str(leaf.dtype).removeprefix("torch."), *leaf.shape], batch)
            self._announce({} if layout == self._layout else layout)
            self._layout = layout
            yield self._share(batch)
        self._announce(None)


class Assistant(Member):
    def assemble(self) -> None:
        router, learner, lead = self._router, self._learner, self._nodes[0]
        name, on_gpus = learner.policy.cfg.learn.device, router.receive(lead, self._channel, "its device")
        router.send(lead, self._channel, allowed_gpus(name) if on_gpus else [])
        number = router.receive(lead, self._channel, "the other learners")
        learner.device = checked_gpu(name, number) if on_gpus else torch.device("cpu")
        self._form_group()
        self._blanks: Tree = {}
        # The trainer's setup() and close() run on the lead alone.
        running_scope.get().lifetimes.callback(learner.join, None)

    def follow(self, ticket: dict[str, Any]) -> None:
        learner, cfg = self._learner, self._learner.policy.cfg
        for name, settings in ticket.get("settings", {}).items():
            cfg[name].update(settings)
        if "state" in ticket:
            learner.load_state_dict(ticket["state"])
        # With the lead's generator every share would get the same noise, and no checkpoint holds this node's.
        seed = int(generator(cfg.seed, "learners", self._seat.rank, ticket["env_step"]).integers(2**63))
        for each in generators_for(learner.device):
            each.manual_seed(seed)
        learner.set_freezing(ticket["freezing"])
        if "normalizer" in ticket:
            learner.normalizer.load(ticket["normalizer"])
        self._spread_model()
        learner.update((), ticket["env_step"])

    def shares(self, batches: Iterable[Batch], env_step: int) -> Iterator[Share]:
        self._spread_model()
        while (layout := self._announce()) is not None:
            self._blanks = map_leaves(_blank, layout) if layout else self._blanks
            yield self._share(self._blanks)


def _blank(form: list[Any]) -> Tensor:
    return torch.empty(form[1:], dtype=getattr(torch, form[0]), device="meta")


def _tensors_in(batch: Tree) -> list[Tensor]:
    found: list[Tensor] = []
    map_leaves(found.append, batch)
    return found
