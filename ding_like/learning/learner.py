"""The learner behind `learn_mode`: the model being trained and its optimiser, on the learner's device."""

import logging
import math
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from ding_like.capture import library
from ding_like.capture.captured import Captured, Settings
from ding_like.config.schedule import progress_of, scheduled
from ding_like.data.batches import as_float32_tensor, flatten_steps, joined, to_device
from ding_like.data.lazy_batch import Batch, as_tree, take_rows
from ding_like.envs.generator_states import dump_globals, load_globals
from ding_like.errors import ConfigError, PipelineError, RunError
from ding_like.framework.runtime.cores import own_cores
from ding_like.framework.scope import running_scope
from ding_like.learning import precision
from ding_like.learning.algorithm import Algorithm
from ding_like.learning.capture_choice import why_not_captured
from ding_like.learning.device import device_for
from ding_like.learning.loss_batch import LossBatch
from ding_like.learning.losses import Measured
from ding_like.learning.minibatch_share import Share
from ding_like.learning.model_checks import acting_parameters
from ding_like.learning.modes import as_when_acting, evaluating, layers_with_statistics
from ding_like.learning.normalizer import Normalizer
from ding_like.learning.objective import Loss, Objective
from ding_like.learning.rollout_forward import RolloutForward, inputs_in
from ding_like.learning.team_rows import by_agent
from ding_like.learning.update import Scalar, UpdateStep
from ding_like.learning.warm_start import digests_of, statistics_of_loaded
from ding_like.learning.weights import FlatWeights, sha256
from ding_like.model.encoders import Encoder
from ding_like.model.scaler import Scaler
from ding_like.run.plain_config import plain
from ding_like.system.threads import torch_threads
from ding_like.values.packing import Snapshot, pack
from ding_like.values.tensors import to_dict
from ding_like.values.tree import Tree, leaves, map_leaves

logger = logging.getLogger("ding_like")

_AS_IT_IS = nullcontext()
_RESULTS_APART = 4096
"""Results are concatenated after this many steps, since a small tensor takes far more memory than its numbers."""
_BATCHES_FOR_STATISTICS = 32
_MOST_DEFAULT_THREADS = 8
_LIST_ITERATOR: type = type(iter([]))


class Team(Protocol):
    """Connects this learner to the others. `data_parallel/` implements it for the lead and for the extra learners."""

    is_in_step: bool
    leads: bool

    def assemble(self) -> None: ...
    def shares(self, batches: Iterable[Batch], env_step: int) -> Iterator[Share]: ...
    def add_up(self, vector: Tensor) -> None: ...
    def close(self) -> None: ...


