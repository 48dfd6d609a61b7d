"""`ditask eval`."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from easydict import EasyDict

from ding_like.config.resolve import resolve
from ding_like.entry.loading import LoadedPolicy, load_named
from ding_like.envs.batch import EnvBatch, make_envs
from ding_like.errors import ConfigError, RunError, UsageError
from ding_like.framework.middleware.player import count_eval_envs, evaluate
from ding_like.framework.programs import ending_programs
from ding_like.framework.threads import single_threaded
from ding_like.run.files import write_atomically

_USUAL_FPS = 30


def command(
    run_dir: str, episodes: int | None, seed: int | None, env: str | None, video: bool, as_json: bool, **names: Any
) -> str:
    if video and find_spec("imageio_ffmpeg") is None:
        raise UsageError("--video needs ding_like's `video` extra: in its clone, pip install '.[video]'")
    policy = load_named(run_dir, **names)
    changes = {"seed": seed, "eval": episodes and {"episodes": episodes}, "env": env and {"id": env}}
    cfg = EasyDict(resolve(policy.config, [{key: value for key, value in changes.items() if value is not None}]))
    if env is None and (policy._own_env or not cfg.env.id):
        raise UsageError("the run's env came from a function in its script. Name one with --env MODULE:CALLABLE.")
    with single_threaded(), ending_programs():
        recorded = {"video": str(_record(cfg, policy, Path(run_dir).expanduser() / "video.mp4"))} if video else {}
        with _opened(cfg, policy) as (envs, count):
            played = evaluate(cfg, policy._actor, envs, count)
    returns = np.array([episode.score for episode in played])
    result = {
        "mean_return": returns.mean(),
        "std_return": returns.std(),
        "mean_length": np.mean([episode.length for episode in played]),
        "episodes": len(played),
        "returns": returns.tolist(),
        "which": policy.which,
        "env_step": policy.env_step,
        **recorded,
    }
    if as_json:
        return json.dumps(result)
    return (
        f"The {policy.which} checkpoint, from step {policy.env_step:,}, over {len(played)} episodes:\n"
        f"mean_return {returns.mean():.6g} (deviation {returns.std():.3g}, from {returns.min():.6g} to "
        f"{returns.max():.6g}), mean length {result['mean_length']:.6g}"
    ) + "".join(f"\nThe video is {path}" for path in recorded.values())


@contextmanager
def _opened(cfg: Any, policy: LoadedPolicy) -> Iterator[tuple[EnvBatch, int]]:
    with closing(make_envs(cfg)[1]) as envs:
        if not policy.spaces.fits(envs.spaces) or bool(policy.spaces.mask) != bool(envs.spaces.mask):
            raise ConfigError(f"the policy was trained for {policy.spaces}, but the env has {envs.spaces}")
        envs.open(range(count := count_eval_envs(cfg, envs)))
        yield envs, count


def _record(cfg: Any, policy: LoadedPolicy, path: Path) -> Path:
    """The evaluation's first episode."""
    import imageio_ffmpeg

    rendering = {"env": {"eval_kwargs": {"render_mode": "rgb_array"}}, "eval": {"episodes": 1}}
    cfg = EasyDict(resolve(cfg, [rendering]))
    with ExitStack() as stack:
        draft = Path(stack.enter_context(tempfile.TemporaryDirectory())) / path.name
        envs, count = stack.enter_context(_opened(cfg, policy))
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
            evaluate(cfg, policy._actor, envs, count, film)
        except (ConfigError, RunError) as error:
            raise type(error)(
                f"--video builds the env with render_mode='rgb_array' and renders it, but {error}"
            ) from None
        writer.close()
        write_atomically(path, draft.read_bytes())
    return path
