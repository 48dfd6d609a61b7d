"""From the config's `algo` to its class."""

from ding_like.errors import ConfigError
from ding_like.policy import A2CPolicy, DQNPolicy, IMPALAPolicy, Policy, PPOPolicy, SACPolicy, TD3Policy
from ding_like.system.import_by_name import find_callable

_STOCK = {kind.name: kind for kind in (PPOPolicy, A2CPolicy, IMPALAPolicy, DQNPolicy, SACPolicy, TD3Policy)}


def policy_class(algo: str) -> type[Policy]:
    module, _, name = algo.rpartition(":")
    kind = find_callable(module, name, f"algo {algo!r}") if module else _STOCK.get(name)
    if not (isinstance(kind, type) and issubclass(kind, Policy)):
        raise ConfigError(f"algo {algo!r} must name a subclass of ding_like.policy.Policy")
    return kind
