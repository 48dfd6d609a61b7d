"""`ditask eval`."""

import json
import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from easydict import EasyDict

from ding_like.config.layers import merged
from ding_like.config.resolve import resolve
from ding_like.config.sources import read_assignment
from ding_like.entry.loading import LoadedPolicy, load_named
from ding_like.envs.attributes import call_attribute, set_attribute
from ding_like.envs.batch import EnvBatch, make_envs
from ding_like.envs.fewer_actions import with_fewer_actions
from ding_like.errors import ConfigError, RunError, UsageError
from ding_like.framework.runtime.long_waits import reporting_hangs
from ding_like.learning import Players
from ding_like.learning.evaluation import evaluate, evaluator_envs, summarize
from ding_like.run.files import write_atomically
from ding_like.run.plain_config import plain
from ding_like.system.env_programs import ending_programs
from ding_like.system.threads import single_threaded
from ding_like.values.tree import leaves, nested

_USUAL_FPS = 30
_SHARES = ("win_rate", "draw_rate", "loss_rate")
_EVALUATION_KEYS = ("seed", "env.", "eval.")
_TRAINING_KEYS = {
    *("env.num", "env.normalize", "env.clip_reward", "env.take_over_wrappers", "env.step_info_keys"),
    "env.restore_timeout",
    *("eval.every", "eval.stop_value", "eval.lag"),
}


def command(
    run_dir: str,
    episodes: int | None,
    seed: int | None,
    env: str | None,
    video: bool,
    as_json: bool,
    sample: bool | None = None,
    assignments: Sequence[str] = (),
    against: str | None = None,
    **names: Any,
) -> str:
    if video and find_spec("imageio_ffmpeg") is None:
        raise UsageError("--video needs ding_like's `video` extra: in its clone, pip install '.[video]'")
    policy = load_named(run_dir, **names)
    flags = {"seed": seed, "eval.episodes": episodes, "eval.sample": sample, "env.id": env}
    cfg, task = _task_for(policy, assignments, flags)
    if against is not None:
        if not isinstance(policy._actor, Players):
            raise UsageError("--against is for an env with several agents, but the run's has one")
        policy._actor.meet(against)
    arguments, attributes, calls = plain(cfg.env.kwargs) | plain(cfg.env.eval_kwargs), task["attributes"], task["calls"]
    with single_threaded(), reporting_hangs("the evaluation"), ending_programs():
        path = Path(run_dir).expanduser() / "video.mp4"
        recorded = {"video": str(_record(cfg, policy, task, path))} if video else {}
        with _opened(cfg, policy, task) as envs:
            played = evaluate(cfg, policy._actor, envs)
    row = {name: None if math.isnan(value) else value for name, value in summarize(cfg, played).items()}
    result = {
        "mean_return": row["return"],
        "std_return": row["return_std"],
        "mean_length": row["length"],
        "episodes": len(played),
        "returns": [None if math.isnan(episode.score) else episode.score for episode in played],
        "info": {name.removeprefix("info/"): it for name, it in row.items() if name.startswith("info/")},
        "missing": {name.removeprefix("missing/"): int(it or 0) for name, it in row.items() if name[:8] == "missing/"},
        **(_by_agent(row) if policy.spaces.agents else {}),
        "which": policy.which,
        "env_step": policy.env_step,
        "step": policy._step,
        "sample": cfg.eval.sample,
        "env": cfg.env.id,
        "env_kwargs": arguments,
        "env_attributes": {name: repr(value) for name, value in attributes.items()},
        "env_calls": [_as_typed(call["name"], call["args"], call["kwargs"]) for call in calls],
        **recorded,
    }
    return json.dumps(result) if as_json else _described(result)


def env_for(policy: LoadedPolicy, env: str | None, assignments: Sequence[str]) -> Any:
    """One env as the run's evaluator had it. The caller closes it."""
    cfg, task = _task_for(policy, assignments, {"env.id": env})
    built = _envs_for(cfg, policy).make_one()
    for name, value in task["attributes"].items():
        set_attribute(built, name, value)
    for call in task["calls"]:
        call_attribute(built, call["name"], call["args"], call["kwargs"])
    return built


