"""The methods and attributes that an algorithm defines. The actors and the learner use nothing else of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from gymnasium.spaces import MultiBinary
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ding_like.config.algorithms import Key
from ding_like.envs.spaces import MASK, Spaces
from ding_like.errors import ConfigError, PipelineError
from ding_like.learning.distributions import distribution_for
from ding_like.learning.loss_batch import LossBatch, has_no_next_value
from ding_like.learning.objective import Objective
from ding_like.learning.recurrent_state import Memory, at_steps
from ding_like.learning.returns import aligned_with, by_step, gae, nstep_target, td_target
from ding_like.learning.team_rows import by_agent, by_team, sequences_by_agent
from ding_like.learning.weights import FlatWeights
from ding_like.model.layers import Array
from ding_like.values.tree import Tree

_Explore = TypeVar("_Explore", bound=Callable[..., Any])
_CERTAIN = 1e4
"""The logit of a bit whose value the mask forces. An infinite logit would give NaN."""


def ignoring(*outputs: str) -> Callable[[_Explore], _Explore]:
    """Marks an `explore` that does not read these outputs. The collector's captured pass then leaves them out."""

    def mark(explore: _Explore) -> _Explore:
        vars(explore)["ignored_outputs"] = outputs
        return explore

    return mark


class Algorithm(ABC):
    cfg: Any
    spaces: Spaces
    model: nn.Module
    outputs: dict[str, tuple[int, ...]]
    memory: Memory | None

    name: ClassVar[str | None] = None
    """The config's `algo`, for a stock algorithm."""
    config_from: ClassVar[str | None] = None
    """The stock algorithm whose keys, defaults and presets the four attributes below extend."""
    config_keys: ClassVar[Mapping[str, Key]] = {}
    """The algorithm's own keys, by dotted name. A class that sets this refuses other algorithms' keys."""
    config_defaults: ClassVar[Mapping[str, Any]] = {}
    """Its values for any keys, nested as a config is."""
    config_presets: ClassVar[Mapping[str, Any]] = {}
    """Further values for the env ids that match each regular expression."""
    config_by_spaces: ClassVar[Mapping[str, Any]] = {}
    """For an env without a preset, further values for kinds of spaces. Those for "memory" go over a preset too."""
    off_policy: ClassVar[bool] = False
    """Whether it learns from replay. `ditask train` chooses the pipeline by it."""
    needs_eps: ClassVar[bool] = False
    """Whether `explore` takes `eps`, from `eps_greedy_handler`."""
    warms_up_at_random: ClassVar[bool] = False
    """Whether `explore` takes `at_random`, which is true for the first `replay.warmup` env steps."""
    sees_team_state: ClassVar[bool] = False
    """Whether its observations have `team_state`, for a critic or a mixer. It needs an env with several agents."""
    trains_as_team: ClassVar[bool] = False
    """Whether a row of a minibatch has all its agents, as `[B, agents, ...]`, with the sum of their rewards."""
    has_q_critic: ClassVar[bool] = False
    """Whether its model must have a `critic(obs, action)`."""
    critic_shape: tuple[int, ...] = ()
    """The shape of one critic's values for one row."""
    value_output: ClassVar[str] = "value"
    """The output from which advantages are estimated. If it has a value for each action, the best legal one counts."""
    rescores_actions: ClassVar[bool] = False
    """Whether `estimate_advantages` needs all the outputs of the learner's model, and not only `value`."""
    masked_outputs: ClassVar[tuple[str, ...]] = ("logits", "q")
    """The outputs `[B, A, ...]` that are -inf for an action which the env's mask forbids."""
    adam_betas: ClassVar[tuple[float, float]] = (0.9, 0.999)
    adam_eps: ClassVar[float] = 1e-8

    @abstractmethod
    def output_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of each model output for one observation. Raise here if a space is not supported."""

    @abstractmethod
    def build_model(self, encoder: nn.Module | None) -> nn.Module:
        """The stock network, over the user's encoder if there is one."""

    @abstractmethod
    def noise(self, rng: np.random.Generator, steps: int) -> Array:
        """All the randomness that one env needs to explore for `steps` steps, as `[steps, ...]`."""

    @abstractmethod
    def explore(self, out: dict[str, Array], noise: Array, **kwargs: Any) -> dict[str, Array]:
        """From `[N, ...]` model outputs: `action`, and whatever else the rollout should keep for `loss`."""

    @abstractmethod
    def exploit(self, out: dict[str, Array]) -> Array:
        """The actions to evaluate. An export passes tensors, so use what arrays and tensors have in common."""

    @abstractmethod
    def loss(self, batch: Tree, progress: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """A minibatch's loss under `self.forward(batch)`, and scalars to log. `progress` goes from 0 to 1."""

    def add_to_model(self, model: nn.Module) -> None:  # noqa: B027
        """Give the network, stock or a user's, any further module that the loss trains."""

    def explore_in_torch(self, out: dict[str, Tensor]) -> dict[str, Tensor]:
        """`explore` with torch's own random numbers. With it, a rollout of tensors never leaves their device."""
        raise NotImplementedError

    def draw(self, out: dict[str, Tensor]) -> Tensor:
        """Sample actions in torch, as `explore` does at the end of training. Only a sampling export calls this."""
        if "q" in self.outputs and self.needs_eps:
            is_random = torch.rand_like(out["q"][:, :1]) < self.cfg.collect.eps.end
            return torch.where(is_random & (out["q"] > -np.inf), torch.rand_like(out["q"]), out["q"]).argmax(-1)
        if (actions := distribution_for(self.spaces)).outputs.keys() <= self.outputs.keys():
            return actions.draw(out)
        raise ConfigError(f"{type(self).__name__} needs a method draw(out) for an export that samples")

    def list_objectives(self) -> list[Objective]:
        """The gradient steps that each minibatch gets, in order. It is asked after `start_learning`."""
        return [Objective(self.loss, list(self.model.parameters()))]

    def estimate_advantages(self, steps: Tree, envs: int) -> tuple[Tensor, Tensor]:
        """Flat `adv` and `ret` for a rollout of `[T * envs, ...]` leaves, with `value` and `next_value` among them."""
        # Without a critic there is no value to bootstrap from, so the sum is the plain discounted return.
        gae_lambda = self.cfg.learn.gae_lambda if self.value_output in self.outputs else 1.0
        adv = gae(**by_step(steps, envs), discount=self.cfg.learn.discount, gae_lambda=gae_lambda).flatten()
        return adv, adv + steps["value"]

    def start_learning(self, weights: FlatWeights) -> None:  # noqa: B027
        """Called once, on the node that learns, when the model is on its device."""

    def before_updates(self, env_step: int) -> None:  # noqa: B027
        """Called before each iteration's gradient steps."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint should hold beside the model and the optimiser."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Restore what `state_dict` returned. Called after `start_learning`."""

    def start_from(self, state: dict[str, Any]) -> None:
        """Take what suits a new run from the `state_dict()` of one with this algorithm: here the target network."""
        if "target" in state and (target := getattr(self, "stock_target", None)):
            target.load(state["target"])

    def forward(self, batch: Tree, prefix: str = "", model: nn.Module | None = None) -> dict[str, Tensor]:
        """The model's outputs for a minibatch, under its mask. With the prefix `next_`, for the next observations."""
        is_present, model = not prefix and model is None, self.model if model is None else model
        if self.memory is not None:
            out: dict[str, Tensor] = self._remembered(self.memory, batch, prefix, model)
        elif self.trains_as_team:
            out = by_team(model(by_agent(batch[f"{prefix}obs"])), len(self.spaces.members))
        else:
            out = model(batch[f"{prefix}obs"])
        if self.cfg.learn.precision == "bf16":  # bf16 is for the model only, and too coarse for a loss
            out = {**out, **{name: out[name].float() for name in self.outputs}}
        out = self.only_legal(out, batch[prefix + MASK], torch.where) if prefix + MASK in batch else out
        if is_present and isinstance(batch, LossBatch):
            batch.outputs = out
        return out

    def critic_input(self, batch: Tree, prefix: str = "", model: nn.Module | None = None) -> Any:
        """What the `critic` of `model` takes for the observations: these, or what a recurrent model made of them."""
        if self.memory is None:
            return batch[f"{prefix}obs"]
        return self._remembered(self.memory, batch, prefix, self.model if model is None else model)["critic_input"]

    def _remembered(self, memory: Memory, batch: Tree, prefix: str, model: nn.Module) -> dict[str, Any]:
        if "sequence" not in batch:
            if prefix or batch["first"].dim() != 2:
                raise PipelineError("from replay, a recurrent model needs an EpisodeSampler with sequences=True")
            return memory.unroll(model, batch["obs"], batch["state"], batch["first"])[0]
        sequence, name = batch["sequence"], f"{prefix}obs"
        if sequence.get("rows", batch)[name] is not batch[name]:
            raise ConfigError(
                f"the loss has replaced batch[{name!r}], but from replay a recurrent model reads batch['sequence']. "
                "Change the `obs` and `next_obs` in that."
            )
        # One pass serves the observations and the next ones, which a loss asks for without a gradient.
        passes = batch.passes if isinstance(batch, LossBatch) else {}
        key = model, *map(id, tree_leaves([sequence["obs"], sequence["next_obs"]]))
        if key not in passes:
            with torch.set_grad_enabled(model is self.model):
                if self.trains_as_team:
                    out = by_team(memory.replay(model, sequences_by_agent(sequence)), len(self.spaces.members))
                else:
                    out = memory.replay(model, sequence)
                passes[key] = out, dict(sequence)  # which keeps those ids in use
        return at_steps(passes[key][0], sequence[f"{prefix}at"])

    def bootstrapped(self, batch: Tree, next_value: Tensor) -> Tensor:
        """The targets of a minibatch from replay, over `replay.nstep` steps. `next_value [B, ...]` is `next_obs`'s."""
        final, discount = has_no_next_value(batch), self.cfg.learn.discount
        if next_value.shape[:1] != final.shape:
            raise ConfigError(f"bootstrapped() takes a next_value of [{len(final)}, ...], not {list(next_value.shape)}")
        if "discount" in (stored := batch.keys()) or stored >= {"reward", "nstep_reward"}:  # a loss has assigned one
            batch = batch if isinstance(batch, LossBatch) else LossBatch(batch, discount)
            return td_target(batch["reward"], aligned_with(next_value, batch["discount"]) * next_value, final, 1.0)
        if self.cfg.replay.nstep == 1:
            return td_target(batch["reward"], next_value, final, discount)
        if "nstep_reward" not in batch:
            raise PipelineError(
                "replay.nstep is above 1, but the replay holds single steps. Fill it by data_pusher, and if your "
                "sampler has a Timeline, make it a subclass of EpisodeSampler."
            )
        return nstep_target(batch["nstep_reward"], batch["nstep_length"], next_value, final, discount)

    def only_legal(self, out: dict[str, Any], mask: Any, where: Callable[..., Any]) -> dict[str, Any]:
        """Illegal actions get -inf in the `masked_outputs`. `where` is torch's or numpy's."""
        names = [name for name in self.masked_outputs if name in self.outputs and name in out]
        if isinstance(self.spaces.action, MultiBinary):  # the mask has a pair for each bit: may it be 0, may it be 1
            legal = {name: where(mask[:, 0::2], where(mask[:, 1::2], out[name], -_CERTAIN), _CERTAIN) for name in names}
        else:
            legal = {name: where(aligned_with(out[name], mask), out[name], -np.inf) for name in names}
        return {**out, **legal}
