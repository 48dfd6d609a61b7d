"""What the learners do together, whichever way their tensors travel."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ding_like.errors import PeerLost
from ding_like.framework.parallel.roles import Seat
from ding_like.system.activity import board


class Group(ABC):
    def __init__(self, seat: Seat, device: torch.device) -> None:
        self.seat, self.device = seat, device

    @abstractmethod
    def add_up(self, vector: Tensor) -> None:
        """Sum `vector` over the learners, in place. Every learner gets the same bits."""

    @abstractmethod
    def broadcast(self, vector: Tensor) -> None:
        """Overwrite `vector` with that of rank 0."""

    @abstractmethod
    def close(self, orderly: bool) -> None:
        """An `orderly` close may wait for the other members, so use it only if they close too."""

    def spread(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Broadcast rank 0's tensors in one message.

        Other ranks pass tensors of equal shapes and types, on any device.
        """
        order = sorted(range(len(tensors)), key=lambda place: -tensors[place].element_size())  # so each is aligned
        sizes = [tensors[place].nbytes for place in order]
        packed = torch.empty(sum(sizes), dtype=torch.uint8, device=self.device)
        views = {
            place: part.view(tensors[place].dtype).view(tensors[place].shape)
            for place, part in zip(order, packed.split_with_sizes(sizes), strict=True)
        }
        if self.seat.rank == 0:
            for place, view in views.items():
                view.copy_(tensors[place].detach())
        self.broadcast(packed)
        return [views[place] for place in range(len(tensors))]

    @contextmanager
    def _waiting(self, awaited: str) -> Iterator[None]:
        board.wait(f"the other learners: {awaited}")
        try:
            yield
        except (RuntimeError, OSError, EOFError) as error:
            raise PeerLost(f"learner {self.seat.rank} lost its link to the other learners: {error!r}") from None
        finally:
            board.wait(None)
