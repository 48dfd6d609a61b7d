"""`learn_mode`: the live model and its optimiser, on the learner's device."""

import logging
import math
from collections.abc import Iterable
from contextlib import nullcontext
from functools import cached_property
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ding_like.config.schedule import scheduled
from ding_like.config.sources import plain
from ding_like.data.table import Batch
from ding_like.errors import ConfigError, PipelineError, RunError
from ding_like.framework.scope import running_scope
from ding_like.framework.threads import torch_threads
from ding_like.packing import Snapshot
from ding_like.policy import precision
from ding_like.policy.capture.captured import Captured, Plan
from ding_like.policy.capture.choice import plan_capture
from ding_like.policy.normalizer import Normalizer
from ding_like.policy.update import Scalar, UpdateStep
from ding_like.policy.weights import FlatWeights, evaluating, sha256
from ding_like.tensors import is_tensor_tree, to_dict
from ding_like.tree import Tree, leaves, map_leaves

if TYPE_CHECKING:
    from ding_like.policy.base import Policy

logger = logging.getLogger("ding_like")

_VALUE_ROWS, _VALUE_ELEMENTS = 1024, 2**22
"""The critic's batches. On the CPU they should fit the cache."""
_AS_IT_IS = nullcontext()


class Learner:
    """Every node builds one, but only its first use looks for a GPU, so the other nodes never initialise CUDA."""

    def __init__(self, policy: "Policy") -> None:
        self.policy, self._cfg = policy, policy.cfg
        self._versions = 0
        self._settings = plain(self._cfg.learn)

    @cached_property
    def device(self) -> torch.device:
        return choose_device(self._cfg.learn.device)

    @property
    def weights(self) -> FlatWeights:
        if (scope := running_scope.get(None)) and scope.section:
            raise PipelineError(
                f"a middleware with the role {scope.section!r} uses policy.learn_mode, but only the lead's model is "
                "trained: on another node it would see the first weights. Give it the role Role.LEARNER."
            )
        return self._weights

    @cached_property
    def _weights(self) -> FlatWeights:
        weights = FlatWeights(self.policy.model.to(self.device))
        self.policy.start_learning(weights)
        return weights

    @cached_property
    def normalizer(self) -> Normalizer:
        return Normalizer(
            self._cfg, self.policy.spaces, lambda array: torch.from_numpy(array).to(self.device, non_blocking=True)
        )

    @cached_property
    def _progress(self) -> Scalar:
        return Scalar(self.device)

    @cached_property
    def _step(self) -> UpdateStep:
        policy, learn, device = self.policy, self._cfg.learn, self.device
        normalizer, progress = self.normalizer, self._progress.tensor
        if learn.precision == "tf32" and device.type != "cuda":
            logger.warning("learn.precision tf32 has no effect on the CPU.")

        def loss(batch: Tree) -> tuple[Tensor, dict[str, Tensor]]:
            with precision.for_forward(policy.cfg.learn.precision, device):
                return policy.loss(normalizer.batch(batch), progress)

        return UpdateStep(loss, self.weights, learn.max_grad_norm, policy.adam_eps, self._plan_capture)

    @cached_property
    def _critic(self) -> Captured:
        model, normalizer = self.weights.module, self.normalizer
        return Captured(lambda rows: model(normalizer.observation(rows["obs"]))["value"], None, self._plan_capture)

    def _plan_capture(self) -> Plan:
        return plan_capture(self.policy, self.device)

    def update(self, batches: Iterable[Batch], env_step: int) -> dict[str, Tensor]:
        """One gradient step on each batch, a dict of tensors on `device`. Gives each measurement's `[steps]` values."""
        self.weights.gather()
        step, learn = self._step, self._cfg.learn
        if learn != self._settings:  # a middleware has changed them, and a recording holds the old ones
            self._settings, step.max_grad_norm = plain(learn), learn.max_grad_norm
            step.take.forget()
            self._critic.forget()
        # Counted to the start of the latest rollout, so that a rate which falls to 0 does not waste the last one.
        progress = min(max((env_step - self._cfg.collect.n_sample) / self._cfg.max_env_step, 0.0), 1.0)
        self._progress.set(progress)
        step.learning_rate.set(scheduled(learn.learning_rate, progress))
        self.policy.before_updates(env_step)
        step.take.check()
        with torch_threads(learn.threads), precision.tf32() if learn.precision == "tf32" else _AS_IT_IS:
            measured = list(map(step.take, batches))
        step.steps += len(measured)
        if len(measured) == 1:
            return dict(zip(step.names, measured[0].split_with_sizes([1] * len(step.names)), strict=True))
        return dict(zip(step.names, torch.stack(measured, dim=1).unbind(), strict=True)) if measured else {}

    def observe(self, trajectories: Any) -> None:
        """Add a rollout to the statistics of `env.normalize`. Call it after training on that, and before `snapshot`."""
        self.normalizer.update(map_leaves(lambda leaf: torch.as_tensor(leaf).numpy(force=True), to_dict(trajectories)))

    def value(self, obs: Any) -> Tensor:
        """The critic's estimates for raw `[B, ...]` observations."""
        if self.policy.memory is not None:
            raise PipelineError("a recurrent critic needs its state: use learn_mode.value_and_state")
        return self.value_and_state({"obs": obs})[0]

    def value_and_state(self, rows: Any) -> tuple[Tensor, Tree]:
        """For rows of `obs`, `state` and `first`, also the state after each. Dropout is off, and statistics stay."""
        model, memory, spaces = self.weights.module, self.policy.memory, self.policy.spaces
        given = {name: rows[name] for name in (("obs", "state", "first") if memory else ("obs",))}
        given = map_leaves(lambda leaf: to_dict(leaf) if is_tensor_tree(leaf) else leaf, given)
        elements = sum(math.prod(leaf.space.shape) for leaf in spaces.leaves)
        most = _VALUE_ROWS if self.device.type == "cpu" else _VALUE_ELEMENTS
        size, values, states = min(_VALUE_ELEMENTS // elements + 1, most), [], []
        self.weights.gather()
        with torch.no_grad(), evaluating(model), torch_threads(self._cfg.learn.threads):
            self._critic.check()
            for start in range(0, len(spaces.listed(given["obs"])[0]), size):
                part = map_leaves(itemgetter(slice(start, start + size)), given)
                if memory is None:
                    value, state = self._critic(part), dict[str, Any]()
                else:
                    obs = self.normalizer.observation(part["obs"])
                    out, state = memory.unroll(model, obs, part["state"], part["first"][None])
                    value = out["value"]
                values.append(value)
                states.append(state)
        return torch.cat(values), {name: torch.cat([state[name] for state in states]) for name in states[0]}

    def snapshot(self) -> Snapshot:
        """The present weights, for `ctx.weights`."""
        dumped = self.weights.dump()
        if not math.isfinite(dumped["flat"].dot(dumped["flat"])):
            raise RunError(
                f"the weights are no longer finite after {self._step.steps} updates. "
                "Lower learn.learning_rate, set learn.max_grad_norm, or scale the rewards."
            )
        self._versions += 1
        return Snapshot(self._versions, dumped | self._statistics())

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.weights.by_name(self.weights.dump()),
            "optimizer": self._step.state_dict(),
            "algorithm": self.policy.state_dict(),
            "rng": {"cpu": torch.get_rng_state().numpy()}
            | ({"cuda": torch.cuda.get_rng_state(self.device).numpy()} if self.device.type == "cuda" else {}),
            **self._statistics(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.weights.load_named(state["model"])
        self._step.load_state_dict(state["optimizer"])
        self.policy.load_state_dict(state["algorithm"])
        if self.normalizer.learns:
            self.normalizer.load(state["normalizer"])
        torch.set_rng_state(torch.from_numpy(state["rng"]["cpu"]))
        if self.device.type == "cuda" and "cuda" in state["rng"]:
            torch.cuda.set_rng_state(torch.from_numpy(state["rng"]["cuda"]), self.device)

    def facts(self) -> dict[str, Any]:
        """For the run's summary."""
        named = self.weights.by_name(self.weights.dump()) | dict(leaves(self._statistics(), "/"))
        return {"device": str(self.device), "weights_sha256": sha256(named)}

    def _statistics(self) -> Tree:
        return {"normalizer": self.normalizer.dump()} if self.normalizer.learns else {}


def choose_device(name: str) -> torch.device:
    count = 0 if name == "cpu" or not torch.cuda.is_available() else torch.cuda.device_count()
    if name == "cpu" or (name == "auto" and not count):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= count:
        found = f"torch sees {count} GPU(s)" if torch.version.cuda else f"torch {torch.__version__} has no CUDA support"
        raise ConfigError(f"learn.device is {name!r}, but {found}. Set it to auto or cpu, or to a GPU that is there.")
    return torch.device("cuda", index)
