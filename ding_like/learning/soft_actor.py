"""The base class of the soft actor-critics: a stochastic actor, and the temperature that prices its entropy."""

import math
from functools import reduce
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from ding_like.config import Key, Number, Positive, Scheduled
from ding_like.learning.losses import Measured
from ding_like.learning.objective import Objective
from ding_like.learning.policy import Policy
from ding_like.learning.q_critic import count_actions, critic_then_actor
from ding_like.learning.soft_actions import SoftCategorical, SquashedGaussian
from ding_like.learning.weights import FlatWeights
from ding_like.model.layers import Array
from ding_like.values.tree import Tree


class ActorWithCritics(Policy):
    """Acts as SAC does, on Discrete actions or a Box with finite bounds, and has Q-critics."""

    off_policy = warms_up_at_random = has_q_critic = True
    stock_actions: SquashedGaussian | SoftCategorical

    def output_shapes(self) -> dict[str, tuple[int, ...]]:
        space, name = self.spaces.action, f"{type(self).__name__.removesuffix('Policy')} takes one Discrete, or else"
        is_discrete = isinstance(space, Discrete)
        self.stock_actions = (
            SoftCategorical(int(space.n)) if is_discrete else SquashedGaussian(count_actions(space, name))
        )
        self.critic_shape = self.stock_actions.value_shape
        return self.stock_actions.outputs

    def noise(self, rng: np.random.Generator, steps: int) -> Array:
        return self.stock_actions.noise(rng, steps)

    def explore(self, out: dict[str, Array], noise: Array, **kwargs: Any) -> dict[str, Array]:
        return {"action": self.stock_actions.explore(out, noise, kwargs["at_random"])}

    def exploit(self, out: dict[str, Array]) -> Array:
        return self.stock_actions.mode(out)

    def draw(self, out: dict[str, Tensor]) -> Tensor:
        return self.stock_actions.draw(out)


class SoftActor(ActorWithCritics):
    """Learns the actor and the temperature. A subclass gives the network, and as `loss` the critics'."""

    config_keys: ClassVar = {
        "learn.temperature": Key(1.0, Positive),
        "learn.temperature_learning_rate": Key(None, Scheduled | None),
        "learn.target_entropy": Key(None, Number | None),
    }

    def start_learning(self, weights: FlatWeights) -> None:
        self._log_temperature = weights.flat.new_full((), math.log(self.cfg.learn.temperature)).requires_grad_()
        self._excess_entropy = weights.flat.new_zeros(())

    def list_objectives(self) -> list[Objective]:
        learn, rate, every = self.cfg.learn, self.cfg.learn.temperature_learning_rate, self.actor_period()
        shared = self.model, learn, (self.loss, self.actor_loss), self.after_actor_step
        if rate is None:
            return critic_then_actor(*shared, self._log_temperature, every=every)
        own = Objective(self._temperature_loss, [self._log_temperature], "temperature", every, rate)
        return [*critic_then_actor(*shared, every=every), own]

    def actor_period(self) -> int:
        """The minibatches between two steps of the actor."""
        return 1

    def after_actor_step(self) -> None:
        """Runs after each step of the actor, and is captured with it."""

    def cautious_value(self, values: list[Tensor]) -> Tensor:
        """One value for each candidate action, from all the critics' values."""
        return reduce(torch.minimum, values)

    def soft_value(self, values: Tensor, logp: Tensor) -> Tensor:
        """A state's value `[B, ...]` with the worth of the policy's entropy, from those of the candidate actions."""
        cost = self._log_temperature.exp() * logp
        return self.stock_actions.average(values - (cost[..., None] if values.dim() > cost.dim() else cost), logp)

    def actor_loss(self, batch: Tree, progress: Tensor) -> Measured:
        """The actor's loss, plus the temperature's unless that has a learning rate, and so a step, of its own."""
        actions, out = self.stock_actions, self.forward(batch)
        action, logp = actions.candidates(out)
        q = actions.average(self.cautious_value(actions.values(self.model, self.critic_input(batch), action)), logp)
        temperature, entropy = self._log_temperature.detach().exp(), -actions.average(logp, logp).mean()
        loss = -(q.mean() + temperature * entropy)
        measured = {"policy_loss": loss, "entropy": entropy, "temperature": temperature}
        excess = entropy.detach() - actions.target_entropy(out, self.cfg.learn.target_entropy)
        if self.cfg.learn.temperature_learning_rate is None:
            return loss + self._log_temperature * excess, measured
        self._excess_entropy.copy_(excess)
        return loss, measured

    def state_dict(self) -> dict[str, Any]:
        return {"log_temperature": self._log_temperature.item()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._log_temperature.detach().fill_(state["log_temperature"])

    def start_from(self, state: dict[str, Any]) -> None:
        super().start_from(state)
        if "log_temperature" in state:
            SoftActor.load_state_dict(self, state)

    def _temperature_loss(self, batch: Tree, progress: Tensor) -> Measured:
        """The temperature rises while the entropy is below its target."""
        return self._log_temperature * self._excess_entropy, {}
