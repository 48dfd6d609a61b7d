"""`ditask export`."""

from pathlib import Path
from typing import Any

from ding_like.entry.loading import load_named
from ding_like.learning.export import write_onnx


def command(run_dir: str, output: str | None, sample: bool | None, **names: Any) -> str:
    policy, path = load_named(run_dir, **names), Path(output or Path(run_dir) / "policy.onnx").expanduser()
    session = write_onnx(policy._actor, path, policy._samples(sample))
    ends = {"input": session.get_inputs(), "output": session.get_outputs()}
    lines = [
        f"  {side:7}{end.name}  {end.type[7:-1]} [{', '.join(map(str, end.shape))}]"
        for side, each in ends.items()
        for end in each
    ]
    return "\n".join([f"The {policy.which} checkpoint, from step {policy.env_step:,}, is in {path}", *lines])
