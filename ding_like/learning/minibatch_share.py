"""A learner's part of a minibatch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ding_like.framework.parallel.roles import Seat
from ding_like.values.tree import Tree, leaves, map_leaves


class Share(NamedTuple):
    batch: Tree
    rows: range
    total: int
    copies: int
    """How many learners have these rows."""

    def joined(self, means: Tensor, by_row: Tensor, add_up: Callable[[Tensor], None]) -> Tensor:
        """Combine all learners' shares into the whole minibatch's `means`, followed by its `by_row` (may be empty).

        It overwrites `means`.
        """
        whole = means.mul_(len(self.rows) / self.total)
        if by_row.numel():
            whole = torch.cat([whole, F.pad(by_row, (self.rows.start, self.total - self.rows.stop))])
        add_up(whole.div_(self.copies) if self.copies > 1 else whole)
        return whole


def share_of(batch: Tree, seat: Seat, is_recurrent: bool) -> Share:
    """Return this learner's share of a minibatch. A recurrent model's minibatch is split into whole sequences."""
    if "sequence" in batch:
        return _share_of_replayed(batch, seat)
    steps, total = batch["first"].shape if is_recurrent else (1, len(next(leaves(batch))[1]))
    if total < seat.size or steps * total < 2 * seat.size:  # batch norm cannot train on one row
        return Share(batch, range(total), total, seat.size)
    rows = seat.share(total)
    own = slice(rows.start, rows.stop)

    def cut(leaf: Tensor) -> Tensor:
        return leaf[own] if steps == 1 else torch.unflatten(leaf, 0, (steps, total))[:, own].flatten(0, 1)

    apart = (
        {"first": batch["first"][:, own], "state": map_leaves(lambda leaf: leaf[own], batch["state"])}
        if is_recurrent
        else {}
    )
    share = map_leaves(cut, {name: it for name, it in batch.items() if name not in apart}) | apart
    whole = {name: it for name, it in batch.items() if isinstance(it, Tensor) and it.dim() == 1 and name not in apart}
    return Share(share | {"whole": whole}, rows, total, 1)


def _share_of_replayed(batch: Tree, seat: Seat) -> Share:
    """In sequences from replay, each leaf has one sequence's part after the other's."""
    count, length = batch["sequence"]["at"].shape
    if count < seat.size or count * length < 2 * seat.size:
        return Share(batch, range(count * length), count * length, seat.size)
    own = seat.share(count)
    share = map_leaves(lambda leaf: leaf.unflatten(0, (count, -1))[own.start : own.stop].flatten(0, 1), batch)
    whole = {name: it for name, it in batch.items() if isinstance(it, Tensor) and it.dim() == 1}
    return Share(share | {"whole": whole}, range(own.start * length, own.stop * length), count * length, 1)
