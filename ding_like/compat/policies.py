"""The policies, as a script makes them: from `cfg.policy` and a model."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import nn

from ding_like import policy as native
from ding_like.compat.config import policy_settings
from ding_like.compat.experiment import Experiment
from ding_like.compat.models import TEMPLATES, RainbowDQN
from ding_like.compat.notices import LOADING
from ding_like.errors import ConfigError, PipelineError


class Mode:
    """`learn_mode`, `collect_mode` or `eval_mode`. Each middleware takes the native mode that it needs."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"a policy's modes have no {name} here: they are for the middleware alone. {LOADING}")


class _Policy:
    _native: ClassVar[type[native.Policy]]
    type: ClassVar[str]

    def __init__(self, cfg: Any, model: nn.Module | None = None, enable_field: Sequence[str] | None = None) -> None:
        """Without a `model` it makes DI-engine's default from `cfg.model`."""
        own = [name for kind in type(self).__mro__ if kind.__module__ != __name__ for name in vars(kind)]
        if changed := [name for name in own if not name.startswith(("__", "_abc"))]:
            raise self._unused(changed[0])
        given = policy_settings(cfg)
        if given["policy.type"] != self.type:
            raise ConfigError(
                f"the script builds {type(self).__name__}, but the policy type is {given['policy.type']!r}"
            )
        self._model = TEMPLATES[self.type](**cfg.model) if model is None else model
        self._experiment = Experiment(given, self._native, self._model)
        self.learn_mode = self.collect_mode = self.eval_mode = Mode(self._experiment)

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self) or name not in ("_model", "_experiment", "learn_mode", "collect_mode", "eval_mode"):
            raise self._unused(name)
        super().__setattr__(name, value)

    def _unused(self, name: str) -> PipelineError:
        return PipelineError(
            f"{type(self).__name__} has its own {name}, which nothing would use. Set it in the config, or "
            f"subclass ding_like.policy.{self._native.__name__} in a native pipeline: docs/algorithms.md."
        )


class PPOPolicy(_Policy):
    """PPO, for a `VAC`."""

    type, _native = "ppo", native.PPOPolicy


class DQNPolicy(_Policy):
    """Double DQN, for a `DQN`."""

    type, _native = "dqn", native.DQNPolicy


class QRDQNPolicy(_Policy):
    """Quantile regression DQN, for a `QRDQN`."""

    type, _native = "qrdqn", native.QRDQNPolicy


class RainbowDQNPolicy(_Policy):
    """Rainbow, for a `RainbowDQN`."""

    type, _native = "rainbow", native.RainbowPolicy

    def __init__(self, cfg: Any, model: nn.Module | None = None, enable_field: Sequence[str] | None = None) -> None:
        super().__init__(cfg, model, enable_field)
        # DI-engine's loss takes the atoms from the config, and its network from its own arguments.
        for name, value in model.atoms.items() if isinstance(model, RainbowDQN) else ():
            if cfg.model.get(name, value) != value:
                raise ConfigError(f"policy.model.{name} is {cfg.model[name]}, but the RainbowDQN has {value}")


class R2D2Policy(_Policy):
    """Double DQN on replayed sequences, for a `DRQN`."""

    type, _native = "r2d2", native.DQNPolicy


class DiscreteSACPolicy(_Policy):
    """SAC over discrete actions, for a `DiscreteQAC`."""

    type, _native = "discrete_sac", native.SACPolicy


class SACPolicy(_Policy):
    """SAC, for a `ContinuousQAC`."""

    type, _native = "sac", native.SACPolicy


class TD3Policy(_Policy):
    """TD3, for a `ContinuousQAC`."""

    type, _native = "td3", native.TD3Policy


POLICIES = {kind.type: kind for kind in _Policy.__subclasses__()}


def experiment_of(policy: object) -> Experiment:
    if not isinstance(policy, Mode | _Policy):
        raise PipelineError(f"ding_like.compat's middleware take its own policies, not a {type(policy).__name__}")
    return policy._experiment
