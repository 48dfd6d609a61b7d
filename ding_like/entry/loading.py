"""`load_policy`: a trained policy, outside the trainer."""

import logging
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from easydict import EasyDict
from torch import nn

from ding_like.config.resolve import resolve
from ding_like.config.seeds import generator
from ding_like.envs import contract
from ding_like.envs.actions import action_adapter
from ding_like.envs.buffers import Buffers
from ding_like.envs.descriptions import spaces_from
from ding_like.envs.spaces import MASK
from ding_like.errors import UsageError
from ding_like.learning.export import write_onnx
from ding_like.learning.shards import Shard
from ding_like.policy.lookup import policy_class
from ding_like.run.checkpoint import read_checkpoint
from ding_like.run.folder import RunFolder
from ding_like.system.import_by_name import find_callable

logger = logging.getLogger("ding_like")


def load_policy(
    run_dir: str | os.PathLike[str],
    which: str = "best",
    model: nn.Module | None = None,
    *,
    encoder: nn.Module | None = None,
) -> "LoadedPolicy":
    """The run's `best` or `latest` policy, on the CPU. Pass `model` or `encoder` if the run trained one of your own."""
    if (which := str(which).lower()) not in ("best", "latest"):
        raise UsageError(f"`which` is 'best' or 'latest', not {which!r}")
    folder = RunFolder.find(Path(run_dir))
    if not folder.checkpoint(which).exists():
        if not folder.checkpoint("latest").exists():
            raise UsageError(f"{folder.path} has no {which} checkpoint yet")
        logger.warning("The run has no evaluation, and so no best checkpoint. This is its latest.")
        which = "latest"
    saved = read_checkpoint(folder.checkpoint(which))
    if "model" not in saved:
        raise UsageError(f"{folder.checkpoint(which)} holds no policy")
    if (own := saved["own_module"]) and model is None and encoder is None:
        raise UsageError(
            f"the run trained a module of your own, and a checkpoint holds no code. Pass a new one as {own}=, "
            f"or give ditask --{own} MODULE:CALLABLE."
        )
    return LoadedPolicy(saved, which, model, encoder)


def load_named(run_dir: str, which: str, model: str | None, encoder: str | None) -> "LoadedPolicy":
    """Like `load_policy`, but with the model or the encoder named as `module:callable`."""
    built = {}
    for flag, name in {"model": model, "encoder": encoder}.items():
        if name is not None:
            if ":" not in name:
                raise UsageError(f"--{flag} takes MODULE:CALLABLE, such as my_models:Net, but got {name!r}")
            module, _, function = name.rpartition(":")
            built[flag] = find_callable(module, function, f"--{flag} {name}")()
    return load_policy(run_dir, which, **built)


class LoadedPolicy:
    """Acts as the run's evaluator did, in one env."""

    def __init__(self, saved: dict[str, Any], which: str, model: nn.Module | None, encoder: nn.Module | None) -> None:
        self.config: Any = EasyDict(resolve(saved["config"], []))
        self.spaces = spaces = spaces_from(saved["spaces"])
        self.which, self.env_step = which, saved["env_step"]
        self._own_env, self._eval_task = saved["own_env"], {"attributes": {}, "calls": [], **saved.get("eval_task", {})}
        self._rng = generator(self.config.seed, "sampling")
        parts = {name: part for name, part in {"model": model, "encoder": encoder}.items() if part is not None}
        if parts:  # the given module replaces the config's, whose code may have moved
            self.config.model.module = None
            self.config.model.encoder = "auto" if ":" in self.config.model.encoder else self.config.model.encoder
        with torch.random.fork_rng(devices=[]):
            self._actor = policy_class(self.config.algo)(self.config, spaces, **parts).eval_mode
        self._actor.load_saved(saved)
        self._arrays, self._adapt = Buffers(spaces, 1).now, action_adapter(spaces.action)
        self._shards = [Shard(slice(None), generator(self.config.seed, "evaluating"))]
        self.reset()

    def reset(self) -> None:
        """Call this when an episode begins, so that a recurrent policy forgets the previous one."""
        self._memory = self._actor.blank_memory(1)

    def act(self, obs: Any, action_mask: Any = None, *, sample: bool | None = None) -> Any:
        """The env's action for one raw observation. `action_mask` is for an env that gives it apart from that.

        With `sample` it is drawn as in training, and else it is the greedy one. The default is the run's `eval.sample`.
        """
        inputs = self._read(obs, action_mask) | self._memory
        noise = self._actor.policy.noise(self._rng, 1) if self._samples(sample) else None
        action = self._actor.choose(self._actor.forward(inputs, self._shards), noise)
        if self._memory:
            self._memory["first"].fill(False)
        return self._adapt(action)[0]

    def export(self, path: str | os.PathLike[str], *, sample: bool | None = None) -> None:
        """Write the policy as ONNX. `sample` is as in `act`."""
        write_onnx(self._actor, Path(path), self._samples(sample))

    def _samples(self, asked: bool | None) -> bool:
        return bool(self.config.eval.sample if asked is None else asked)

    def _read(self, obs: Any, mask: Any) -> dict[str, Any]:
        spaces, arrays = self.spaces, self._arrays
        if mask is None and spaces.mask in ("info", "method"):
            source = f"info[{MASK!r}]" if spaces.mask == "info" else "env.action_masks()"
            raise UsageError(f"this policy was trained under a mask. Pass it, as in act(obs, {source}).")
        if mask is not None and not spaces.mask:
            raise UsageError("this policy was trained without a mask, so it takes none")
        try:
            contract.write_observation(arrays, 0, spaces, obs)
            for array, leaf in zip(arrays, spaces.leaves, strict=False):
                if found := contract.find_illegal(array, leaf.space):
                    raise contract.Breach(f"its {leaf.name} holds {array[found[0]]}, which {found[1]}")
            if spaces.mask:
                contract.write_mask(
                    arrays[-1][0], contract.find_mask(spaces, obs, {}) if mask is None else mask, spaces
                )
                if not np.logical_or.reduceat(arrays[-1][0], spaces.mask_starts).all():
                    raise contract.Breach("its mask allows no action")
        except contract.Breach as breach:
            raise UsageError(f"act() takes one observation as the env gives it, but {breach}") from None
        return {"obs": spaces.stored(arrays), **({MASK: arrays[-1]} if spaces.mask else {})}
