"""A script's own module, with the native inputs and outputs."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ding_like.compat.checking import valid
from ding_like.errors import ConfigError
from ding_like.values.tree import map_leaves


class NativeModel(nn.Module):
    """A DI-engine module with the native inputs and outputs, for `load_policy`. `kind` is ppo, dqn or encoder."""

    def __init__(self, module: nn.Module, kind: str) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise ConfigError(f"a model or encoder is an instance of nn.Module, not {module!r:.80}")
        self.module, self._kind = module, valid("kind", kind, Literal["ppo", "dqn", "encoder"])

    def forward(self, obs: Any) -> Any:
        obs = map_leaves(_as_collated, obs)
        if self._kind == "encoder":
            return self.module(obs)
        out = self.module(obs) if self._kind == "dqn" else self.module(obs, mode="compute_actor_critic")
        wanted = ["logit", *["value"] * (self._kind == "ppo")]
        if not isinstance(out, Mapping) or not all(name in out for name in wanted):
            raise ConfigError(f"{type(self.module).__name__} must return a dict with {' and '.join(wanted)}")
        if self._kind == "dqn":
            return {"q": out["logit"]}
        return {**_action_outputs(out["logit"]), "value": out["value"].reshape(-1)}


def _as_collated(leaf: Tensor) -> Tensor:
    """DI-engine gives its modules float32, and `[B]` in place of `[B, 1]`."""
    return (leaf.squeeze(1) if leaf.dim() == 2 and leaf.shape[1] == 1 else leaf).float()


def _action_outputs(logit: Any) -> dict[str, Tensor]:
    """An actor's `logit` for discrete, continuous or hybrid actions, under the native names."""
    if not isinstance(logit, Mapping):
        return {"logits": logit if isinstance(logit, Tensor) else torch.cat(logit, -1)}
    if "action_type" in logit:
        return _action_outputs(logit["action_type"]) | _action_outputs(logit["action_args"])
    return {"mean": logit["mu"], "log_std": logit["sigma"].log()}
