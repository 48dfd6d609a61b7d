"""The stock networks of the actor-critic algorithms, from the config."""

import copy
import math
from collections.abc import Sequence
from typing import Any

from torch import nn

from ding_like.errors import ConfigError
from ding_like.learning.policy import Policy
from ding_like.model.layers import Mlp
from ding_like.model.networks import ActorCritic, ActorWithQ, Critics, RecurrentActorCritic
from ding_like.model.scaler import Scaler


def actor_with_value(policy: Policy, encoder: nn.Module | None, actions: int) -> nn.Module:
    """The stock actor-critic, whose actor gives `actions` logits and means."""
    model = policy.cfg.model
    for_actor, features = policy.encoder_with_size(encoder, gain=math.sqrt(2))
    for_critic: nn.Module | None
    if policy.sees_team_state:
        if model.shared:
            raise ConfigError(
                "model.shared must be off, since the critic reads the team's state and the actor does not"
            )
        hidden = [*model.hidden, *[features] * (model.hidden[-1:] != [features])]
        for_critic = policy.encoder_with_size(None, math.sqrt(2), hidden, with_team_state=True)[0]
    else:
        for_critic = None if model.shared else policy.encoder_with_size(copy.deepcopy(encoder), gain=math.sqrt(2))[0]
    kind = RecurrentActorCritic if model.rnn else ActorCritic
    network = kind(for_actor, for_critic, features, actions, policy.spaces.continuous, model)
    if any(isinstance(module, Scaler) for module in for_actor.modules()):
        # The scalers get their statistics between the first rollout and its update, which must not change the policy.
        nn.init.zeros_([it for it in network.actor.modules() if isinstance(it, nn.Linear)][-1].weight)
    return network


def actor_alone(policy: Policy, encoder: nn.Module | None, actions: int) -> nn.Module:
    """The stock actor-critic without its critic."""
    model, (for_actor, features) = policy.cfg.model, policy.encoder_with_size(encoder, gain=math.sqrt(2))
    kind = RecurrentActorCritic if model.rnn else ActorCritic
    return kind(for_actor, None, features, actions, policy.spaces.continuous, model, has_critic=False)


def state_value_for(policy: Policy, model: nn.Module) -> nn.Module:
    """A module that gives `[values [B]]` for what the model's `critic` takes, without an action."""
    settings, critic = policy.cfg.model, getattr(model, "critic", None)
    if isinstance(critic, Critics):
        first: Any = critic.heads[0]
        encoder, features = critic.encoder, first.layers[0].in_features - policy.spaces.continuous
    elif hasattr(model, "initial_state"):
        raise ConfigError("a recurrent model of your own needs a module `state_value`, which takes its `critic_input`")
    else:
        encoder, features = policy.encoder_with_size(None, hidden=())
    return Critics(encoder, [Mlp([features, *settings.hidden, *settings.critic_hidden, 1], settings.activation)], ())


def actor_with_q(
    policy: Policy,
    encoder: nn.Module | None,
    actions: int,
    critics: int = 2,
    mlp: type[Mlp] = Mlp,
    critic_hidden: Sequence[int] | None = None,
) -> nn.Module:
    """Build the stock actor with Q-critics that each give `policy.critic_shape`.

    The hidden layers are in the heads, since a critic's need the action. `critic_hidden` replaces `model.hidden` there.
    """
    model, names, shape = policy.cfg.model, list(policy.outputs), policy.critic_shape
    for_actor, features = policy.encoder_with_size(encoder, hidden=())
    for_critic = for_actor if model.shared else policy.encoder_with_size(copy.deepcopy(encoder), hidden=())[0]
    actor = mlp([features, *model.hidden, *model.actor_hidden, actions * len(names)], model.activation)
    hidden = [*(model.hidden if critic_hidden is None else critic_hidden), *model.critic_hidden]
    sizes = [features + policy.spaces.continuous, *hidden, math.prod(shape)]
    heads = [mlp(sizes, model.activation) for _ in range(critics)]
    return ActorWithQ(for_actor, actor, names, Critics(for_critic, heads, shape))
