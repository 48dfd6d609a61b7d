"""`compile_config`, for a main config and a create config."""

import copy
import itertools
import os
import runpy
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from easydict import EasyDict

from ding_like.compat.checking import checked, flattened, valid
from ding_like.compat.envs import find_env_class
from ding_like.compat.keys import KEYS
from ding_like.compat.notices import notice
from ding_like.config.layers import merged
from ding_like.config.resuming import named_run_dir
from ding_like.errors import ConfigError
from ding_like.run.files import writing
from ding_like.run.folder import RunFolder
from ding_like.run.options import current_options
from ding_like.values.tensors import torch_module
from ding_like.values.tree import nested

_WHOLE = "_whole_config"
_READ_BACK = ("seed", "env.num", "env.eval_num", "replay.size")
"""The script builds things from these, so it has to see what `ditask`'s flags make of them."""
_FOR_SCRIPTS: dict[str, dict[str, Any]] = {
    "ppo": {"on_policy": True},
    "dqn": {"model": {"encoder_hidden_size_list": [128, 128, 64]}},
    "qrdqn": {"model": {"encoder_hidden_size_list": [128, 128, 64]}},
    "rainbow": {"model": {"encoder_hidden_size_list": [128, 128, 64], "v_min": -10, "v_max": 10, "n_atom": 51}},
    "r2d2": {},
    "discrete_sac": {"model": {"twin_critic": True}},
    "sac": {"model": {"twin_critic": True, "action_space": "reparameterization"}},
    "td3": {"model": {"twin_critic": True}},
}
_FOR_EVERY_SCRIPT = {"on_policy": False, "multi_gpu": False, "model": {}, "collect": {"unroll_len": 1}}
"""Defaults under `policy` that only the script reads."""


def compile_config(
    cfg: Mapping[str, Any],
    env_manager: object = None,
    policy: Any = None,
    *,
    env: Any = None,
    seed: int | None = None,
    auto: bool = False,
    create_cfg: Mapping[str, Any] | None = None,
    save_cfg: bool = True,
    save_path: str | None = None,
    renew_dir: bool = True,
) -> EasyDict:
    """A checked copy of `cfg`, with DI-engine's defaults. Its `exp_name` is the run folder.

    The algorithm is `create_cfg.policy.type`, or that of the class `policy`.
    """
    if not isinstance(cfg, Mapping) or not isinstance(create_cfg, Mapping | None):
        raise ConfigError("compile_config takes main_config, and create_cfg=create_config. read_config reads a file's.")
    created = _from_create_config(create_cfg or {}, env)
    given = merged(created, copy.deepcopy(dict(cfg)), {} if seed is None else {"seed": seed})
    if not isinstance(given.setdefault("policy", {}), dict):
        raise ConfigError(f"policy should hold keys with values, but is {given['policy']!r:.80}")
    if (algo := given["policy"].get("type") or getattr(policy, "type", None)) is None:
        raise ConfigError("compile_config needs the algorithm. Pass create_cfg=create_config, with its policy.type.")
    given["policy"]["type"] = algo = str(algo).removesuffix("_command")
    values = checked(given, seen={})
    if save_path is not None:
        notice("save_path", "the run folder has the config, as config.yaml.")

    options, flags = current_options(), flagged_values()
    for name, key in KEYS[algo].items():
        if key.native in _READ_BACK and key.native in flags:
            values[name] = valid(key.native, flags[key.native], key.kind)
    values["exp_name"] = run_folder(values["exp_name"], renew_dir)
    if save_cfg and options.speaks and not options.plan_workers:
        with writing(folder := Path(options.home or "", values["exp_name"]).expanduser()):
            folder.mkdir(parents=True, exist_ok=True)
    compiled = EasyDict(merged({"policy": merged(_FOR_EVERY_SCRIPT, _FOR_SCRIPTS[algo])}, given, nested(values)))
    evaluator = {"n_episode": compiled.env.n_evaluator_episode, "stop_value": compiled.env.stop_value}
    compiled.policy.eval.evaluator.update(evaluator)
    vars(compiled.policy)[_WHOLE] = compiled, flattened(compiled)
    torch_module().manual_seed(compiled.seed)
    return compiled


def read_config(path: str | os.PathLike[str]) -> tuple[EasyDict, EasyDict]:
    """`main_config` and `create_config` of a Python file, which it runs."""
    if Path(path).suffix != ".py" or not Path(path).is_file():
        raise ConfigError(f"{path} is no Python file")
    found = runpy.run_path(os.fspath(path))
    if missing := [name for name in ("main_config", "create_config") if name not in found]:
        raise ConfigError(f"{path} sets no {missing[0]}")
    return EasyDict(found["main_config"]), EasyDict(found["create_config"])


def policy_settings(section: Any) -> dict[str, Any]:
    """The checked keys of the config that `cfg.policy` is a part of, as the script has left it."""
    whole, seen = getattr(section, "__dict__", {}).get(_WHOLE, (None, None))
    if whole is None:
        raise ConfigError("a policy takes cfg.policy, where cfg is what ding_like.compat.compile_config returned")
    return checked({**whole, "policy": section}, seen)


def flagged_values() -> dict[str, Any]:
    """The native keys that `ditask` sets over the script's, by their dotted names."""
    return flattened(merged(*current_options().layers))


def run_folder(wanted: str, renew: bool = True) -> str:
    """`--run-dir` wins. A folder that holds a run is left alone, and the new one has the time in its name."""
    options = current_options()
    if named := named_run_dir(options):
        return named
    stamped = wanted.rstrip("/") + time.strftime("_%y%m%d_%H%M%S")
    names = itertools.chain([wanted, stamped], (f"{stamped}_{number}" for number in itertools.count(2)))
    return next(name for name in names if not (renew and RunFolder.holds_run(Path(options.home or "", name))))


def _from_create_config(create_cfg: Mapping[str, Any], env: Any) -> dict[str, Any]:
    """Convert `create_cfg` to a layer under the main config. The buffer type is dropped, as there is only one here."""
    parts = {name: dict(create_cfg[name] or {}) for name in create_cfg}
    for name in parts.keys() - {"env", "env_manager", "policy", "replay_buffer", "collector"}:
        raise ConfigError(f"create_config.{name} is not supported. Remove it, and write that part as a middleware.")
    kind = env or find_env_class(parts.get("env", {}))
    defaults = dict(kind.default_config()) if hasattr(kind, "default_config") else {}
    own = {
        "env": {**parts.get("env", {}), "manager": parts.get("env_manager", {})},
        "policy": {**parts.get("policy", {}), "collect": {"collector": parts.get("collector", {})}},
    }
    return merged({"env": copy.deepcopy(defaults)}, own)
