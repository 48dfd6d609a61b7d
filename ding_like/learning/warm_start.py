"""Takes over another run's weights and statistics."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ding_like.config.algorithms import class_if_any
from ding_like.config.inheriting import split_run_name
from ding_like.config.open_keys import fill_open
from ding_like.envs.descriptions import spaces_from
from ding_like.errors import ConfigError, UsageError
from ding_like.framework.parallel.transport.router import current_router
from ding_like.learning.algorithm import Algorithm
from ding_like.learning.model_checks import acting_parameters
from ding_like.learning.normalizer import Normalizer
from ding_like.model.encoders import Encoder
from ding_like.model.layers import Mlp
from ding_like.run.checkpoint import read_policy
from ding_like.run.folder import RunFolder
from ding_like.run.read_weights import digests, statistics_by_digest
from ding_like.values.tensors import as_array
from ding_like.values.tree import Tree

logger = logging.getLogger("ding_like")

_WARMUP_ROLLOUTS, _WARMUP_UPDATES, _MOST_WARMUP = 10, 5000, 0.2
"""How long a critic catches up by default, without and with a replay, and at most which share of the run."""


def take_over(policy: Algorithm, run: str) -> Tree:
    """Load the run's weights into the model, and return its `normalizer` and `algorithm` for the learner."""
    try:
        saved = _own_part(policy, read_policy(*split_run_name(run))[0])
        _check_meaning(policy, saved)
        fresh, unused = _load(policy, saved["model"])
        statistics = _statistics(policy, saved.get("normalizer", {}))
        is_same = saved["config"]["algo"] == policy.cfg.algo and not (fresh or unused)
        algorithm = _state_of_algorithm(policy, saved, run) if is_same else {}
    except UsageError as error:
        raise ConfigError(f"this run cannot start from {run}: {error}") from None
    if not (router := current_router()) or router.node_id == 0:
        _report(run, fresh, unused)
    _set_defaults(policy, is_same and ("return" in statistics) == ("return" in saved.get("normalizer", {})))
    return {"normalizer": statistics, "algorithm": algorithm}


def digests_of(model: nn.Module) -> set[bytes]:
    return digests(map(as_array, model.parameters()))


def statistics_of_loaded(policy: Algorithm, as_built: set[bytes], is_users: bool) -> Tree:
    """The normaliser's state that belongs to weights which a script has loaded from `read_checkpoint`.

    A layer that was never trained is the same in any run with this seed. So only those count that have changed since
    the policy was built, or all of a user's module, which may have been loaded before.
    """
    now = digests_of(policy.model)
    changed, known = now - as_built, statistics_by_digest
    loaded = now if is_users and now <= known.keys() else changed & known.keys()
    if not loaded:
        if changed and Normalizer(policy.cfg, policy.spaces).dump()["obs"]:
            logger.warning(
                "The script has changed the model's weights, but the statistics of env.normalize start afresh. "
                "If the weights are another run's, policy.init_from(RUN) takes over both."
            )
        return {}
    try:
        statistics = _statistics(policy, known[min(loaded)])
    except ConfigError as error:
        raise ConfigError(f"the script has loaded a checkpoint's weights, but {error}") from None
    logger.info("The model has a checkpoint's weights, so the run also takes over its statistics.")
    return statistics


def _check_meaning(policy: Algorithm, saved: Tree) -> None:
    """Refuse weights that would act otherwise here, though their shapes may fit."""
    ours, theirs, config = policy.spaces, spaces_from(saved["spaces"]), saved["config"]
    if ours.action != theirs.action:
        hint = "" if config["env"]["id"] else ". It took them from its data: train it with --env"
        raise ConfigError(f"it has the actions {theirs.action}, and this env {ours.action}{hint}")
    here, there = (
        [leaf.name for leaf in it.leaves if not (it.is_mask(leaf) or it.is_for_training(leaf))] for it in (ours, theirs)
    )
    goes_by_place = saved.get("normalizer", {}).get("obs") or any(
        isinstance(it, Encoder) for it in policy.model.modules()
    )
    if here != there and goes_by_place:
        raise ConfigError(f"it observes {', '.join(there)}, and this env gives {', '.join(here)}")
    if (activation := config["model"]["activation"]) != policy.cfg.model.activation and _has_stock_layers(policy):
        raise ConfigError(f"its model.activation is {activation}, and here it is {policy.cfg.model.activation}")
    source = class_if_any(config["algo"])
    if ours.continuous and getattr(source, "has_q_critic", policy.has_q_critic) != policy.has_q_critic:
        raise ConfigError(f"only one of {config['algo']} and {policy.cfg.algo} puts its actor's output through a tanh")


