"""A role's envs on one node, stepped together through whichever manager suits them."""

import logging
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from ding_like.config.seeds import generator
from ding_like.envs.adapters.tensor_env import TensorStep
from ding_like.envs.adapters.wrappers import has_recorder
from ding_like.envs.changes import Calls, digest_of
from ding_like.envs.contract import find_illegal
from ding_like.envs.episode_log import empty_part, parts_in
from ding_like.envs.factory import InTurn, Recipe
from ding_like.envs.global_generators import same_in_every_process, seed_globals
from ding_like.envs.lifecycle import Lifecycle
from ding_like.envs.managers.choice import asking_for_workers, build_manager, choose, timeouts_of
from ding_like.envs.managers.probe import Findings, probe
from ding_like.envs.managers.protocol import Event, Fault, Job, Manager, RestoringManager
from ding_like.envs.managers.vector import VectorManager
from ding_like.envs.open_episodes import OpenEpisodes
from ding_like.envs.scores import Episode, wanted_keys
from ding_like.envs.spaces import MASK, Spaces
from ding_like.errors import ConfigError, DingLikeError, PayloadError, PipelineError, RunError
from ding_like.framework.scope import running_scope
from ding_like.run.options import current_options
from ding_like.run.plain_config import plain
from ding_like.system.activity import board
from ding_like.system.env_programs import runs_env_code
from ding_like.values.packing import Journal, Snapshot, clone
from ding_like.values.tree import Tree

logger = logging.getLogger("ding_like")

EnvFn = Callable[..., Any]


def make_envs(cfg: Any, env_fn: EnvFn | Sequence[EnvFn] | None = None) -> tuple["EnvBatch", "EnvBatch"]:
    """The collectors' envs and the evaluator's. They are built only on the nodes that step them.

    `env_fn(**cfg.env.kwargs)` takes the place of `cfg.env.id`. The functions of a list build the envs in turn.
    """
    env = cfg.env
    if isinstance(env_fn, list | tuple) and env_fn and all(map(callable, env_fn)):
        env_fn = InTurn(env_fn)
    if env_fn is not None and not callable(env_fn):
        raise ConfigError(
            f"env_fn must be a function that builds an env, such as `lambda: MyEnv()`, not {env_fn!r:.80}"
        )
    if env.manager == "subprocess" and os.name != "posix":
        raise ConfigError("env.manager subprocess needs Linux or macOS. Use base, and more collectors.")
    name, kwargs = None if env_fn else env.id, plain(env.kwargs)
    training = Recipe(name, kwargs, env_fn, takes_over_wrappers=env.take_over_wrappers, trial_count=min(env.num, 2))
    evaluation = replace(training, kwargs=kwargs | plain(env.eval_kwargs), training=False)
    options = current_options()
    here = options.nodes == 1 and not (env.manager == "auto" and (asking_for_workers(env) or options.isolate_envs))
    find = cache(partial(probe, training, env.manager, timeouts_of(env), env.max_retry, here))
    return EnvBatch(cfg, training, find, "collector"), EnvBatch(cfg, evaluation, find, "evaluator")


