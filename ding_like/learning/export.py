"""Exports a policy as one ONNX graph, from the raw observation to the env's action."""

import io
import logging
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ding_like.config.seeds import generator
from ding_like.envs.actions import action_columns, batch_adapter, scale_of
from ding_like.envs.contract import mask_parts
from ding_like.envs.spaces import MASK, Leaf, Spaces, action_leaves, choices_of, first_values
from ding_like.errors import RunError
from ding_like.learning.actor import Actor
from ding_like.learning.normalizer import Normalizer
from ding_like.learning.shards import Shard
from ding_like.run.files import write_atomically
from ding_like.values.tree import Tree, map_leaves

_TRACED_ROWS, _CHECKED_ROWS, _SAMPLED_ROWS = 3, (1, 16), 1024


def write_onnx(actor: Actor, path: Path, sample: bool = False) -> Any:
    """Export the policy and return its onnxruntime session. The file is written only if both act the same."""
    graph = _Graph(actor, sample).eval()
    example = graph.flat(_sample(actor, _TRACED_ROWS))
    batch = torch.export.Dim("batch")
    with ExitStack() as quiet:  # the exporter reports every step, and every deprecation inside it
        quiet.enter_context(warnings.catch_warnings(action="ignore"))
        quiet.enter_context(redirect_stdout(io.StringIO()))
        quiet.enter_context(redirect_stderr(io.StringIO()))
        quiet.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        try:
            program = torch.onnx.export(
                graph,
                tuple(map(torch.from_numpy, example)),
                input_names=graph.inputs,
                output_names=graph.outputs,
                dynamic_shapes=(tuple({0: batch} for _ in example),),
                dynamo=True,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().split("\n\n")[0]
            raise RunError(f"torch cannot export this model: {cause}") from error
    assert program is not None
    content = program.model_proto.SerializeToString()
    session = _session(content)
    for rows in _CHECKED_ROWS:
        _check(actor, graph, session, rows)
    if sample:
        _check_sampling(actor, graph, session)
    write_atomically(path, content)
    return session


def _session(content: bytes) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or onnxruntime reports its use to its makers
    import onnxruntime

    return onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])


class _Graph(nn.Module):
    def __init__(self, actor: Actor, samples: bool) -> None:
        super().__init__()
        self.samples = samples
        self._policy, self.model = actor.policy, actor.model
        self._spaces = spaces = actor.policy.spaces
        self._normalizer = Normalizer(actor.policy.cfg, spaces, torch.from_numpy)
        self._normalizer.load(actor.normalizer.dump())
        self._states = list(actor.blank_memory(1).get("state", ()))
        self._own_mask = spaces.mask in ("info", "method")
        self._actions = [_EnvAction(leaf.space, own) for leaf, own in action_columns(spaces.action)]
        self._seen = [leaf for leaf in spaces.leaves if not spaces.is_for_training(leaf)]
        """The leaves that an agent has. The others come last, and are zeros."""
        self.inputs = _names("obs", self._seen) + [MASK] * self._own_mask
        self.inputs += [f"state.{name}" for name in self._states] + ["first"] * bool(self._states)
        self.outputs = _names("action", action_leaves(spaces.action)) + [f"next_state.{it}" for it in self._states]

    def flat(self, inputs: Tree) -> list[Any]:
        """From an actor's inputs to the graph's."""
        memory = [*inputs["state"].values(), inputs["first"]] if self._states else []
        return [*self._spaces.listed(inputs["obs"])[: len(self._seen)], *[inputs.get(MASK)] * self._own_mask, *memory]

    def forward(self, *given: Tensor) -> tuple[Tensor, ...]:
        policy, spaces, rows = self._policy, self._spaces, given[0].shape[0]
        blank = spaces.listed(spaces.empty_observations(1))[len(self._seen) :]
        leaves = [*given[: len(self._seen)], *(torch.from_numpy(it).expand(rows, *it.shape[1:]) for it in blank)]
        obs = self._normalizer.observation(spaces.stored(leaves))
        after: Tree = {}
        if policy.memory is None:
            out = self.model(obs)
        else:
            state = dict(zip(self._states, given[-1 - len(self._states) : -1], strict=True))
            out, after = policy.memory.unroll(self.model, obs, state, given[-1][None])
        if spaces.mask:
            mask = given[len(self._seen)] if self._own_mask else _mask_in(spaces, leaves)
            out = policy.only_legal(out, mask, torch.where)
        chosen: Any = policy.draw(out) if self.samples else policy.exploit(out)
        return *(adapt(chosen.reshape(rows, -1)) for adapt in self._actions), *after.values()


