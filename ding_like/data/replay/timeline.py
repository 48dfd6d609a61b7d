"""`Timeline`: which rows of a replay come before and after a row in its episode."""

import numpy as np
from numpy.typing import NDArray

from ding_like.data.replay.buffer import ReplayBuffer, ring_of
from ding_like.data.replay.order import EPISODE, ONE_STEP, TIME, Numbers, find
from ding_like.data.replay.ring import Ring
from ding_like.errors import PipelineError


class Timeline:
    """From now on `buffer` holds single steps in their order. Rows are named by their numbers in `buffer.held`."""

    def __init__(self, buffer: ReplayBuffer) -> None:
        if buffer.held and not buffer.keeps_order:
            raise PipelineError("the replay was filled without its steps' order. Build its learner before you fill it.")
        buffer.keeps_order = True
        self._buffer = buffer
        self._ring: Ring | None = None
        self._latest: dict[int, int] = {}
        """The time of each episode's latest step."""
        self._seen = self._pruned_at = 0

    def steps_before(self, numbers: Numbers) -> Numbers:
        """How many steps each row's episode had before it, whether or not they are still held."""
        steps: Numbers = (self._buffer.read(TIME, numbers) - self._buffer.read(EPISODE, numbers)) // ONE_STEP
        return steps

    def steps_after(self, numbers: Numbers) -> Numbers:
        """How many steps each row's episode has had since."""
        self._catch_up()
        latest = np.array([self._latest[episode] for episode in self._buffer.read(EPISODE, numbers).tolist()])
        steps: Numbers = (latest - self._buffer.read(TIME, numbers)) // ONE_STEP
        return steps

    def around(self, numbers: Numbers, offsets: Numbers) -> tuple[Numbers, NDArray[np.bool_]]:
        """The rows that are `offsets [B, K]` steps after `numbers [B]`, and whether the episode's step is held.

        Where it is not, the row is the one from `numbers`.
        """
        read, own = self._buffer.read, numbers[:, None]
        found, exists = find(ring_of(self._buffer), read(TIME, own) + offsets * ONE_STEP)
        exists &= read(EPISODE, found) == read(EPISODE, own)
        return np.where(exists, found, own), exists

    def _catch_up(self) -> None:
        ring, read = ring_of(self._buffer), self._buffer.read
        if ring is not self._ring:
            self._ring, self._latest, self._seen = ring, {}, 0
        new, self._seen = np.arange(max(self._seen, ring.held.start), ring.held.stop), ring.held.stop
        self._latest.update(zip(read(EPISODE, new).tolist(), read(TIME, new).tolist(), strict=True))
        if self._seen > self._pruned_at + ring.size:
            oldest, self._pruned_at = read(TIME, np.array([ring.held.start]))[0], self._seen
            self._latest = {episode: time for episode, time in self._latest.items() if time >= oldest}
