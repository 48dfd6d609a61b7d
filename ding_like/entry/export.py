"""`ditask export`."""

from pathlib import Path
from typing import Any
from urllib.parse import quote

from ding_like.entry.loading import load_named
from ding_like.envs.spaces import AGENT_INDEX
from ding_like.learning.export import write_onnx


def command(run_dir: str, output: str | None, sample: bool | None, policy: str | None = None, **names: Any) -> str:
    loaded, path = load_named(run_dir, **names), Path(output or Path(run_dir) / "policy.onnx").expanduser()
    lines, actors = [], loaded._actors(policy)
    for name, actor in actors.items():
        own = path.with_stem(f"{path.stem}-{quote(name, safe='')}") if len(actors) > 1 else path
        session = write_onnx(actor, own, loaded._samples(sample))
        what = f"The policy {name!r} of the" if name else "The"
        lines.append(f"{what} {loaded.which} checkpoint, from step {loaded._step:,}, is in {own}")
        for side, ends in {"input": session.get_inputs(), "output": session.get_outputs()}.items():
            lines += [f"  {side:7}{end.name}  {end.type[7:-1]} [{', '.join(map(str, end.shape))}]" for end in ends]
        if any(end.name == f"obs.{AGENT_INDEX}" for end in session.get_inputs()):
            members = enumerate(actor.policy.spaces.members)
            lines.append(f"  {AGENT_INDEX} is {', '.join(f'{index} for {agent}' for index, agent in members)}")
    return "\n".join(lines)