def _has_stock_layers(policy: Algorithm) -> bool:
    return any(isinstance(it, Mlp) or (isinstance(it, Encoder) and it.layers) for it in policy.model.modules())


def _state_of_algorithm(policy: Algorithm, saved: Tree, run: str) -> Tree:
    """`best` has the weights alone. Its target network is a copy of them, and anything else is as the run ended."""
    path = split_run_name(run)[0]
    if "algorithm" in saved or not RunFolder.find(Path(path)).checkpoint("latest").exists():
        return dict(saved.get("algorithm", {}))
    latest = _own_part(policy, read_policy(path, "latest")[0])
    return {key: it for key, it in latest.get("algorithm", {}).items() if key != "target"}


def _report(run: str, fresh: list[str], unused: list[str]) -> None:
    logger.info("The run starts from %s.", run)
    if fresh:
        logger.warning("These parts of the model fit none of %s, and start afresh: %s.", run, ", ".join(fresh))
    if unused:
        logger.warning("These parts of %s are not used: %s.", run, ", ".join(unused))


def _own_part(policy: Algorithm, saved: Tree) -> Tree:
    each: list[Tree] = list(saved["policies"].values()) if "policies" in saved else [saved]
    found = [it for it in each if {*it["spaces"].get("members", ())} & {*policy.spaces.members}] or each
    if len(found) > 1:
        raise ConfigError(f"it has the policies {', '.join(saved['policies'])}, and no one of them played these agents")
    return found[0]


def _load(policy: Algorithm, named: Tree) -> tuple[list[str], list[str]]:
    """Load each part of the model that fits. Return the names of the others, here and there. The actor's must fit."""
    own = dict(policy.model.named_parameters()) | dict(policy.model.named_buffers())
    shapes = [{name: list(it.shape) for name, it in side.items()} for side in (own, named)]
    misfits = [name for name in {**own, **named} if shapes[0].get(name) != shapes[1].get(name)]
    acting = {_part_of(name) for name in acting_parameters(policy)}
    if needed := [name for name in misfits if _part_of(name) in acting]:
        each = [
            f"{it} is {shapes[0].get(it, 'missing')} here, and {shapes[1].get(it, 'missing')} there" for it in needed
        ]
        raise ConfigError(f"the actors differ: {'; '.join(each[:6])}{' and more' * (len(each) > 6)}")
    parts = dict.fromkeys(map(_part_of, misfits))
    with torch.no_grad():
        for name, tensor in own.items():
            if _part_of(name) not in parts:
                tensor.copy_(torch.from_numpy(named[name]))
    here = set(map(_part_of, own))
    return [it for it in parts if it in here], [it for it in parts if it not in here]


def _part_of(name: str) -> str:
    """The module, or the entry of a list of modules, at the top of the network."""
    top, *rest = name.removeprefix("network.").split(".")
    return f"{top}.{rest[0]}" if rest and rest[0].isdecimal() else top


def _statistics(policy: Algorithm, theirs: Tree) -> Tree:
    """Those of observations must fit. Those of the rewards start afresh if they are of another kind."""
    ours, obs = Normalizer(policy.cfg, policy.spaces).dump(), theirs.get("obs", {})
    if {key: it["mean"].shape for key, it in ours["obs"].items()} != {key: it["mean"].shape for key, it in obs.items()}:
        fix = "true or obs" if obs else "auto or reward"
        raise ConfigError(
            f"they were trained on {'normalised' if obs else 'raw'} observations. Set env.normalize to {fix}."
        )
    fits = "return" in ours and ours["return"].keys() == theirs.get("return", {}).keys()
    return ours | {"obs": obs} | ({"return": theirs["return"]} if fits else {})


def _set_defaults(policy: Algorithm, has_fitting_critic: bool) -> None:
    cfg, defaults = policy.cfg, dict[str, Any]()
    if policy.needs_eps:
        defaults["collect"] = {"eps": {"start": cfg.collect.eps.end}}
    model: nn.Module = policy.model
    has_critic = len(acting_parameters(policy)) < len(list(model.parameters()))
    if has_critic and not has_fitting_critic and cfg.max_train_iter is None:
        rollout = cfg.collect.n_sample
        updating = cfg.replay.warmup + _WARMUP_UPDATES * rollout // cfg.learn.updates
        steps = updating if policy.off_policy else _WARMUP_ROLLOUTS * rollout
        defaults["learn"] = {"critic_warmup": min(steps, int(_MOST_WARMUP * cfg.max_env_step))}
    fill_open(cfg, defaults, "a warm start")
