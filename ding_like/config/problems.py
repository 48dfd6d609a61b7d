"""Puts what the schema refuses into words."""

from typing import Any

from ding_like.config.schema import Config, known_keys
from ding_like.errors import suggest


def explain(problem: Any, schema: type[Config]) -> str:
    key = ".".join(str(part) for part in problem["loc"] if not str(part).startswith("("))
    if problem["type"] == "missing":
        return f"the config needs the key {key}."
    if problem["type"] == "extra_forbidden":
        # A key in the wrong section is likelier than a misspelt one that happens to look alike.
        moved = [known for known in known_keys(schema) if known.split(".")[-1] == key.split(".")[-1]]
        keys = [known for known in known_keys(schema) if known.count(".") == key.count(".")]
        hint = f" Did you mean {moved[0]!r}?" if len(moved) == 1 else suggest(key, moved or keys, cutoff=0.75)
        section = key[: key.rfind(".") + 1]
        beside = (
            ", ".join(known.removeprefix(section) for known in keys if known.startswith(section))
            or "start, end, shape, warmup"
        )
        return f"unknown config key {key!r}.{hint or f' The keys there are {beside}. Your own go under `user`.'}"
    expected = {
        "model_type": "should hold keys with values",
        "string_pattern_mismatch": "should be auto, cpu, cuda or cuda:N",
    }.get(problem["type"]) or problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return f"config key {key} {expected}, but is {problem['input']!r:.80}."