def _task_for(policy: LoadedPolicy, assignments: Sequence[str], flags: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The config, and the changes that the run had made to its evaluator's envs."""
    changes = merged(
        *map(read_assignment, assignments), nested({key: it for key, it in flags.items() if it is not None})
    )
    cfg = _config(policy, changes)
    is_other_env = "id" in changes.get("env", {})
    if not is_other_env and (policy._own_env or not cfg.env.id):
        why = "the run's env came from a function in its script" if policy._own_env else "the run had no env"
        raise UsageError(f"{why}. Name one with --env MODULE:CALLABLE.")
    # The stored attributes are set after the env is built, so they would undo an argument from --set.
    asked = {name for key in ("kwargs", "eval_kwargs") for name in changes.get("env", {}).get(key, ())}
    attributes = {name: it for name, it in policy._eval_task["attributes"].items() if name not in asked}
    calls = [] if asked else policy._eval_task["calls"]
    if lost := [call["name"] for call in calls if "args" not in call]:
        raise UsageError(
            f"the run changed its task with call({lost[0]!r}, ...), whose arguments a checkpoint cannot hold. "
            "Give the env the task as an argument, with --set env.kwargs.NAME=VALUE."
        )
    return cfg, {"attributes": attributes, "calls": calls}


def _by_agent(row: dict[str, Any]) -> dict[str, Any]:
    def ending_in(suffix: str) -> dict[str, Any]:
        return {name.removesuffix(suffix): it for name, it in row.items() if name.endswith(suffix)}

    teams = {name: row[name] for name in ("team_return", *_SHARES) if name in row}
    matches = {label[3:]: {it: row[f"{label}/{it}"] for it in _SHARES} for label in ending_in("/win_rate")}
    return {"agents": ending_in("/return"), "teams": ending_in("/team_return"), **teams, "against": matches}


def _config(policy: LoadedPolicy, changes: dict[str, Any]) -> Any:
    stored, env = plain(policy.config), changes.get("env")
    resolve(stored, [changes])  # raises if a key or a value is bad
    if idle := [key for key, _ in leaves(changes) if not key.startswith(_EVALUATION_KEYS) or key in _TRAINING_KEYS]:
        raise UsageError(f"--set {idle[0]} would change nothing here. eval takes seed, and the keys of env and eval.")
    if env:
        stored["env"] |= {key: {} for key in ("kwargs", "eval_kwargs") if env.get(key) == {}}
        # The stored `eval_kwargs` would win over an argument that is set now.
        for name in env.get("kwargs", ()):
            stored["env"]["eval_kwargs"].pop(name, None)
    return EasyDict(resolve(stored, [changes]))


def _as_typed(name: str, args: list[Any], kwargs: dict[str, Any]) -> str:
    return f"{name}({', '.join([*map(repr, args), *(f'{key}={value!r}' for key, value in kwargs.items())])})"


def _described(result: dict[str, Any]) -> str:
    changes = [f"{name}={value}" for name, value in result["env_attributes"].items()] + result["env_calls"]
    lines = [
        f"The {result['which']} checkpoint, from step {result['step']:,}, over {result['episodes']} "
        f"{'sampled' if result['sample'] else 'greedy'} episodes of "
        f"{_as_typed(result['env'], [], result['env_kwargs'])}{', with ' * bool(changes)}{', '.join(changes)}:"
    ]
    if scores := [score for score in result["returns"] if score is not None]:
        lines.append(
            f"mean_return {result['mean_return']:.6g} (deviation {result['std_return']:.3g}, from {min(scores):.6g} to "
            f"{max(scores):.6g}), mean length {result['mean_length']:.6g}"
        )
    lines += [f"  {name}: return {mean:.6g}" for name, mean in result.get("agents", {}).items()]
    teams = result.get("teams") or ({"the trained agents": result["team_return"]} if "team_return" in result else {})
    lines += [f"  {name} together: {mean:.6g}" for name, mean in teams.items() if name not in result["agents"]]
    for label, it in result.get("against", {}).items():
        lines.append(
            f"against {label}: {it['win_rate']:.1%} won, {it['draw_rate']:.1%} drawn, {it['loss_rate']:.1%} lost"
        )
    lines += [f"{key} {mean:.6g}" for key, mean in result["info"].items()]
    lines += [
        f"{count} episodes gave no {key}, and are left out of its mean" for key, count in result["missing"].items()
    ]
    return "\n".join(lines + [f"The video is {result.get('video')}"] * ("video" in result))


def _envs_for(cfg: Any, policy: LoadedPolicy) -> EnvBatch:
    envs = make_envs(cfg)[1]
    # A run without an env knows only the range of the recorded actions.
    if not (policy.config.env.id or policy._own_env) and policy.spaces.action != envs.spaces.action:
        envs = make_envs(cfg, partial(with_fewer_actions, cfg.env.id, policy.spaces.action))[1]
    if not policy.spaces.fits(envs.spaces) or bool(policy.spaces.mask) != bool(envs.spaces.mask):
        raise ConfigError(f"the policy was trained for {policy.spaces}, but the env has {envs.spaces}")
    if envs.spaces.normalized and not policy.spaces.normalized:
        raise ConfigError("the env has a normalising wrapper, and the policy was trained without it")
    return envs


@contextmanager
def _opened(cfg: Any, policy: LoadedPolicy, task: dict[str, Any]) -> Iterator[EnvBatch]:
    with closing(_envs_for(cfg, policy)) as envs:
        for name, value in task["attributes"].items():
            envs.set_attr(name, value)
        envs.open(evaluator_envs(cfg, envs), with_state=False)
        if task["calls"]:
            envs.reset()
        for call in task["calls"]:
            envs.call(call["name"], *call["args"], **call["kwargs"])
        yield envs


def _record(cfg: Any, policy: LoadedPolicy, task: dict[str, Any], path: Path) -> Path:
    """Record the evaluation's first episode as a video at `path`."""
    import imageio_ffmpeg

    rendering = {"env": {"eval_kwargs": {"render_mode": "rgb_array"}}, "eval": {"episodes": 1}}
    cfg = EasyDict(resolve(cfg, [rendering]))
    with ExitStack() as stack:
        draft = Path(stack.enter_context(tempfile.TemporaryDirectory())) / path.name
        envs = stack.enter_context(_opened(cfg, policy, task))
        writer: Any = None

        def film() -> None:
            nonlocal writer
            frame = np.asarray(envs.call("render")[0])
            if frame.dtype != np.uint8 or frame.shape[2:] != (3,):
                raise UsageError("--video needs an env whose render() gives a uint8 image of (height, width, 3)")
            if writer is None:
                fps = envs.call("metadata")[0].get("render_fps") or _USUAL_FPS
                writer = imageio_ffmpeg.write_frames(
                    draft, frame.shape[1::-1], fps=fps, macro_block_size=2, ffmpeg_log_level="error"
                )
                stack.callback(writer.close)
                writer.send(None)
            writer.send(np.ascontiguousarray(frame))

        try:
            evaluate(cfg, policy._actor, envs, film)
        except (ConfigError, RunError) as error:
            raise type(error)(
                f"--video builds the env with render_mode='rgb_array' and renders it, but {error}"
            ) from None
        writer.close()
        write_atomically(path, draft.read_bytes())
    return path
