"""Builds one throwaway env, to learn its spaces, where its mask is and how long a step takes."""

import itertools
import logging
import math
import os
import pickle
import random
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import VectorEnv

from ding_like import tensors
from ding_like.envs import contract
from ding_like.envs.attributes import has_attribute
from ding_like.envs.buffers import Buffers
from ding_like.envs.factory import Recipe
from ding_like.envs.group import Announce, Group
from ding_like.envs.job import ENV_FAILURES, Fault, Job, Phase, Timeouts
from ding_like.envs.native import ask_masks
from ding_like.envs.spaces import MASK, MaskSource, Spaces
from ding_like.errors import DingLikeError, RunError
from ding_like.framework.console import console
from ding_like.framework.programs import runs_env_code, watching_probe

logger = logging.getLogger("ding_like")

_TIMED_STEPS, _TIMING_S = 8, 0.05


class Findings(NamedTuple):
    spaces: Spaces
    vector: bool = False
    fixed_count: int | None = None
    """The size of a vector env whose function takes no `num_envs`."""
    step_s: float = 0.0
    """The quickest of a few steps, if the manager is `auto`."""
    draws_globally: bool = False
    ignores_seed: bool = False


@console.held()
@watching_probe()
@runs_env_code
def probe(recipe: Recipe, manager: str, timeouts: Timeouts, max_retry: int, here: bool) -> Findings:
    """`here` lets this process build the env, unless the manager is `subprocess`."""
    in_process = manager != "subprocess" and (here or os.name != "posix")
    for failures in itertools.count():
        found = examine(recipe, manager, timeouts, _unwatched) if in_process else _in_worker(recipe, manager, timeouts)
        if isinstance(found, Findings):
            break
        if failures == max_retry:
            raise RunError(f"the env that was built to read the spaces {found.reason}.\n{found.trace}".rstrip())
        logger.warning("The env that was built to read the spaces %s. It is built again.", found.reason)
    assert isinstance(found, Findings)
    return found


def _unwatched(env: int, phase: Phase) -> None: ...


def _in_worker(recipe: Recipe, manager: str, timeouts: Timeouts) -> Findings | Fault:
    from ding_like.envs.process import Lost, WorkerProcess, request

    # A fork is quick, and sees all that `main` has set up, as this node's own envs will.
    forks = manager != "subprocess" and sys.platform == "linux" and os.environ.get("DITASK_START_METHOD") != "spawn"
    if forks:
        worker = WorkerProcess(timeouts, forked=lambda host: _examine_in(host, recipe, manager, timeouts))
    else:
        message = request(_examine_in, recipe.portable(), manager, timeouts, what="the env's function")
        worker = WorkerProcess(timeouts)
    try:
        if not forks:
            worker.send(message)
        reply: Findings | Fault | DingLikeError = worker.receive()
    except Lost as lost:
        reply = lost.fault
    finally:
        worker.abandon()
        worker.stop()
    if isinstance(reply, DingLikeError):
        raise reply
    return reply


def _examine_in(host: Any, recipe: Recipe, manager: str, timeouts: Timeouts) -> Findings | Fault:
    return examine(recipe, manager, timeouts, host.announce)


def examine(recipe: Recipe, manager: str, timeouts: Timeouts, announce: Announce) -> Findings | Fault:
    phase = Phase.BUILD
    with _generators_kept() as drew, ExitStack() as stack:
        try:
            announce(0, phase)
            if manager == "native" or (manager == "auto" and recipe.takes_count()):
                env = recipe.make_vector(2)
            else:
                env = recipe.make_any() if manager == "auto" else recipe.make()
            stack.callback(_close, env, announce)
            spaces = contract.spaces_of(env)
            if spaces.choices:
                announce(0, phase := Phase.RESET)
                spaces = replace(spaces, mask=_mask_source(env, *contract.reset_result(env.reset(seed=0))))
        except DingLikeError:
            raise
        except ENV_FAILURES as error:
            return Fault.of(0, phase, error, timeouts)
        if isinstance(env, VectorEnv):
            return Findings(spaces, True, None if recipe.sets_count() else env.num_envs)
        job = Job(Recipe(None, {}, lambda: env), spaces, "trial", range(1), timeouts, (), {})
        step_s = _time_steps(job, announce) if manager == "auto" else 0.0
        # Without a seed Gymnasium takes 128 bits from the system.
        unseeded = (spaces.choices or step_s) and (vars(env.unwrapped).get("_np_random_seed") or 0) > 2**64
        return Findings(spaces, step_s=step_s, draws_globally=drew(), ignores_seed=bool(unseeded))


def _mask_source(env: Any, obs: Any, info: Mapping[str, Any]) -> MaskSource:
    if isinstance(obs, Mapping) and MASK in obs:
        return "obs"
    if MASK in info:
        return "info"
    if isinstance(env, VectorEnv) and has_attribute(env, "call"):
        with suppress(AttributeError):
            ask_masks(env)
            return "method"
    return "method" if has_attribute(env, "action_masks") else None


def _time_steps(job: Job, announce: Announce) -> float:
    """Whatever goes wrong here will again in the run, which can say in which env and at which step."""
    buffers = Buffers(job.spaces, 1)
    group, quickest = Group(job, buffers, announce), math.inf
    with suppress(DingLikeError):
        events = group.start({0: 0}, 0, _TIMED_STEPS)
        deadline = time.perf_counter() + _TIMING_S
        while not events and (began := time.perf_counter()) < deadline:
            if job.spaces.mask:
                parts = np.split(buffers.now[-1][0], job.spaces.mask_starts[1:])
                buffers.action.flat[:] = [part.argmax() for part in parts]
                began = time.perf_counter()
            events = group.step()
            quickest = min(quickest, time.perf_counter() - began)
    return quickest if quickest < math.inf else 0.0


def _close(env: Any, announce: Announce) -> None:
    announce(0, Phase.CLOSE)
    with suppress(*ENV_FAILURES):
        env.close()


@contextmanager
def _generators_kept() -> Iterator[Any]:
    """Yields a test of whether a global generator was used. Afterwards none seems to have been."""
    generators: list[Any] = [(random.getstate, random.setstate), (np.random.get_state, np.random.set_state)]
    if "torch" in sys.modules:
        torch = tensors.torch_module()
        generators.append((lambda: torch.get_rng_state().numpy(), lambda it: torch.set_rng_state(torch.from_numpy(it))))
    before = [get() for get, _ in generators]
    try:
        yield lambda: any(
            pickle.dumps(get()) != pickle.dumps(state) for (get, _), state in zip(generators, before, strict=True)
        )
    finally:
        for (_, put), state in zip(generators, before, strict=True):
            put(state)
