"""Builds the policy in a checkpoint again."""

from typing import Any

import torch
from easydict import EasyDict

from ding_like.config.resolve import resolve
from ding_like.envs.descriptions import spaces_from
from ding_like.learning.actor import Actor
from ding_like.learning.policy import policy_class
from ding_like.values.tree import Tree


def config_in(saved: Tree) -> Any:
    return EasyDict(resolve(saved["config"], []))


def built_with(parts: dict[str, Any], cfg: Any, spaces: Any) -> Any:
    """The config's policy. A `model` or an `encoder` among `parts` replaces the config's, whose code may have moved."""
    cfg.init_from = None
    if parts:
        cfg.model.module = None
        cfg.model.encoder = "auto" if ":" in cfg.model.encoder else cfg.model.encoder
    with torch.random.fork_rng(devices=[]):
        return policy_class(cfg.algo)(cfg, spaces, **parts)


def actor_in(saved: Tree, parts: dict[str, Any]) -> Actor:
    """`saved` is a checkpoint of one agent, or an entry of the `policies` in that of several."""
    actor: Actor = built_with(parts, config_in(saved), spaces_from(saved["spaces"])).eval_mode
    actor.load_saved(saved)
    return actor
