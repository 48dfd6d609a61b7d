"""Builds one throwaway env, to learn its spaces, where its mask is and how long a step takes."""

import itertools
import logging
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import VectorEnv

from ding_like.envs import contract
from ding_like.envs.adapters.agent_apis import as_joint_env, has_tuple_of_agents
from ding_like.envs.adapters.tensor_env import TensorEnv
from ding_like.envs.adapters.wrappers import check_outer_wrappers
from ding_like.envs.attributes import get_attribute, has_attribute
from ding_like.envs.buffers import Buffers
from ding_like.envs.factory import Recipe
from ding_like.envs.global_generators import OwnGenerators
from ding_like.envs.managers.in_process import InProcessManager
from ding_like.envs.managers.protocol import ENV_FAILURES, Fault, Job, Phase, Timeouts
from ding_like.envs.managers.watchdog import Announce, watched
from ding_like.envs.sharing import SharedState, compare_copies, release
from ding_like.envs.spaces import MASK, MaskSource, Spaces
from ding_like.errors import ConfigError, DingLikeError, PayloadError, RunError
from ding_like.framework.parallel.transport.pickling import dumps
from ding_like.framework.runtime.long_waits import reporting_hangs
from ding_like.system.console import console
from ding_like.system.env_programs import runs_env_code, watching_probe
from ding_like.values import tensors

logger = logging.getLogger("ding_like")

_TIMED_STEPS, _TIMING_S = 8, 0.05


class Findings(NamedTuple):
    spaces: Spaces
    vector: bool = False
    fixed_count: int | None = None
    """The size of a vector env whose function takes no `num_envs`."""
    step_s: float = 0.0
    """The quickest of a few steps, if the manager is `auto`."""
    shared_state: str | None = None
    """The name of something that all copies of the env in one process change."""


@reporting_hangs("the env that is built to read the spaces")
@console.held()
@watching_probe()
@runs_env_code
def probe(recipe: Recipe, manager: str, timeouts: Timeouts, max_retry: int, here: bool) -> Findings:
    """Examine a throwaway env. `here` lets this process build it, unless the manager is `subprocess`."""
    in_process = manager != "subprocess" and (here or os.name != "posix")
    # A fork is quick, and sees all that `main` has set up, as this node's own envs will.
    forks = manager != "subprocess" and sys.platform == "linux" and os.environ.get("DITASK_START_METHOD") != "spawn"
    if forks and not in_process and _has_used_cuda():  # CUDA does not work in a fork
        forks, in_process = False, not can_travel(recipe)
    for failures in itertools.count():
        if in_process:
            with ExitStack() as cleanup:
                announce = watched(timeouts, cleanup) if manager == "auto" else None
                found = examine(recipe, manager, timeouts, announce or _unwatched)
        else:
            found = _in_worker(recipe, manager, timeouts, forks)
        if isinstance(found, Findings):
            break
        if failures == max_retry:
            raise RunError(f"the env that was built to read the spaces {found.reason}.\n{found.trace}".rstrip())
        logger.warning("The env that was built to read the spaces %s. It is built again.", found.reason)
    assert isinstance(found, Findings)
    return found


def _unwatched(env: int, phase: Phase) -> None: ...


def _has_used_cuda() -> bool:
    """Whether CUDA was started, by torch or by another library, which leaves the driver's files open."""
    if "torch" in sys.modules and tensors.torch_module().cuda.is_initialized():
        return True
    return any(os.path.realpath(file).startswith("/dev/nvidia") for file in Path("/proc/self/fd").glob("*"))


def can_travel(recipe: Recipe) -> bool:
    """Whether a fresh interpreter can be told how to build the env."""
    with suppress(PayloadError):
        return bool(dumps(recipe.portable(), "the env's function"))
    return False


