"""The replay, and its one option."""

from typing import Self

from ding_like.compat.checking import valid
from ding_like.config.schema import Count, CountOrZero, Share
from ding_like.data import ReplayBuffer
from ding_like.errors import ConfigError


class PriorityExperienceReplay:
    """For `buffer.use`. The weights' exponent rises to 1 over `IS_weight_anneal_train_iter` gradient steps."""

    def __init__(
        self,
        buffer: object,
        IS_weight: bool = True,
        priority_power_factor: float = 0.6,
        IS_weight_power_factor: float = 0.4,
        IS_weight_anneal_train_iter: int = 100_000,
    ) -> None:
        self.has_weights, self.alpha = IS_weight, valid("priority_power_factor", priority_power_factor, Share)
        self.beta = valid("IS_weight_power_factor", IS_weight_power_factor, Share)
        self.steps = valid("IS_weight_anneal_train_iter", IS_weight_anneal_train_iter, CountOrZero)


class DequeBuffer(ReplayBuffer):
    """Holds the latest `size` transitions."""

    def __init__(self, size: int, sliced: bool = False) -> None:
        super().__init__(valid("DequeBuffer's size", size, Count))
        self.priorities: PriorityExperienceReplay | None = None
        self.is_in_use = False

    def use(self, middleware: PriorityExperienceReplay) -> Self:
        if not isinstance(middleware, PriorityExperienceReplay):
            raise ConfigError(
                f"buffer.use takes a PriorityExperienceReplay, not {middleware!r:.80}. "
                "To sample in another way, subclass the buffer and give it a sample(count, rng)."
            )
        if self.is_in_use:
            raise ConfigError("call buffer.use before OffPolicyLearner gets the buffer")
        self.priorities = middleware
        return self

    def count(self) -> int:
        return len(self)