class _EnvAction:
    """`batch_adapter` in torch, for one leaf of the action space."""

    def __init__(self, space: Any, columns: slice) -> None:
        self._space, self._columns, self._dtype = space, columns, torch.from_numpy(np.zeros(0, space.dtype)).dtype
        if isinstance(space, Box):
            precision = torch.float32 if self._dtype is torch.float32 else torch.float64
            self._scale = [torch.from_numpy(part).to(precision) for part in scale_of(space)]
        else:
            self._start = torch.from_numpy(first_values(space))

    def __call__(self, flat: Tensor) -> Tensor:
        action = flat[:, self._columns]
        if isinstance(self._space, Box):
            middle, radius, low, high = self._scale
            action = torch.minimum(torch.maximum(middle + radius * action, low), high)
            action = action if self._dtype.is_floating_point else action.round()
        else:
            action = action.long() + self._start
        return action.to(self._dtype).reshape(flat.shape[0], *self._space.shape)


def _names(top: str, leaves: Sequence[Leaf]) -> list[str]:
    names = [".".join([top, *map(str, leaf.path)]) for leaf in leaves]
    return [name + f"#{place}" * (names.count(name) > 1) for place, name in enumerate(names)]  # keys may hold dots


def _mask_leaves(spaces: Spaces, obs: Sequence[Any]) -> Iterator[tuple[Any, slice]]:
    """Yield the observation's `[B, ...]` leaves that make up the mask, each with its columns in the flat mask."""
    start = 0
    for part, width in mask_parts(spaces.action, spaces.nested(obs)[MASK]):
        at, start = start, start + width
        for leaf in () if part is None else tree_leaves(part):
            yield leaf, slice(at, at := at + math.prod(leaf.shape[1:]))


def _mask_in(spaces: Spaces, obs: Sequence[Tensor]) -> Tensor:
    rows, parts, done = obs[0].shape[0], [], 0
    for leaf, own in _mask_leaves(spaces, obs):
        parts += [torch.ones(rows, own.start - done, dtype=torch.bool), leaf.reshape(rows, -1).bool()]
        done = own.stop
    parts.append(torch.ones(rows, sum(spaces.choices) - done, dtype=torch.bool))
    return torch.cat([part for part in parts if part.shape[1]], 1)