class Learner:
    """Trains the model.

    Every node builds a learner, but only its first use looks for a GPU, so the other nodes never initialise CUDA.
    """

    def __init__(
        self, policy: Algorithm, has_users_weights: bool = False, why_acting_eagerly: str | None = None
    ) -> None:
        self.policy, self._cfg, self._why_acting_eagerly = policy, policy.cfg, why_acting_eagerly
        self._as_built, self._has_users_weights = digests_of(policy.model), has_users_weights
        self._taken_over: Tree = {}
        self._held: list[str] = []
        """The actor's parameters that are frozen while the critic catches up."""
        self._versions = 0
        self._capture_choices: dict[object, str | None] = {}
        self.capture = Settings(self._why_not_captured, self._torch_threads)
        self.team: Team | None = None
        self.acting: Captured | None = None
        """The pass of a collector that acts with this model."""
        self._forwards: dict[tuple[str, ...], RolloutForward] = {}
        self._settings = plain(self._cfg.learn)
        self._loss_names = {"list_objectives", "loss"}

    @cached_property
    def device(self) -> torch.device:
        return device_for(self.policy)

    def join(self, team: Team | None) -> None:
        """From now on, share each minibatch with the other learners, or with none."""
        if team is not None:
            team.assemble()
        if team is not self.team:
            if self.team is not None:
                self.team.close()
            self.team = team
            for step in self._steps:
                step.share_through(team.add_up if team else None)

    @property
    def weights(self) -> FlatWeights:
        if (scope := running_scope.get(None)) and scope.section:
            raise PipelineError(
                f"a middleware with the role {scope.section!r} uses policy.learn_mode, but only the lead's model is "
                "trained: on another node it would see the first weights. Give it the role Role.LEARNER."
            )
        return self._weights

    def live_model(self) -> nn.Module:
        """The model on its device, for a section that stays on the lead."""
        self._weights.gather()
        return self._weights.module

    @cached_property
    def _weights(self) -> FlatWeights:
        _ = self._first_statistics  # while the model is still on the host
        weights = FlatWeights(self.policy.model.to(self.device))
        self._trained_at_first = {name: it.requires_grad for name, it in weights.module.named_parameters()}
        self.policy.start_learning(weights)
        self.policy.start_from(self._taken_over.get("algorithm", {}))
        return weights

    @cached_property
    def normalizer(self) -> Normalizer:
        normalizer = Normalizer(
            self._cfg, self.policy.spaces, lambda array: torch.from_numpy(array).to(self.device, non_blocking=True)
        )
        if self._first_statistics:
            normalizer.load(self._first_statistics)
        return normalizer

    @cached_property
    def _first_statistics(self) -> Tree:
        taken_over: Tree | None = self._taken_over.get("normalizer")
        return taken_over or statistics_of_loaded(self.policy, self._as_built, self._has_users_weights)

    def start_from(self, state: Tree) -> None:
        """Begin with another run's `normalizer` and `algorithm`."""
        if vars(self).keys() & {"_weights", "normalizer"}:
            raise PipelineError(
                "call policy.init_from before the first use of policy.learn_mode, and before task.run()"
            )
        self._taken_over = state

    @cached_property
    def _progress(self) -> Scalar:
        return Scalar(self.device)

    @cached_property
    def _steps(self) -> list[UpdateStep]:
        policy, learn, weights = self.policy, self._cfg.learn, self.weights
        if learn.precision == "tf32" and self.device.type != "cuda":
            logger.warning("learn.precision tf32 has no effect on the CPU.")
        settings = self._progress.tensor, learn.max_grad_norm, (*policy.adam_betas, policy.adam_eps)
        return [UpdateStep(objective, weights, *settings, self.capture) for objective in self._objectives()]

    def _objectives(self) -> list[Objective]:
        objectives = self.policy.list_objectives()
        if not isinstance(objectives, list | tuple) or not all(isinstance(it, Objective) for it in objectives):
            raise ConfigError(f"list_objectives() must return a list of Objective, not {objectives!r:.80}")
        if [(first.name, first.every) for first in objectives[:1]] != [("", 1)]:
            raise ConfigError("list_objectives() must begin with an objective that has neither `name` nor `every`")
        if len({objective.name for objective in objectives}) < len(objectives):
            raise ConfigError("list_objectives() must give each further objective a name of its own")
        self._loss_names |= {getattr(it.loss, "__name__", "") for it in objectives}
        self._losses_then = self._losses()
        if kernels := library.load_if_built():
            kernels.threads = self._cfg.learn.threads or min(own_cores(), _MOST_DEFAULT_THREADS)
        decays = [self._cfg.learn.weight_decay if it.weight_decay is None else it.weight_decay for it in objectives]
        return [
            replace(objective, loss=partial(self._loss, objective.loss), weight_decay=decay)
            for objective, decay in zip(objectives, decays, strict=True)
        ]

    def _loss(self, loss: Loss, rows: Tree, progress: Tensor) -> Measured:
        batch = LossBatch(self.normalizer.batch(rows), self._cfg.learn.discount)
        with precision.bf16(self.device) if self._cfg.learn.precision == "bf16" else _AS_IT_IS:
            measured = loss(batch, progress)
        if batch.was_taken_for_one_step():
            raise ConfigError(
                f"replay.nstep is above 1, but {type(self.policy).__name__} takes its target from one step's reward. "
                "Multiply the next value by batch['discount'], or use self.bootstrapped(batch, next_value)."
            )
        return measured

    def _why_not_captured(self) -> str | None:
        if (wanted := self._cfg.learn.compile) not in self._capture_choices:  # a program may change the setting
            self._capture_choices[wanted] = why_not_captured(self.policy, self.device)
        return self._capture_choices[wanted]

    def _torch_threads(self) -> int:
        return int(self._cfg.learn.threads or 1)

    def update(self, batches: Iterable[Batch], env_step: int) -> dict[str, Tensor]:
        """One gradient step on each batch, a dict of tensors on `device`. Gives each measurement's `[steps]` values."""
        if self.team is None or self.team.leads:  # the others get the frozen parts from the lead
            self._hold_actor(env_step < self._cfg.learn.critic_warmup)
        self._follow_program()
        steps, learn, model = self._steps, self._cfg.learn, self.policy.model
        parts = batches if self.team is None else self.team.shares(batches, env_step)
        self._progress.set(progress := progress_of(self._cfg, env_step))
        self.policy.before_updates(env_step)
        # A loss that compares with the actors' outputs must run the model in eval mode, as the actors do.
        as_acting = not (self.policy.off_policy or learn.train_mode)
        last: deque[Any] = deque(maxlen=_BATCHES_FOR_STATISTICS * as_acting)
        tf32 = precision.tf32() if learn.precision == "tf32" else _AS_IT_IS
        with torch_threads(1):
            with tf32, as_when_acting(model) if as_acting else _AS_IT_IS:
                for step in steps:
                    rate = step.objective.learning_rate
                    step.learning_rate.set(scheduled(learn.learning_rate if rate is None else rate, progress))
                measured = self._take_steps(parts, last)
            if last:
                self._update_layer_statistics(last)
        return measured

    def policy_loss(self, batch: Batch) -> float:
        """What the last objective measures as `policy_loss`, or else its loss, without a step or a random draw."""
        objective = self._steps[-1].objective
        with torch.no_grad(), evaluating(self.policy.model), torch.random.fork_rng(devices=[]):
            loss, measured = objective.loss(as_tree(batch), self._progress.tensor)
        return float(measured.get("policy_loss", loss))

    def _hold_actor(self, holds: bool) -> None:
        if holds != bool(self._held):
            parameters = self.weights.parameters
            names = self._held or [it for it in acting_parameters(self.policy) if parameters[it].requires_grad]
            for name in names:
                parameters[name].requires_grad_(not holds)
            self._held = names if holds else []

    def _take_steps(self, batches: Iterable[Any], last: deque[Any]) -> dict[str, Tensor]:
        steps, rounds = self._steps, []
        results: list[Any] = []
        runs_code, check_token = type(batches := iter(batches)) is not _LIST_ITERATOR, object()
        for number, batch in enumerate(batches, steps[0].steps):
            if len(results) >= _RESULTS_APART:
                rounds.append(_by_name(steps, results))
                results = []
            for step in steps:
                results.append(step(batch, number, check_token))
                check_token = check_token if step.take.has_replayed else object()
            check_token = object() if runs_code else check_token
            last.append(batch)
        return joined([*rounds, _by_name(steps, results)])

    def _update_layer_statistics(self, batches: Iterable[Any]) -> None:
        """Update layer statistics such as batch norm's. As with the normaliser, this follows the gradient steps."""
        if layers := layers_with_statistics(self.policy.model):
            with torch.no_grad(), evaluating(self.policy.model, except_for=layers):
                for batch in batches:
                    self.policy.forward(self.normalizer.batch(as_tree(batch if self.team is None else batch.batch)))

    def _follow_program(self) -> None:
        """Apply what the program has changed in the model, the algorithm's methods and the config."""
        (weights := self.weights).gather()
        weights.check_parts()
        steps, learn = self._steps, self._cfg.learn
        self._settings["learning_rate"] = learn.learning_rate  # no objective holds it
        if learn != self._settings or self._losses() != self._losses_then:
            self._settings = plain(learn)
            for step, objective in zip(steps, self._objectives(), strict=True):
                step.objective, step.max_grad_norm = objective, learn.max_grad_norm
        for step in steps:
            step.follow_freezing()

    def _losses(self) -> list[object]:
        """The algorithm's present methods under the names of its objectives' losses. A program may wrap one."""
        return [getattr(self.policy, name, None) for name in self._loss_names]

    def observe(self, trajectories: Any) -> None:
        """Add a rollout to the normaliser and the input scalers. Call it after training, and before `snapshot`."""
        rollout = map_leaves(torch.as_tensor, to_dict(trajectories))
        self.normalizer.update(rollout)
        if self.scalers:
            valid = rollout.get("valid", torch.ones_like(rollout["reward"], dtype=torch.bool)).flatten().nonzero()[:, 0]
            self.fit_scalers(take_rows(flatten_steps({"obs": rollout["obs"]}), valid)["obs"], len(valid))

    @cached_property
    def scalers(self) -> list[Scaler]:
        """The input scalers of the model's stock encoders."""
        return [module for module in self.weights.module.modules() if isinstance(module, Scaler)]

    def fit_scalers(self, obs: Any, weight: float) -> None:
        """Add raw `[B, ...]` observations that stand for `weight` steps."""
        spaces = self.policy.spaces
        listed = spaces.listed(to_device({"obs": obs}, self.device)["obs"])
        listed = by_agent(listed) if self.policy.trains_as_team else listed
        with torch.no_grad():
            for module in self.weights.module.modules() if len(listed[0]) else ():
                if isinstance(module, Encoder):
                    module.fit_scalers(spaces.nested(listed), weight, keeps=bool(self._cfg.init_from))

    def value(self, obs: Any) -> Tensor:
        """The critic's estimates for raw `[B, ...]` observations, on their device."""
        if self.policy.memory is not None:
            raise PipelineError("a recurrent critic needs its state: use learn_mode.value_and_state")
        return self.value_and_state({"obs": obs})[0]

    def value_and_state(self, rows: Any) -> tuple[Tensor, Tree]:
        """Return values and next states for rows of `obs`, `state` and `first`.

        Dropout is off, and no statistics change.
        """
        given = map_leaves(as_float32_tensor, inputs_in(rows, self.policy))
        home = self.policy.spaces.listed(given["obs"])[0].device
        out, state = self.assess(to_device(given, self.device), ("value",))
        return out["value"].to(home), map_leaves(lambda leaf: leaf.to(home), state)

    def assess(self, rows: Any, names: tuple[str, ...]) -> tuple[dict[str, Tensor], Tree]:
        """Return the unmasked model outputs in `names`, and the next states, as `value_and_state` does for values."""
        self.weights.gather()
        return self._forward_for(names)(rows, self.device)

    def _forward_for(self, names: tuple[str, ...]) -> RolloutForward:
        if names not in self._forwards:
            self._forwards[names] = RolloutForward(self.policy, names, self.normalizer, self.capture)
        return self._forwards[names]

    def snapshot(self) -> Snapshot:
        """The present weights, for `ctx.weights`."""
        dumped = self.weights.dump()
        if not math.isfinite(dumped["flat"].dot(dumped["flat"])):
            raise RunError(
                f"the weights are no longer finite after {self._steps[0].steps} updates. "
                "Lower learn.learning_rate, set learn.max_grad_norm, or scale the rewards."
            )
        self._versions += 1
        return Snapshot(self._versions, dumped | self.statistics())

    def has(self, snapshot: Snapshot) -> bool:
        """Whether the snapshot holds the present weights and statistics."""
        ours, theirs = (pack(it) for it in (self.weights.dump() | self.statistics(), snapshot.data))
        return ours[0] == theirs[0] and all(map(np.array_equal, ours[1], theirs[1]))

    def freezing(self) -> dict[str, bool]:
        """`requires_grad` of the parameters for which the program has changed it during the run."""
        now = {name: it.requires_grad for name, it in self.weights.parameters.items()}
        return {name: flag for name, flag in now.items() if flag != self._trained_at_first.get(name, flag)}

    def set_freezing(self, changes: dict[str, bool]) -> None:
        for name, parameter in self.weights.parameters.items():
            parameter.requires_grad_(changes.get(name, self._trained_at_first[name]))

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.weights.by_name(self.weights.dump()),
            "requires_grad": self.freezing(),
            "held": list(self._held),
            **{_optimizer_key(step): step.state_dict() for step in self._steps},
            "algorithm": self.policy.state_dict(),
            "version": self._versions,
            "forwards": [[names, forward.captured.state_dict()] for names, forward in self._forwards.items()],
            "running_returns": self.normalizer.running_returns,
            "rng": {"cpu": torch.get_rng_state().numpy(), **dump_globals(with_torch=False)}
            | ({"cuda": torch.cuda.get_rng_state(self.device).numpy()} if self.device.type == "cuda" else {}),
            **self.statistics(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.team is not None:
            self.team.is_in_step = False
        self.weights.load_named(state["model"])
        self.set_freezing(self.freezing() | state.get("requires_grad", {}))
        self._held = list(state.get("held", ()))
        for step in self._steps:
            if (key := _optimizer_key(step)) not in state:
                raise ConfigError(f"the algorithm does not fit the checkpoint, which has no {key}")
            step.load_state_dict(state[key])
        self.policy.load_state_dict(state["algorithm"])
        if self.normalizer.learns:
            self.normalizer.load(state["normalizer"])
        self.normalizer.running_returns = state.get("running_returns", 0.0)
        self._versions = max(self._versions, state.get("version", 0) - 1)  # the next snapshot is the saved one
        for names, capture in state.get("forwards", ()):
            self._forward_for(names).captured.load_state_dict(capture)
        load_globals(state["rng"])
        torch.set_rng_state(torch.from_numpy(state["rng"]["cpu"]))
        if self.device.type == "cuda" and "cuda" in state["rng"]:
            torch.cuda.set_rng_state(torch.from_numpy(state["rng"]["cuda"]), self.device)

    def facts(self) -> dict[str, Any]:
        """Return the device, the weights' hash and what was captured, for the run's summary."""
        named = self.weights.by_name(self.weights.dump()) | dict(leaves(self.statistics(), "/"))
        capture = {f"{it.objective.name} update".strip(): it.take.report() for it in self._steps}
        capture |= {f"{' and '.join(names)} of a rollout": it.captured.report() for names, it in self._forwards.items()}
        capture["acting"] = {"why_not": self._why_acting_eagerly} if self._why_acting_eagerly else {}
        capture |= {"acting": self.acting.report()} if self.acting else {}
        return {"device": str(self.device), "weights_sha256": sha256(named), **capture_facts(capture)}

    def statistics(self) -> Tree:
        return {"normalizer": self.normalizer.dump()} if self.normalizer.learns else {}


def capture_facts(capture: dict[str, Any]) -> dict[str, Any]:
    """The summary's keys, from the report of each captured function."""
    updates = [it for name, it in capture.items() if name.endswith("update")]
    is_captured = all(it["replays"] and "why_not" not in it for it in updates)
    return {"captured": is_captured, "recordings": sum(it["recordings"] for it in updates), "capture": capture}


def _by_name(steps: list[UpdateStep], results: list[Any]) -> dict[str, Tensor]:
    """`results` has what each of `steps` gave on each minibatch."""
    measured: dict[str, Tensor] = {}
    for place, step in enumerate(steps if results else ()):
        if results[place] is not None:
            own = step.by_name(results[place :: len(steps)])
            measured |= (
                {f"{step.objective.name}_{it}" if it in measured else it: own[it] for it in own} if place else own
            )
    return measured


def _optimizer_key(step: UpdateStep) -> str:
    return f"{step.objective.name}_optimizer" if step.objective.name else "optimizer"
