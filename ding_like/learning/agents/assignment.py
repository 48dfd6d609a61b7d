"""Reads the config's `agents`: which policy plays each agent, which policies train, and the sides of a match."""

import os
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ding_like.envs.agents import Agents, listed
from ding_like.envs.spaces import Spaces
from ding_like.errors import ConfigError, suggest

RANDOM = "random"


def is_fixed(player: str) -> bool:
    """Whether the name is that of a player which has no policy in this run: random, a function or another run."""
    return player.lower() == RANDOM or ":" in player or "/" in player


def is_function(player: str) -> bool:
    return ":" in player and "/" not in player and not player.endswith((":best", ":latest"))


def is_run(player: str) -> bool:
    return not (player.lower() == RANDOM or is_function(player))


def refuse_mistyped(mapping: dict[str, str]) -> None:
    """Raise if a new policy's name looks like a fixed player, which would else be trained in silence."""
    for name in (it for it in mapping.values() if not is_fixed(it)):
        meant = {
            "module:function for a function": "." in name,
            f"./{name} for that run": (Path(name) / "ckpt").is_dir(),
            RANDOM: bool(suggest(name, [RANDOM], cutoff=0.8)),
        }
        for spelling in (it for it, fits in meant.items() if fits):
            raise ConfigError(
                f"agents.policies would train a new policy named {name!r}. Write {spelling}, or choose another name."
            )


def assign(agents: Agents, mapping: dict[str, str]) -> dict[str, str]:
    """Each agent's player. An agent's own name wins over a glob, and agents that have neither share by their spaces."""
    chosen: dict[str, str] = {}
    for pattern, player in mapping.items():
        for name in matching(agents, pattern, "agents.policies"):
            if name not in mapping and chosen.setdefault(name, player) != player:
                raise ConfigError(
                    f"agents.policies gives the agent {name!r} both {chosen[name]!r} and {player!r}. Name it by itself."
                )
    chosen |= {name: player for name, player in mapping.items() if name in agents.spaces}
    for alike in _with_equal_spaces(agents, [name for name in agents.names if name not in chosen]):
        chosen |= dict.fromkeys(alike, _free_name(alike, len(alike) == len(agents.names), set(chosen.values())))
    return {name: chosen[name] for name in agents.names}


def members_by_policy(agents: Agents, players: dict[str, str]) -> dict[str, tuple[str, ...]]:
    members: dict[str, tuple[str, ...]] = {}
    for name, policy in players.items():
        if not is_fixed(policy):
            first, *_ = members[policy] = (*members.get(policy, ()), name)
            if agents.places[agents.index(first)][0] is not agents.places[agents.index(name)][0]:
                raise ConfigError(
                    f"agents.policies gives {first!r} and {name!r} the one policy {policy!r}, but the first has "
                    f"{_with_mask(agents.spaces[first])}, and the second {_with_mask(agents.spaces[name])}"
                )
    return members


def trained_among(policies: Sequence[str], settings: Any) -> list[str]:
    check_names(settings.settings.keys(), policies, "agents.settings")
    check_names(settings.train or (), policies, "agents.train")
    if not (trained := [name for name in policies if settings.train is None or name in settings.train]):
        raise ConfigError("agents.policies and agents.train leave no policy to train")
    return trained


def check_names(given: Iterable[str], policies: Sequence[str], source: str) -> None:
    for name in given:
        if name not in policies:
            raise ConfigError(
                f"{source} names the policy {name!r}, but the run's policies are {listed(policies) or 'none'}."
                f"{suggest(name, policies)}"
            )


def sides_of(agents: Agents, trained: dict[str, tuple[str, ...]], self_play: Any) -> list[list[str]]:
    """The groups of trained agents that play against each other: as given, or each policy's, or else each agent."""
    every = [name for members in trained.values() for name in members]
    if not (self_play and self_play.sides):
        return list(map(list, trained.values())) if len(trained) > 1 else [[name] for name in every]
    key = "agents.self_play.sides"
    sides = [sorted({name for it in side for name in matching(agents, it, key)}) for side in self_play.sides]
    for name in agents.names:
        if (count := sum(name in side for side in sides)) != (name in every):
            wanted = "one side" if name in every else "no side, since no trained policy plays it"
            raise ConfigError(f"{key} has the agent {name!r} in {count}, but it must be in {wanted}")
    return sides


def matching(agents: Agents, pattern: str, key: str) -> list[str]:
    if not (
        found := [pattern] if pattern in agents.spaces else [it for it in agents.names if fnmatchcase(it, pattern)]
    ):
        raise ConfigError(
            f"{key} has {pattern!r}, which matches no agent. The env has {listed(agents.names)}."
            f"{suggest(pattern, agents.names)}"
        )
    return found


def _with_equal_spaces(agents: Agents, names: list[str]) -> list[list[str]]:
    groups: list[list[str]] = []
    for name in names:
        if same := [group for group in groups if agents.spaces[group[0]] == agents.spaces[name]]:
            same[0].append(name)
        else:
            groups.append([name])
    return groups


def _free_name(members: list[str], are_all: bool, taken: set[str]) -> str:
    stem = members[0] if len(members) == 1 else os.path.commonprefix(members).rstrip("_- 0123456789")  # noqa: RUF071
    names = ["shared"] * are_all + [re.sub(r"\W", "_", it) for it in (stem, members[0])]
    names += [f"policy_{number}" for number in range(len(taken) + 1)]
    return next(name for name in names if name and name not in taken and not is_fixed(name))


def _with_mask(spaces: Spaces) -> str:
    return f"{spaces}{' under a mask' * bool(spaces.mask)}"