def _sample(actor: Actor, rows: int) -> Tree:
    spaces, rng = actor.policy.spaces, np.random.default_rng(rows)
    arrays = [_draw_within(leaf, rows, rng) for leaf in spaces.leaves]
    for array, leaf in zip(arrays, spaces.leaves, strict=True):
        array *= not spaces.is_for_training(leaf)
    inputs = {"obs": spaces.stored(arrays), **actor.blank_memory(rows)}
    if spaces.mask:
        inputs[MASK] = np.concatenate(
            [rng.permuted(np.tile(np.arange(n) <= n // 3, (rows, 1)), axis=1) for n in spaces.choices], 1
        )
    if spaces.mask == "obs":
        drawn, inputs[MASK] = inputs[MASK], np.ones_like(inputs[MASK])
        for array, own in _mask_leaves(spaces, arrays):
            array[...], inputs[MASK][:, own] = drawn[:, own].reshape(array.shape), drawn[:, own]
    return inputs


def _draw_within(leaf: Leaf, rows: int, rng: np.random.Generator) -> NDArray[Any]:
    """Draw allowed values, near 0 for a Box. The space's own `sample` overflows on extreme bounds."""
    space, shape = leaf.space, (rows, *leaf.space.shape)
    if not isinstance(space, Box):
        return (
            (first_values(space) + rng.integers(choices_of(space), size=(rows, len(choices_of(space)))))
            .reshape(shape)
            .astype(leaf.dtype)
        )
    reach = 10 if leaf.dtype.kind == "f" else 255
    low, high = (np.clip(bound.astype(np.float64), -1e15, 1e15) for bound in (space.low, space.high))
    nearest = np.clip(0, low, high)
    drawn = rng.uniform(np.maximum(low, nearest - reach), np.minimum(high, nearest + reach), shape)
    return (drawn if leaf.dtype.kind == "f" else drawn.round()).astype(leaf.dtype)


def _run(graph: _Graph, session: Any, inputs: Tree) -> list[Any]:
    used = {end.name for end in session.get_inputs()}
    fed = {name: value for name, value in zip(graph.inputs, graph.flat(inputs), strict=True) if name in used}
    return list(session.run(None, fed))


def _act(actor: Actor, inputs: Tree, noise: Any = None) -> list[NDArray[Any]]:
    """The env's actions, with an array for each leaf of their space."""
    action = actor.choose(actor.forward(inputs, [Shard(slice(None), generator(0, "evaluating"))]), noise)
    flat = action.reshape(len(action), -1)
    return [batch_adapter(leaf.space)(flat[:, own]) for leaf, own in action_columns(actor.policy.spaces.action)]


def _check_sampling(actor: Actor, graph: _Graph, session: Any) -> None:
    """For one observation, each component's actions must have the same distribution (Kolmogorov and Smirnov's test)."""
    inputs = map_leaves(lambda leaf: leaf.repeat(_SAMPLED_ROWS, 0), _sample(actor, 1))
    got = _run(graph, session, inputs)
    wanted = _act(actor, inputs, actor.policy.noise(generator(0, "sampling"), _SAMPLED_ROWS))
    ranks = np.arange(_SAMPLED_ROWS)
    for ours, theirs in zip(_sorted_components(got[: len(wanted)]), _sorted_components(wanted), strict=True):
        slack = 1e-4 * (1 + np.abs(ours) * (ours.dtype.kind == "f"))
        gap = np.maximum(theirs.searchsorted(ours - slack) - ranks, ranks - theirs.searchsorted(ours + slack, "right"))
        if gap.max() > 5 * _SAMPLED_ROWS**0.5:  # by chance, once in 1e10 times
            raise RunError(
                f"the exported graph does not sample as {type(actor.policy).__name__}.explore does, so it was not "
                "written. Give the class a method draw(out) that does the same with tensors."
            )


def _sorted_components(actions: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
    return [component for leaf in actions for component in np.sort(leaf.reshape(len(leaf), -1).T)]


def _check(actor: Actor, graph: _Graph, session: Any, rows: int) -> None:
    inputs = _sample(actor, rows)
    if any(isinstance(end.shape[0], int) for end in session.get_inputs()):
        raise RunError("the model's export takes one batch size only. Write x.shape[0] where it has len(x).")
    for _ in range(2):  # the second step starts from a state
        got, actions = _run(graph, session, inputs), _act(actor, inputs)
        wanted = [*actions, *inputs.get("state", {}).values()]
        pairs = list(zip(got, wanted, strict=True))[len(actions) * graph.samples :]
        # Where two actions are all but equally good, rounding may choose the other.
        wrong = sum(~np.isclose(a, b, 1e-3, 1e-3).reshape(rows, -1).all(1) for a, b in pairs)
        if np.count_nonzero(wrong) > max(rows // 8, 1):
            raise RunError(
                "the exported graph does not act as the policy does, so it was not written. "
                "A model that draws random numbers, or branches on values, cannot be exported."
            )
        if "first" in inputs:
            inputs["first"][::2] = False
