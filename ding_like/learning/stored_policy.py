"""Finds a policy in a run's checkpoint, and builds it again."""

import logging
import os
from pathlib import Path
from typing import Any

import torch
from easydict import EasyDict

from ding_like.config.resolve import resolve
from ding_like.envs.descriptions import spaces_from
from ding_like.errors import UsageError
from ding_like.learning.actor import Actor
from ding_like.learning.policy import policy_class
from ding_like.run.checkpoint import read_checkpoint
from ding_like.run.folder import RunFolder
from ding_like.values.tree import Tree

logger = logging.getLogger("ding_like")


def read_policy(run_dir: str | os.PathLike[str], which: str) -> tuple[Tree, str]:
    """The content of the run's `best` or `latest` checkpoint, and which of them it is."""
    if (which := str(which).lower()) not in ("best", "latest"):
        raise UsageError(f"`which` is 'best' or 'latest', not {which!r}")
    folder = RunFolder.find(Path(run_dir))
    if not folder.checkpoint(which).exists():
        if not folder.checkpoint("latest").exists():
            raise UsageError(f"{folder.path} has no {which} checkpoint yet")
        logger.warning("The run has no evaluation, and so no best checkpoint. This is its latest.")
        which = "latest"
    saved = read_checkpoint(folder.checkpoint(which))
    if "model" not in saved and "policies" not in saved:
        raise UsageError(f"{folder.checkpoint(which)} holds no policy")
    return saved, which


def read_named(name: str) -> Tree:
    """The checkpoint that `RUN` or `RUN:latest` stands for."""
    path, _, which = name.rpartition(":")
    return read_policy(*((path, which) if which in ("best", "latest") and path else (name, "best")))[0]


def config_in(saved: Tree) -> Any:
    return EasyDict(resolve(saved["config"], []))


def built_with(parts: dict[str, Any], cfg: Any, spaces: Any) -> Any:
    """The config's policy. A `model` or an `encoder` among `parts` replaces the config's, whose code may have moved."""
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
