"""The base class of every algorithm: it builds and checks the model, and the three modes that use it."""

import os
from collections.abc import Sequence
from typing import Any

from easydict import EasyDict
from torch import nn

from ding_like.config.algorithms import STOCK, class_if_any, class_named, declared, defaults_by_spaces, schema_of
from ding_like.config.open_keys import fill_open
from ding_like.config.schema import Agents, known_keys
from ding_like.envs.agents import listed
from ding_like.envs.spaces import TEAM_STATE, Spaces
from ding_like.errors import ConfigError
from ding_like.learning import model_checks, sizes
from ding_like.learning.actor import Actor
from ding_like.learning.algorithm import Algorithm
from ding_like.learning.learner import Learner
from ding_like.learning.normalizer import paths_to_scale
from ding_like.learning.recurrent_state import Memory
from ding_like.learning.warm_start import take_over
from ding_like.learning.weights import named_arrays
from ding_like.model.encoders import Encoder, is_large_image
from ding_like.model.memory import RecurrentEncoder, WithMemory
from ding_like.run.options import current_options
from ding_like.system.import_by_name import call_by_name
from ding_like.system.threads import torch_threads


class Policy(Algorithm):
    """An algorithm. `model` replaces its whole network, and `encoder` the part before the stock heads."""

    _adds_memory = False

    def __init__(
        self, cfg: Any, spaces: Spaces, model: nn.Module | None = None, encoder: nn.Module | None = None
    ) -> None:
        if model is not None and encoder is not None:
            raise ConfigError("pass a model or an encoder, not both: a model already includes its encoder")
        for given in (model, encoder):
            if not isinstance(given, nn.Module | None):
                raise ConfigError(f"a model or encoder must be an instance of nn.Module, not {given!r}")
        self._check_config(cfg.algo)
        self._check_agents(cfg, spaces)
        has_images = any(is_large_image(leaf.space) for leaf in spaces.leaves if not spaces.is_for_training(leaf))
        kinds = [
            "large images" if has_images else "small observations",
            "continuous actions" if spaces.continuous else "discrete actions",
        ]
        fill_open(cfg, defaults_by_spaces(type(self), cfg.env.id, kinds), " and ".join(kinds))
        self.cfg, self.spaces = cfg, spaces
        self.own = "model" if model is not None else "encoder" if encoder is not None else None
        """The part of the network that the user gave, and has to give again to load a checkpoint."""
        self.outputs = self.output_shapes()
        with torch_threads(1):  # an orthogonal initialisation's bits depend on the thread count
            model, encoder = self._given_or_named(model, encoder)
        is_users = model is not None or encoder is not None
        if model is None:
            sizes.check_model(cfg, spaces)
        with torch_threads(1):
            self.model = self._built(encoder) if model is None else model
            self.add_to_model(self.model)
            self.model.cpu()
        for module in self.model.modules():
            if isinstance(module, nn.TransformerEncoder):  # or padded rows would be zeros in acting, but not in a loss
                module.use_nested_tensor = False
        self.memory = Memory(self.model) if hasattr(self.model, "initial_state") else None
        if self.memory:
            fill_open(cfg, defaults_by_spaces(type(self), None, ["memory"]), "memory")
        self._check_model()
        self.collect_mode, self.eval_mode = Actor(self), Actor(self)
        self.learn_mode = Learner(self, is_users, self.collect_mode.why_eager)
        if cfg.init_from:
            self.init_from(cfg.init_from)

    def init_from(self, run: str | os.PathLike[str]) -> None:
        """Start from the policy of `RUN` or `RUN:latest`, with its statistics. A resumed run keeps its own."""
        self.cfg.init_from = os.fspath(run)
        if not current_options().has_checkpoint:
            self.learn_mode.start_from(state := take_over(self, self.cfg.init_from))
            for actor in (self.collect_mode, self.eval_mode):
                actor.load_saved({"model": named_arrays(self.model), **state})

    def check_takes_data(self, key: str) -> None:
        if self.spaces.members or not self.off_policy:
            raise ConfigError(
                f"{key} is for one agent, and an algorithm that learns from replay. "
                "For another, train bc on the data, and go on with --init-from."
            )

    def encoder_with_size(
        self,
        encoder: nn.Module | None,
        gain: float | None = None,
        hidden: Sequence[int] | None = None,
        with_team_state: bool = False,
    ) -> tuple[nn.Module, int]:
        """`encoder`, or the stock one, and how many features it gives. `hidden` takes the place of `model.hidden`."""
        built, features = self._plain_encoder(encoder, gain, hidden, with_team_state)
        if not self._adds_memory:
            return built, features
        recurrent = RecurrentEncoder(built, features, self.cfg.model)
        return recurrent, recurrent.features

    def state_encoder(self, hidden: Sequence[int]) -> tuple[nn.Module, int]:
        """The stock encoder over `obs["team_state"]` alone, without a memory, and how many features it gives."""
        leaves = [leaf for leaf in self.spaces.leaves if leaf.path == (TEAM_STATE,)]
        settings = EasyDict(self.cfg.model, encoder="mlp" if self.cfg.model.encoder == "mlp" else "auto")
        stock = Encoder(leaves, settings, None, hidden, paths_to_scale(self.cfg, self.spaces))
        return stock, stock.features

    def _built(self, encoder: nn.Module | None) -> nn.Module:
        """The algorithm's network. Under `model.rnn`, one without a memory is built again, over encoders with one."""
        network = self.build_model(encoder)
        if not self.cfg.model.rnn or hasattr(network, "initial_state"):
            return network
        self._adds_memory = True
        network = self.build_model(encoder)
        return WithMemory(network) if any(isinstance(it, RecurrentEncoder) for it in network.modules()) else network

    def _plain_encoder(
        self, encoder: nn.Module | None, gain: float | None, hidden: Sequence[int] | None, with_team_state: bool
    ) -> tuple[nn.Module, int]:
        if encoder is not None:
            return encoder, model_checks.count_features(encoder.cpu(), self.spaces)
        # Without the mask, so that the result is the same wherever the env gives it.
        leaves = [leaf for leaf in self.spaces.leaves if not self.spaces.is_mask(leaf)]
        leaves = [it for it in leaves if not self.spaces.is_for_training(it) or with_team_state]
        hidden, scaled = self.cfg.model.hidden if hidden is None else hidden, paths_to_scale(self.cfg, self.spaces)
        stock = Encoder(leaves or self.spaces.leaves, self.cfg.model, gain, hidden, scaled)
        return stock, stock.features

    def _check_config(self, algo: str) -> None:
        """Refuse a config that was compiled with another algorithm's defaults."""
        kind = type(self)
        if self.name and algo in STOCK and algo != self.name:
            raise ConfigError(
                f"the pipeline builds {kind.__name__}, but the config's algo is {algo!r}, whose defaults "
                f"it has. Set algo to {self.name!r}, or use `ditask train {algo}`."
            )
        named = class_if_any(algo)
        ours, theirs = ([*declared(it, "config_defaults"), *declared(it, "config_presets")] for it in (kind, named))
        if (any(ours) and ours != theirs) or {*known_keys(schema_of(kind))} - {*known_keys(schema_of(named))}:
            raise ConfigError(
                f"the config's algo is {algo!r}, so it lacks the defaults of {kind.__name__}. "
                f"Set algo to '{kind.__module__}:{kind.__name__}'."
            )

    def _check_agents(self, cfg: Any, spaces: Spaces) -> None:
        name = type(self).__name__
        if spaces.agents:
            raise ConfigError(
                f"the env has several agents ({listed(spaces.agents.names)}), and {name} is one policy. "
                "Build them all with Policies(cfg, collector_env.spaces), and train each through for_policy."
            )
        if self.trains_as_team and not self.off_policy:
            raise ConfigError(f"{name} has trains_as_team, which is for algorithms that learn from replay")
        if spaces.members and cfg.replay.hindsight:
            raise ConfigError("replay.hindsight asks the env for one agent's rewards, so it is not for several")
        if not spaces.members and (self.sees_team_state or self.trains_as_team):
            raise ConfigError(f"{name} is for an env with several agents, such as PettingZoo's, but this has one")
        given = [key for key, usual in Agents().model_dump().items() if cfg.agents[key] != usual]
        if given and not spaces.members:
            raise ConfigError(f"agents.{given[0]} is set, but the env has only one agent")

    def _given_or_named(self, model: nn.Module | None, encoder: nn.Module | None) -> tuple[nn.Module | None, ...]:
        """The user's model and encoder: as the script gave them, or built from their names in the config."""
        named = {f"model.{key}": name for key in ("module", "encoder") if ":" in (name := self.cfg.model[key] or "")}
        if len(sources := [*named, *[f"the script's {self.own}="] * bool(self.own)]) > 1:
            raise ConfigError(f"{' and '.join(sources)} each give the network. Keep one of them.")
        for key, name in named.items():
            built = call_by_name(name, key, cfg=self.cfg, spaces=self.spaces)
            if not isinstance(built, nn.Module):
                raise ConfigError(f"{key} {name!r} must give an nn.Module, but gave a {type(built).__name__}")
            return (built, None) if key == "model.module" else (None, built)
        return model, encoder

    def _check_model(self) -> None:
        name = type(self).__name__
        if self.off_policy and self.cfg.learn.batch_size is None:
            raise ConfigError(f"{name} draws its minibatches from replay, so learn.batch_size must be a number")
        if self.cfg.data or self.cfg.max_train_iter:
            self.check_takes_data("data" if self.cfg.data else "max_train_iter")
        if self.cfg.model.rnn and self.memory is None:
            raise ConfigError(f"model.rnn is set, but {name}'s model is not recurrent: it has no initial_state(n)")
        if self.spaces.mask and not self.outputs.keys() & self.masked_outputs:
            raise ConfigError(
                f"the env has an action mask, but {name} has no output `{'` or `'.join(self.masked_outputs)}` to apply "
                "it to. Name the output that rates the actions in the class's `masked_outputs`."
            )
        if self.memory is None:
            model_checks.check_model(self.model, self.spaces, self.outputs, name)
        else:
            model_checks.check_recurrent_model(self.model, self.memory, self.spaces, self.outputs, name)
        if self.has_q_critic:
            model_checks.check_critic(self.model, self.memory, self.spaces, self.critic_shape, name)
        if self.sees_team_state:
            acting = {key: shape for key, shape in self.outputs.items() if key != self.value_output}
            model_checks.check_acts_alone(self.model, self.memory, self.spaces, acting)


def policy_class(algo: str) -> type[Policy]:
    if not (isinstance(kind := class_named(algo), type) and issubclass(kind, Policy)):
        raise ConfigError(f"algo {algo!r} must name a subclass of ding_like.policy.Policy")
    return kind
