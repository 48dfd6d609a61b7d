"""Converts a policy's actions to an env's, in torch. `envs/actions.py` has the rules, and does it in numpy."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Tuple
from torch import Tensor

from ding_like.envs.actions import action_columns, scale_of
from ding_like.envs.spaces import first_values, nest


def tensor_adapter(space: Any, device: torch.device) -> Callable[[Tensor], Any]:
    """Return a function that converts policy actions to new `[N, ...]` tensors on `device`."""
    if isinstance(space, Dict | Tuple):
        parts = [(tensor_adapter(leaf.space, device), own) for leaf, own in action_columns(space)]
        return lambda actions: nest(space, (adapt(actions[:, own]) for adapt, own in parts))
    dtype = getattr(torch, np.dtype(space.dtype).name)
    if not isinstance(space, Box):
        start = torch.as_tensor(first_values(space), device=device)
        return lambda actions: (actions.to(device) + start).to(dtype).reshape(-1, *space.shape)
    middle, radius, low, high = (torch.as_tensor(it, device=device) for it in scale_of(space))

    def adapt(actions: Tensor) -> Tensor:
        scaled = torch.addcmul(middle, radius, actions.to(device)).clamp(low, high)
        return (scaled if dtype.is_floating_point else scaled.round()).to(dtype).reshape(-1, *space.shape)

    return adapt
