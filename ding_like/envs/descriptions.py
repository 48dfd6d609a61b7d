"""Spaces as the plain data that a checkpoint holds, and back."""

from typing import Any

from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from ding_like.envs.agents import Agents
from ding_like.envs.spaces import Spaces


def describe(spaces: Spaces) -> dict[str, Any]:
    if agents := spaces.agents:
        each = {name: describe(own) for name, own in agents.spaces.items()}
        state = None if agents.state is None else _describe(agents.state)
        return {"agents": each, "takes_turns": agents.takes_turns, "state": state}
    described = {"observation": _describe(spaces.observation), "action": _describe(spaces.action)}
    return {**described, "mask": spaces.mask, "normalized": spaces.normalized, "members": spaces.members}


def spaces_from(described: dict[str, Any]) -> Spaces:
    if "agents" in described:
        each = {name: spaces_from(own) for name, own in described["agents"].items()}
        return Agents(each, described["takes_turns"], described["state"] and _space(described["state"])).joined()
    members = described.get("members", ())
    observation, action = _space(described["observation"]), _space(described["action"])
    return Spaces(observation, action, described["mask"], described.get("normalized", ()), members=members)


def _describe(space: Any) -> dict[str, Any]:
    if isinstance(space, Dict):
        keys = [key if isinstance(key, int) else str(key) for key in space.spaces]
        return {"kind": "Dict", "spaces": dict(zip(keys, map(_describe, space.spaces.values()), strict=True))}
    if isinstance(space, Tuple):
        return {"kind": "Tuple", "spaces": list(map(_describe, space.spaces))}
    if isinstance(space, Discrete):
        return {"kind": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, MultiDiscrete):
        return {"kind": "MultiDiscrete", "nvec": space.nvec, "start": space.start}
    if isinstance(space, MultiBinary):
        return {"kind": "MultiBinary", "shape": list(space.shape)}
    bounded = {"bounded_below": space.bounded_below, "bounded_above": space.bounded_above}
    return {"kind": "Box", "low": space.low, "high": space.high, **(bounded if space.dtype.kind != "f" else {})}


def _space(it: dict[str, Any]) -> Any:
    match it["kind"]:
        case "Dict":  # as pairs, whose order Gymnasium keeps
            return Dict([(key, _space(part)) for key, part in it["spaces"].items()])
        case "Tuple":
            return Tuple(map(_space, it["spaces"]))
        case "Discrete":
            return Discrete(it["n"], start=it["start"])
        case "MultiDiscrete":
            return MultiDiscrete(it["nvec"], it["nvec"].dtype, start=it["start"])
        case "MultiBinary":
            return MultiBinary(it["shape"])
    box = Box(it["low"], it["high"], it["low"].shape, it["low"].dtype)
    vars(box).update({name: it[name] for name in ("bounded_below", "bounded_above") if name in it})
    return box