class EnvBatch:
    """The envs of one role on one node. A middleware opens and resets them, and then steps them together."""

    def __init__(self, cfg: Any, recipe: Recipe, find: Callable[[], Findings], name: str) -> None:
        self._settings, self._seed, self._recipe, self._find, self.name = cfg.env, cfg.seed, recipe, find, name
        self._attributes: dict[str, Any] = {}
        self._lasting: dict[str, Any] = {}
        """The attributes from `set_attr` that a checkpoint can hold."""
        self._calls = Calls()
        self._manager: Manager | None = None
        self._scope: object = None
        self._warned: set[str] = set()
        self._episodes: OpenEpisodes | None = None
        self._restarted_at: int | None = None
        self._before_open: tuple[dict[str, Any], dict[str, Any], int] | None = None
        self.next_run = 0
        """The lowest `run` above all that a reset has used, also before a resume."""
        self.indices = range(0)
        """The open envs' indices in the whole run."""
        self.info_keys: tuple[str, ...] = ()
        """The keys that an episode's `info` is searched for."""

    @property
    def spaces(self) -> Spaces:
        """The envs' spaces. The first access builds a throwaway env to read them."""
        return self._find().spaces

    @property
    def is_named(self) -> bool:
        """Whether the envs come from `env.id`, and not from a function."""
        return self._recipe.source is None

    @property
    def fixed_count(self) -> int | None:
        """How many envs there must be, if their function decides that."""
        return self._find().fixed_count

    @property
    def function_count(self) -> int:
        """How many functions build them in turn."""
        return len(self._recipe.source) if isinstance(self._recipe.source, InTurn) else 1

    @property
    def restarted(self) -> NDArray[np.bool_]:
        """For each env, whether a reset or a resume has cut its episode since the last step."""
        return self._restarted if self.steps == self._restarted_at else np.zeros_like(self._restarted)

    def describe_changes(self) -> dict[str, Any]:
        """Return the `attributes` and `calls` that changed the envs, and a `digest` of all changes.

        `recorded` says whether a wrapper gives the scores.
        """
        assert self._manager is not None
        digest = digest_of(self._attributes, self._lasting, self._calls)
        recorded = any(self._manager.read(has_recorder))
        return {
            "attributes": self._lasting,
            "calls": self._calls.made,
            "digest": digest,
            "recorded": recorded,
        }

    @runs_env_code
    def make_one(self) -> Any:
        """Build and reset one more env in this process, on any node. The caller closes it."""
        with same_in_every_process():
            recipe = self._recipe.for_env(0)
            env = recipe.make_vector(1) if recipe.takes_count() else recipe.make_any()
            env.reset(seed=int(generator(self._seed, "one more env").integers(2**31)))
        return env

    @runs_env_code
    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of each env on this node, or read an attribute."""
        self._check_role("call")
        if self._manager is None:
            raise PipelineError(
                f"the {self.name}'s envs exist only while the task runs, from the setup() of the middleware that steps "
                f"them. Use call() in a middleware with the role {self.name!r}."
            )
        if self.name != "evaluator":
            results = self._manager.call(name, args, kwargs)
            if self._episodes is not None:
                self._episodes.note_change(self.steps, "call", name, args, kwargs)
            return results
        return self._calls.make(self._manager, name, args, kwargs)

    @runs_env_code
    def set_attr(self, name: str, value: Any) -> None:
        """Set an attribute of each env on this node, and of any that is built later."""
        self._check_role("set_attr")
        if self._manager is not None and not all(self._manager.set_attr(name, value)):
            self._warn_once(f"The {self.name}'s envs had no attribute {name!r} before set_attr.")
        self._attributes[name] = value
        if self._episodes is not None:
            self._episodes.note_change(self.steps, "set_attr", name, [value], {})
        try:
            self._lasting = {**self._lasting, name: clone(value)}
        except PayloadError as error:
            self._lasting = {key: kept for key, kept in self._lasting.items() if key != name}
            if self._manager is not None:  # otherwise `main` is setting it, and will do so again on a resume
                self._warn_once(f"A resume will not set the {self.name}'s envs' attribute {name!r} again: {error}")

    @runs_env_code
    def open(self, indices: range, with_state: bool = True) -> None:
        """Prepare for the envs with these indices in the whole run. `reset` builds them.

        Without `with_state`, an env of several agents is not asked for its `state()`.
        """
        settings, spaces = self._settings, self.spaces
        if spaces.agents and not with_state:
            spaces = replace(spaces.agents, state=None).joined()
        if getattr(running_scope.get(None), "is_reseated", False) and self._before_open:
            attributes, self._lasting, self.next_run = self._before_open  # a saved state follows
            self._attributes = dict(attributes)
        self._before_open = dict(self._attributes), self._lasting, self.next_run
        if self.name == "collector":
            spaces = replace(spaces, step_info=tuple(dict.fromkeys(settings.step_info_keys)))
        self.indices, self.info_keys = indices, wanted_keys(settings)
        keys, timeouts = self.info_keys, timeouts_of(settings)
        job = Job(
            replace(self._recipe, agents=spaces.agents), spaces, self.name, indices, timeouts, keys, self._attributes
        )
        if self.name == "collector" and indices.start == 0:
            _report(self._find())
        # For a user's middleware. On the lead torch's generator is the learner's, which must not depend on the layout.
        seed = int(generator(self._seed, f"{self.name} globals", indices[0]).integers(2**32))
        seed_globals(seed, with_torch=not getattr(running_scope.get(None), "on_lead", True))
        self._choice = choice = choose(settings, job, self._find())
        if current_options().elastic and self.name == "collector" and choice.manager == "native":
            raise ConfigError("--elastic moves open episodes between collectors, which a vector env does not allow")
        self._job = job = replace(job, reports_starts=self.name == "collector" and choice.manager != "native")
        if choice.manager != "subprocess" and (key := asking_for_workers(settings)):
            self._warn_once(f"{key} has no effect, since the {self.name}'s envs have the {choice.manager} manager.")
        self._manager = build_manager(choice, job, settings, self._find())
        self._scope, self._told = running_scope.get(None), False
        board.follow(self, "steps")  # so that a long evaluation is not taken for a hang
        self._lifecycle = Lifecycle(self._manager, job, self._seed, settings, choice.manager == "base")
        self._restarted_at = None
        self._buffers = buffers = self._manager.buffers
        self.seen: Tree = {"obs": spaces.stored(buffers.now)}
        """The inputs for the next actions. Every step overwrites them."""
        self.outcome: Tree = {name: getattr(buffers, name) for name in ("reward", "terminated", "truncated", "valid")}
        """What the last step led to. Where it is not `valid` no step took place, and a new episode follows."""
        self.outcome["next_obs"] = spaces.stored(buffers.next)
        if spaces.step_info:
            self.outcome["info"] = dict(zip(spaces.step_info, buffers.info.T, strict=True))
        if spaces.mask:
            self.seen[MASK], self.outcome[f"next_{MASK}"] = buffers.now[-1], buffers.next[-1]

    @runs_env_code
    def close(self) -> None:
        manager, self._manager, self._episodes = self._manager, None, None
        self.indices = range(0)
        if manager is not None:
            manager.close()

    @runs_env_code
    def reset(self, run: int = 0, cap: int | None = None) -> None:
        """Reset each env with a seed that depends only on the run's seed, `run` and the env's index.

        With a `cap`, each env plays only one episode, which is cut at that length.
        """
        assert self._manager is not None
        changes = self._changes()
        self.steps, self._restarted_at, self._restarted = 0, 0, np.ones(len(self.indices), bool)
        self.next_run, self._lifecycle.cap = max(self.next_run, run + 1), cap
        try:
            self._lifecycle.begin(self.indices, run, 0)
            self._check_masks()
        except BaseException:
            self.close()
            raise
        if self.name == "collector":
            first = empty_part(self.indices, self.next_run, changes)
            self._episodes = OpenEpisodes(self._manager, self._job, self._lifecycle, first)
        if not self._told:
            self._told, indices, choice = True, self._job.indices, self._choice
            pids = getattr(self._manager, "pids") if choice.manager == "subprocess" else [os.getpid()]  # noqa: B009
            logger.info(
                "The %s's envs %d to %d have the %s manager, %s (%s %s).",
                *(self.name, indices[0], indices[-1], choice.manager, choice.reason),
                *("pids" if len(pids) > 1 else "pid", ", ".join(map(str, pids))),
            )

    def step(self, actions: NDArray[Any]) -> list[Episode]:
        """Step every env, and return the episodes that ended."""
        assert self._manager is not None
        self.steps += 1
        self._buffers.action[:] = actions
        self._buffers.valid.fill(True)
        events = self._manager.step()
        episodes = self._settle(events) if events else []
        if self._job.spaces.mask:
            self._check_masks()
        if self._episodes is not None:
            self._episodes.note_step(self.steps)
        return episodes

    def obs_on_device(self) -> Any:
        """The present observations of an env of tensors."""
        return cast(VectorManager, self._manager).obs_on_device()

    def step_on_device(self, actions: Any) -> TensorStep | None:
        """Step an env of tensors with its own form of actions. None says that it has failed, and was built anew."""
        result = cast(VectorManager, self._manager).step_on_device(actions)
        if isinstance(result, list):
            self._lifecycle.rebuild(result, self.steps + 1)
            self._restarted_at, self._restarted = self.steps, np.ones(len(self.indices), bool)
            return None
        self.steps += 1
        return result

    def forget_failures(self) -> None:
        """Note that an env of tensors has finished an episode."""
        self._lifecycle.finished([Episode(self.indices.start, 0.0, 0, {})], self.steps)

    def check(self, steps: Tree, began: int) -> None:
        """Refuse values that no env may give. `steps` has `seen` and `outcome` as `[T, N, ...]`, from step `began`."""
        spaces = self._job.spaces
        if spaces.agents:
            each = [(shift, spaces.agents.illegal_values(steps[key])) for key, shift in (("next_obs", 1), ("obs", 0))]
            self._refuse([(began + step + shift, row, what) for shift, found in each for step, row, what in found])
            return
        if type(obs := steps["obs"]) is np.ndarray and obs.dtype == np.float32:  # the usual case, in two calls
            next_obs, reward = steps["next_obs"], steps["reward"]
            if math.isfinite(np.vdot(obs, next_obs)) and math.isfinite(np.vdot(reward, reward)):
                return
        named = [
            (leaf.name if leaf.path else "observation", leaf.space, values, shift)
            for key, shift in (("next_obs", 1), ("obs", 0))
            for leaf, values in zip(spaces.leaves, spaces.listed(steps[key]), strict=True)
        ]
        problems = []
        for name, space, values, shift in [*named, ("reward", None, steps["reward"], 1)]:
            if found := find_illegal(values, space):
                (step, row, *place), problem = found
                what = f"its {name} holds {values[found[0]]}{f' at {place}' if place else ''}, which {problem}"
                problems.append((began + step + shift, row, what))
        self._refuse(problems)

    def _refuse(self, problems: list[tuple[int, int, str]]) -> None:
        if problems:
            step, row, what = min(problems)
            raise RunError(f"{self._job.where(self._job.indices[row], step)}: {what}")

    def state_dict(self) -> Journal:
        """The program's changes to the envs, and for a collector what it takes to rebuild the open episodes."""
        if self._episodes is not None:
            return self._episodes.journal(self.steps)
        part, manager = empty_part(self.indices, self.next_run, self._changes()), self._restoring_manager()
        if manager is not None:  # an evaluation ends its episodes, but an env may carry its own state into the next
            dumped = zip(self.indices, manager.dump(), strict=True)
            part["starts"] = {env: state | {"step": 0} for env, state in dumped if isinstance(state, dict)}
        return Journal([Snapshot(0, part)] if self.indices else [])

    def split_states(self, saved: Sequence[Any], nodes: int) -> list[Any]:
        return [{"parts": parts_in(saved)}] * nodes

    @runs_env_code
    def load_state_dict(self, state: Any) -> None:
        if not (self.indices and self._manager and (parts := parts_in([state]))):
            return
        # The envs get the changes that this node's first env had.
        parts.sort(key=lambda part: self.indices.start not in range(*part["envs"]))
        if self._restarted_at is None:
            self.reset()
        changes = list(parts[0]["changes"])
        for made in self._changes():  # `setup` has made its calls again
            if made[1] == "call" and (same := [place for place, it in enumerate(changes) if it[1:3] == made[1:3]]):
                del changes[same[0]]
        episodes, self._episodes = self._episodes, None
        if episodes is None:
            for _, *change in changes:
                self._change(*change)
            if manager := self._restoring_manager():
                own = {env: state for env, state in parts[0]["starts"].items() if env in self.indices}
                self._lifecycle.rebuild(manager.restore(own, 0), 0)
            return
        first, fresh = episodes.restore(parts, changes, self._change, self._settings.restore_timeout)
        self.steps = self._restarted_at = first["step"]
        self.next_run, self._restarted = first["next_run"], np.isin(self.indices, fresh)
        self._check_masks()
        self._episodes = OpenEpisodes(self._manager, self._job, self._lifecycle, first)

    def _restoring_manager(self) -> RestoringManager | None:
        has_plain_envs = self._manager and self._restarted_at is not None and self._choice.manager != "native"
        return cast(RestoringManager, self._manager) if has_plain_envs else None

    def _changes(self) -> list[list[Any]]:
        if self._episodes is not None:
            return self._episodes.changes(self.steps)
        changes = [[-1, "set_attr", name, [value], {}] for name, value in self._lasting.items()]
        return changes + [[-1, "call", it["name"], it["args"], it["kwargs"]] for it in self._calls.made if "args" in it]

    def _change(self, kind: str, name: str, args: list[Any], kwargs: dict[str, Any]) -> None:
        try:
            getattr(self, kind)(name, *args, **kwargs)
        except DingLikeError as error:
            self._warn_once(f"The {self.name}'s envs go on without an earlier {kind}({name!r}, ...): {error}")

    def _settle(self, events: list[Event]) -> list[Episode]:
        episodes = self._lifecycle.finished(events, self.steps)
        if len(episodes) < len(events) and (faults := [event for event in events if isinstance(event, Fault)]):
            buffers, first = self._buffers, self._job.indices.start
            # An env that is rebuilt because another env failed has made its step, but its episode ends there.
            cut = [index - first for index in self._lifecycle.rebuild(faults, self.steps)]
            lost = [fault.env - first for fault in faults if not fault.stepped]
            buffers.valid[lost], buffers.reward[lost], buffers.terminated[lost] = False, 0, False
            buffers.truncated[cut] |= ~buffers.terminated[cut]
            for now, following in zip(buffers.now, buffers.next, strict=True):
                following[lost] = now[lost]
        return episodes

    def _check_masks(self) -> None:
        starts = self._job.spaces.mask_starts
        if MASK in self.seen and not (possible := np.logical_or.reduceat(self.seen[MASK], starts, 1)).all():
            row, component = np.argwhere(~possible)[0]
            what = f"value of the action's component {component}" if possible.shape[1] > 1 else "action"
            raise RunError(
                f"{self._job.where(self._job.indices[row], self.steps)}: its {MASK} allows no {what}, "
                "but its episode has not ended"
            )

    def _check_role(self, method: str) -> None:
        scope = running_scope.get(None)
        if scope is not None and scope is not self._scope and scope.section != self.name:
            raise PipelineError(
                f"a middleware uses {method}() of the {self.name}'s envs, but on several workers its node has none. "
                f"Give it the role {self.name!r}, and pass it what it needs in a field."
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)


def _report(found: Findings) -> None:
    if found.shared_state:
        logger.warning(
            "All copies of the env in a process share %s, so the result may depend on the number of workers. "
            "Keep that in the env object itself.",
            found.shared_state,
        )
    if normalized := found.spaces.normalized:
        logger.info(
            "The run normalises %s in place of the env's wrappers. Its loaded and exported policies take raw "
            "observations.",
            " and ".join({"obs": "observations", "reward": "rewards"}[kind] for kind in normalized),
        )
