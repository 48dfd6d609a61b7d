"""The typed config."""

from ding_like.config.algorithms import Key
from ding_like.config.by_policy import has_agents
from ding_like.config.resolve import compile_config
from ding_like.config.schedule import Every, clock_of, progress_of, scheduled
from ding_like.config.schema import NO_LIMIT, Count, CountOrZero, NonNegative, Number, Positive, Scheduled, Share
from ding_like.config.seeds import generator

__all__ = [
    "NO_LIMIT",
    "Count",
    "CountOrZero",
    "Every",
    "Key",
    "NonNegative",
    "Number",
    "Positive",
    "Scheduled",
    "Share",
    "clock_of",
    "compile_config",
    "generator",
    "has_agents",
    "progress_of",
    "scheduled",
]
