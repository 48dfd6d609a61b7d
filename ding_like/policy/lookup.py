"""From the config's `algo` to its class."""

from ding_like.config.algorithms import class_named
from ding_like.errors import ConfigError
from ding_like.learning.policy import Policy


def policy_class(algo: str) -> type[Policy]:
    if not (isinstance(kind := class_named(algo), type) and issubclass(kind, Policy)):
        raise ConfigError(f"algo {algo!r} must name a subclass of ding_like.policy.Policy")
    return kind
