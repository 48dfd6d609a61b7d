"""The errors that ding_like raises."""

import difflib
from collections.abc import Iterable

__all__ = [
    "ConfigError",
    "DingLikeError",
    "NodeError",
    "PayloadError",
    "PipelineError",
    "RunError",
    "StopTraining",
    "UsageError",
]


class DingLikeError(Exception):
    """Base of every error below. Its message says all that there is to know, so `ditask` prints no traceback."""


class UsageError(DingLikeError, ValueError):
    """What was asked for cannot work. `ditask` exits with 2."""


class ConfigError(UsageError):
    """A config, or the env, model or device that it names, is wrong."""


class PipelineError(UsageError):
    """The middleware do not fit together, or one breaks what it declared."""


class PayloadError(UsageError, TypeError):
    """A value can be neither sent nor stored."""


class RunError(DingLikeError, RuntimeError):
    """A run failed after it started. `ditask` exits with 1."""


class NodeError(RunError):
    """A node raised an exception or died."""


class WriteError(RunError):
    """A file cannot be written, which no retry would change."""


class PeerLost(RunError):
    """The consequence, on one node, of another node's end."""


class StopTraining(Exception):
    """Raise it in `on_eval` to finish the run, with a last evaluation and a checkpoint."""


def suggest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that offers the nearest of `known`, or nothing when none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
