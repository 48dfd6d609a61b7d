"""What an algorithm fills in, and the three modes that it gets for that."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from ding_like.config.presets import ALGORITHMS
from ding_like.envs.spaces import Spaces
from ding_like.errors import ConfigError
from ding_like.framework.threads import torch_threads
from ding_like.model.layers import Array, MLPEncoder
from ding_like.policy.actor import Actor
from ding_like.policy.learner import Learner
from ding_like.policy.weights import FlatWeights, evaluating
from ding_like.tree import Tree

_PROBE_ROWS = 3


class Policy(ABC):
    """An algorithm. `model` replaces its whole network, and `encoder` the part before the stock heads."""

    name: ClassVar[str | None] = None
    """The config's `algo`, for a stock algorithm."""
    off_policy: ClassVar[bool] = False
    """Whether it learns from replay. `ditask train` chooses the pipeline by it."""
    needs_eps: ClassVar[bool] = False
    """Whether `explore` takes `eps`, from `eps_greedy_handler`."""
    adam_eps: ClassVar[float] = 1e-8

    def __init__(
        self, cfg: Any, spaces: Spaces, model: nn.Module | None = None, encoder: nn.Module | None = None
    ) -> None:
        if model is not None and encoder is not None:
            raise ConfigError("pass a model or an encoder, not both: a model already includes its encoder")
        for given in (model, encoder):
            if not isinstance(given, nn.Module | None):
                raise ConfigError(f"a model or encoder must be an instance of nn.Module, not {given!r}")
        if self.name and cfg.algo in ALGORITHMS and cfg.algo != self.name:
            raise ConfigError(
                f"the pipeline builds {type(self).__name__}, but the config's algo is {cfg.algo!r}, whose defaults "
                f"it has. Set algo to {self.name!r}, or use `ditask train {cfg.algo}`."
            )
        self.cfg, self.spaces = cfg, spaces
        self.outputs = self.output_shapes()
        with torch_threads(1):  # an orthogonal initialisation's bits depend on the thread count
            self.model = (self.build_model(encoder) if model is None else model).cpu()
        self._check_outputs()
        self.collect_mode, self.eval_mode, self.learn_mode = Actor(self), Actor(self), Learner(self)

    @abstractmethod
    def output_shapes(self) -> dict[str, tuple[int, ...]]:
        """What the model returns for one observation. This is the place to refuse a space."""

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
        """The actions to evaluate."""

    @abstractmethod
    def loss(self, batch: Tree, progress: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """A minibatch's loss under `self.model`, and scalars to log. `progress` goes from 0 to 1."""

    def start_learning(self, weights: FlatWeights) -> None:  # noqa: B027
        """Called once, on the node that learns, when the model is on its device."""

    def before_updates(self, env_step: int) -> None:  # noqa: B027
        """Called before each iteration's gradient steps."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint should hold beside the model and the optimiser."""
        return {}

    def encoder_with_size(self, encoder: nn.Module | None, gain: float | None = None) -> tuple[nn.Module, int]:
        """`encoder`, or the stock MLP, and how many features it gives."""
        if encoder is None:
            stock = MLPEncoder(self.spaces.observation, self.cfg.model.hidden, self.cfg.model.activation, gain)
            return stock, stock.features
        features = self._probe(encoder.cpu())
        if not isinstance(features, Tensor) or features.dim() != 2 or len(features) != _PROBE_ROWS:
            raise ConfigError(f"an encoder must return [B, F], but for B = {_PROBE_ROWS} it gave {_shape(features)}")
        return encoder, features.shape[1]

    def _check_outputs(self) -> None:
        out = self._probe(self.model)
        expected = ", ".join(f"{name} {['B', *shape]}".replace("'", "") for name, shape in self.outputs.items())
        need = f"{type(self).__name__} needs a model that returns a dict with {expected}"
        if not isinstance(out, Mapping):
            raise ConfigError(f"{need}, but it returned {_shape(out)}")
        for name, shape in self.outputs.items():
            if name not in out:
                raise ConfigError(f"{need}, but its keys are {list(out)}")
            allowed = [(_PROBE_ROWS, *shape), *[shape] * (name == "log_std")]
            if not isinstance(out[name], Tensor) or out[name].shape not in allowed:
                raise ConfigError(f"{need}, but for B = {_PROBE_ROWS} its {name} is {_shape(out[name])}")

    def _probe(self, module: nn.Module) -> Any:
        obs = self.spaces.empty_observations(_PROBE_ROWS)
        obs += getattr(self.spaces.observation, "start", obs.dtype.type(0))
        try:
            with torch.no_grad(), evaluating(module):
                return module(torch.from_numpy(obs))
        except Exception as error:
            error.add_note(
                f"Raised by a trial of the model on observations of shape {obs.shape} and dtype {obs.dtype}."
            )
            raise


def _shape(value: object) -> str:
    return str(list(value.shape)) if isinstance(value, Tensor) else f"a {type(value).__name__}"
