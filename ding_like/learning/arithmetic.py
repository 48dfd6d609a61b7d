"""An estimate of the arithmetic in a gradient step, from the model and the config alone."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ding_like.learning.algorithm import Algorithm
from ding_like.system.threads import torch_threads

_ROWS = 2
_CONVOLUTIONS = {F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d}
_ALONG_LAST_DIMENSION = {
    *(F.linear, F.multi_head_attention_forward, torch.matmul, Tensor.matmul),
    *(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu),
}


class Arithmetic(NamedTuple):
    multiplications: int
    """In one forward pass over a minibatch."""
    has_convolutions: bool


def estimate_arithmetic(policy: Algorithm) -> Arithmetic:
    """Count a minibatch's multiplications: each weight once per row, pixel or time step that it is applied to."""
    # Use a copy, and restore torch's generator, so that the estimate cannot change the run.
    model, spaces = copy.deepcopy(policy.model).cpu().eval(), policy.spaces
    obs = spaces.nested([torch.from_numpy(leaf) for leaf in spaces.listed(spaces.empty_observations(_ROWS))])
    with torch.no_grad(), torch.random.fork_rng(devices=[]), torch_threads(1), _WeightUses() as uses:
        if policy.memory is None:
            model(obs)
        else:
            policy.memory.unroll(model, obs, policy.memory.initial(model, _ROWS), torch.ones(1, _ROWS).bool())
    looked_up = {id(part.weight) for part in model.modules() if isinstance(part, nn.Embedding | nn.EmbeddingBag)}
    per_row = sum(
        weight.numel() * uses.per_row.get(id(weight), id(weight) not in looked_up) for weight in model.parameters()
    )
    return Arithmetic(per_row * _minibatch_rows(policy), uses.has_convolutions)


def _minibatch_rows(policy: Algorithm) -> int:
    size, rollout = policy.cfg.learn.batch_size, policy.cfg.collect.n_sample
    return int(size if policy.off_policy else min(size or rollout, rollout))


class _WeightUses(TorchFunctionMode):
    """Counts the uses of each weight. torch's FlopCounterMode imports the compiler, which takes over a second."""

    def __init__(self) -> None:
        super().__init__()
        self.per_row: dict[int, int] = {}
        """By a parameter's id."""
        self.has_convolutions = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _CONVOLUTIONS:
            self.has_convolutions, places = True, result[:, :1].numel()
        elif func in _ALONG_LAST_DIMENSION and args:
            places = args[0].shape[:-1].numel()
        else:
            return result
        for weight in tree_leaves((args[1:], kwargs)):
            if isinstance(weight, nn.Parameter):
                self.per_row[id(weight)] = self.per_row.get(id(weight), 0) + max(places // _ROWS, 1)
        return result
