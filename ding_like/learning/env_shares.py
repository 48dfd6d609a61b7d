"""Which of the run's envs each collector steps."""

import copy
import logging

import numpy as np

from ding_like.envs.batch import EnvBatch
from ding_like.errors import ConfigError
from ding_like.framework.parallel.roles import Seat
from ding_like.learning import sizes
from ding_like.learning.actor import Actor
from ding_like.learning.agents.players import Players
from ding_like.learning.device import acting_device
from ding_like.learning.model_checks import with_random_weights
from ding_like.learning.shards import shard_ranges, shards_for

logger = logging.getLogger("ding_like")

_TRIALS = 3


def collector_envs(actor: Actor | Players, envs: EnvBatch, seat: Seat) -> range:
    """Return the indices of the envs of the collector at `seat`, which may be none, and prepare the actor for them."""
    cfg, own = actor.policy.cfg, _share(actor, envs, seat)
    for each, _ in _models_in(actor) if own else ():
        each.act_on(acting_device(cfg.collect.device))
    if isinstance(actor, Actor):
        actor.usual_shards = shards_for(own, shard_ranges(cfg, envs.spaces), cfg.seed, 0)
    return own


def _share(actor: Actor | Players, envs: EnvBatch, seat: Seat) -> range:
    cfg = actor.policy.cfg
    sizes.check_collecting(cfg, envs.spaces, seat.size)
    total, shards = cfg.env.num, shard_ranges(cfg, envs.spaces)
    if envs.function_count > total:
        raise ConfigError(
            f"make_envs got {envs.function_count} functions, but env.num is {total}, so some would never be "
            f"trained on. Set env.num to {envs.function_count}, or a multiple of that."
        )
    if seat.size == 1 or not any(_rows_interact(it, rows * len(shards[0])) for it, rows in _models_in(actor)):
        if seat.rank == total:
            logger.warning("env.num is %d, so %d of the %d collectors idle.", total, seat.size - total, seat.size)
        return seat.share(total)
    if seat.rank == len(shards):
        logger.warning(
            "The model's result for one env depends on the other envs in its batch, so each collector takes whole "
            "shards. There are %d, so %d of the %d collectors idle. Raise env.shards.",
            *(len(shards), seat.size - len(shards), seat.size),
        )
    own = seat.share(len(shards))
    return range(shards[own[0]].start, shards[own[-1]].stop) if own else range(0)


def _models_in(actor: Actor | Players) -> list[tuple[Actor, int]]:
    """Each actor, with its rows for one env."""
    if isinstance(actor, Actor):
        return [(actor, 1)]
    return [(actor.actors[name], actor.rows_per_env(name)) for name in actor.views]


def _rows_interact(actor: Actor, size: int) -> bool:
    """Whether padding changes any bit of the model's results, on random observations that every node draws alike."""
    spaces, whole = actor.policy.spaces, [range(size)]
    # Random weights, since the nodes' own differ at a deal, and a path between rows may begin with weights of 0.
    actor = Actor(actor.policy, with_random_weights(actor.model))
    leaf_spaces = [copy.deepcopy(leaf.space) for leaf in spaces.leaves]
    for seed, space in enumerate(leaf_spaces):
        space.seed(seed)

    def results(obs: list[np.ndarray], envs: range) -> list[np.ndarray]:
        inputs = {"obs": spaces.stored([leaf[envs] for leaf in obs]), **actor.blank_memory(len(envs))}
        out = actor.forward(inputs, shards_for(envs, whole, 0, 0))
        return [*out.values(), *inputs.get("state", {}).values()]

    for _ in range(_TRIALS if size > 1 else 0):
        drawn = zip(leaf_spaces, spaces.leaves, strict=True)
        obs = [np.array([space.sample() for _ in range(size)], leaf.dtype) for space, leaf in drawn]
        try:
            together, *apart = (results(obs, envs) for envs in (range(size), range(1), range(1, size)))
        except Exception:  # the space holds values that the env never gives, and nothing can be learnt from them
            return True
        if any(it.tobytes() != np.concatenate(parts).tobytes() for it, *parts in zip(together, *apart, strict=True)):
            return True
    return False
