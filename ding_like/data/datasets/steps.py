"""Checks recorded steps against the spaces, and gives them the form of a rollout."""

from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from ding_like.envs import contract
from ding_like.envs.actions import action_layout, policy_actions
from ding_like.envs.spaces import MASK, Leaf, Spaces, action_leaves
from ding_like.errors import ConfigError
from ding_like.values.tree import Tree, map_leaves


class Steps(NamedTuple):
    """Whole episodes, one after the other, with observations and actions as the env nests and scales them."""

    source: str
    first_episode: int
    obs: Any
    next_obs: Any
    action: Any
    reward: NDArray[Any]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    masks: tuple[Any, Any] | None
    """Those that go with `obs` and with `next_obs`, if they are given apart."""

    def refuse(self, row: int, problem: str) -> NoReturn:
        ends = np.flatnonzero((self.terminated | self.truncated)[:row])
        step = row - (ends[-1] + 1 if len(ends) else 0)
        raise ConfigError(f"in {self.source}, at step {step} of episode {self.first_episode + len(ends)}, {problem}")


def as_rollout(steps: Steps, spaces: Spaces) -> Tree:
    """The steps as `[steps, 1, ...]` arrays, with the leaves of `ctx.trajectories`."""
    rows: Tree = {"terminated": steps.terminated, "truncated": steps.truncated}
    try:
        for key, nested in {"obs": steps.obs, "next_obs": steps.next_obs}.items():
            name = "observation" if key == "obs" else "next observation"
            values = [_checked(steps, _at(nested, it), it._replace(whole=name)) for it in spaces.leaves]
            rows[key] = spaces.stored(values)
            if spaces.mask:
                rows[key.replace("obs", MASK)] = _masks(steps, spaces, values, is_next=key != "obs")
        rows["reward"] = _converted(steps, _shaped(steps, steps.reward, (), "reward"), None, "reward", np.float32)
        rows["action"] = _actions(steps, spaces, rows.get(MASK))
    except contract.Breach as breach:
        raise ConfigError(f"{steps.source} cannot be used from episode {steps.first_episode} on: {breach}") from None
    return map_leaves(lambda leaf: leaf[:, None], {key: rows[key] for key in sorted(rows)})


def _at(nested: Any, leaf: Leaf) -> Any:
    for key in leaf.path:
        try:
            nested = nested[str(key) if isinstance(nested, Mapping) and key not in nested else key]
        except (LookupError, TypeError):
            raise contract.Breach(f"it lacks the {leaf.name}") from None
    return nested


def _shaped(steps: Steps, values: Any, shape: tuple[int, ...], name: str) -> NDArray[Any]:
    array, wanted = contract.numeric(values, name), (len(steps.terminated), *shape)
    if array.shape != wanted and not (array.shape[:1] == wanted[:1] and array.size == wanted[0] == np.prod(wanted)):
        raise contract.Breach(f"its {name} has the shape {array.shape}, but {wanted[0]:,} steps need {wanted}")
    return array.reshape(wanted)


def _checked(steps: Steps, values: Any, leaf: Leaf) -> NDArray[Any]:
    return _converted(steps, _shaped(steps, values, leaf.space.shape, leaf.name), leaf.space, leaf.name, leaf.dtype)


def _converted(steps: Steps, given: NDArray[Any], space: Any, name: str, dtype: Any) -> NDArray[Any]:
    with np.errstate(all="ignore"):
        values = given.astype(dtype, copy=False)
    found = contract.find_illegal(values, space)
    if values.dtype.kind != "f" and values is not given and (lost := values != given).any():
        found = tuple(np.argwhere(lost)[0]), f"is no {values.dtype}"
    if found:
        steps.refuse(found[0][0], f"the {name} holds {given[found[0]]}, which {found[1]}")
    return values


def _masks(steps: Steps, spaces: Spaces, values: list[Any], is_next: bool) -> NDArray[np.bool_]:
    if spaces.mask != "obs" and steps.masks is None:
        raise contract.Breach("it has no action masks, but the env has")
    masks = np.empty((len(steps.terminated), sum(spaces.choices)), bool)
    given = spaces.nested(values)[MASK] if spaces.mask == "obs" or steps.masks is None else steps.masks[is_next]
    contract.write_mask(masks, given, spaces)
    return masks


def _actions(steps: Steps, spaces: Spaces, masks: NDArray[np.bool_] | None) -> NDArray[Any]:
    leaves = action_leaves(spaces.action)
    given = [_shaped(steps, _at(steps.action, it), it.space.shape, it.name) for it in leaves]
    flat, is_legal = policy_actions(spaces.action, given)

    def refuse_first(is_wrong: Any, problem: str) -> None:
        for row in np.flatnonzero(is_wrong)[:1]:
            steps.refuse(int(row), f"the action {', '.join(str(it[row]) for it in given)} {problem}")

    refuse_first(~is_legal, f"is outside {spaces.action}")
    if masks is not None:
        chosen = spaces.mask_starts + flat[:, : len(spaces.choices)].astype(np.intp)
        refuse_first(~np.take_along_axis(masks, chosen, 1).all(1), "is forbidden by its mask")
    shape, dtype = action_layout(spaces.action)
    return flat.reshape(-1, *shape).astype(dtype, copy=False)