def _in_worker(recipe: Recipe, manager: str, timeouts: Timeouts, forks: bool) -> Findings | Fault:
    from ding_like.envs.managers.worker_process import Lost, WorkerProcess, request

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
    announce(0, phase := Phase.BUILD)
    recipe.import_modules()
    with OwnGenerators(1) as generators:
        generators.seed(0, 0)
        try:
            manager = "auto" if manager == "native" and not recipe.has_vector_form() else manager
            if manager == "native" or (manager == "auto" and recipe.takes_count()):
                make: Callable[[], Any] = partial(recipe.make_vector, recipe.trial_count)
            else:
                make = recipe.make_any if manager == "auto" else recipe.make
            with _built(make, announce) as built:
                env = as_joint_env(built, None) if has_tuple_of_agents(built) else built
                spaces = replace(contract.spaces_of(env), normalized=recipe.take_over_wrappers(env))
                if spaces.agents and spaces.normalized:
                    raise ConfigError("an env of several agents takes no normalising wrapper. Set env.normalize.")
                if spaces.normalized:
                    announce(0, phase := Phase.STEP)
                    check_outer_wrappers(env)
                shared = SharedState(env)
                if spaces.choices:
                    announce(0, phase := Phase.RESET)
                    spaces = replace(spaces, mask=_mask_source(env, *contract.reset_result(env.reset(seed=0))))
                if isinstance(env, TensorEnv):
                    spaces = replace(spaces, device=str(env.device))
                if isinstance(env, VectorEnv):
                    found = Findings(spaces, True, None if recipe.sets_count() else env.num_envs)
                else:
                    step_s = _time_steps(env, spaces, timeouts, announce) if manager == "auto" else 0.0
                    found = Findings(spaces, step_s=step_s, shared_state=shared.find())
            if recipe.may_give_one_env_twice():
                phase = Phase.BUILD
                with _built(make, announce) as second:
                    return found._replace(shared_state=compare_copies(built, second) or found.shared_state)
        except DingLikeError:
            raise
        except ENV_FAILURES as error:
            return Fault.of(0, phase, error, timeouts)
    return found


def _mask_source(env: Any, obs: Any, info: Mapping[str, Any]) -> MaskSource:
    if isinstance(obs, Mapping) and MASK in obs:
        return "obs"
    if MASK in info:
        return "info"
    if isinstance(env, VectorEnv) and not isinstance(env, TensorEnv) and has_attribute(env, "call"):
        # An AsyncVectorEnv would not survive the call of a method that its envs lack.
        with suppress(AttributeError):
            if all(get_attribute(env, "call")("has_wrapper_attr", "action_masks")):
                return "method"
    return "method" if has_attribute(env, "action_masks") else None


def _time_steps(env: Any, spaces: Spaces, timeouts: Timeouts, announce: Announce) -> float:
    """Return the quickest of a few steps, in seconds.

    Errors are ignored: the run will meet them again, and can name the env and the step.
    """
    job = Job(Recipe(None, {}, lambda: env, takes_over_wrappers=False), spaces, "trial", range(1), timeouts, (), {})
    buffers = Buffers(spaces, 1)
    group, quickest = InProcessManager(job, buffers, announce), math.inf
    with suppress(DingLikeError):
        events = group.start({0: 0}, 0, _TIMED_STEPS)
        deadline = time.perf_counter() + _TIMING_S
        while not events and (began := time.perf_counter()) < deadline:
            if job.spaces.mask:
                parts = np.split(buffers.now[-1][0], job.spaces.mask_starts[1:])
                buffers.action.flat[: len(parts)] = [part.argmax() for part in parts]
                began = time.perf_counter()
            elif spaces.agents:
                spaces.agents.put_legal_actions(spaces.stored(buffers.now), buffers.action)
                began = time.perf_counter()
            events = group.step()
            quickest = min(quickest, time.perf_counter() - began)
    return quickest if quickest < math.inf else 0.0


@contextmanager
def _built(make: Callable[[], Any], announce: Announce) -> Iterator[Any]:
    announce(0, Phase.BUILD)
    env = make()
    try:
        yield env
    finally:
        announce(0, Phase.CLOSE)
        release(env)
        with suppress(*ENV_FAILURES):
            env.close()
