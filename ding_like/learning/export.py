"""Exports a policy as one ONNX graph, from the raw observation to the env's action."""

import io
import logging
import os
import warnings
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from numpy.typing import NDArray
from torch import Tensor, nn

from ding_like.config.seeds import generator
from ding_like.envs.actions import batch_adapter, scale_of
from ding_like.envs.spaces import MASK, Leaf, choices_of, first_values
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
        names = [".".join(["obs", *map(str, leaf.path)]) for leaf in spaces.leaves]
        self.inputs = [
            name + f"#{place}" * (names.count(name) > 1) for place, name in enumerate(names)
        ]  # keys with dots
        self.inputs += [MASK] * self._own_mask
        self.inputs += [f"state.{name}" for name in self._states] + ["first"] * bool(self._states)
        self.outputs = ["action", *(f"next_state.{name}" for name in self._states)]
        self._dtype = torch.from_numpy(np.zeros(0, spaces.action.dtype)).dtype
        if isinstance(spaces.action, Box):
            precision = torch.float32 if self._dtype is torch.float32 else torch.float64
            self._scale = [torch.from_numpy(part).to(precision) for part in scale_of(spaces.action)]
        else:
            self._start = torch.from_numpy(first_values(spaces.action))

    def flat(self, inputs: Tree) -> list[Any]:
        """From an actor's inputs to the graph's."""
        memory = [*inputs["state"].values(), inputs["first"]] if self._states else []
        return [*self._spaces.listed(inputs["obs"]), *([inputs[MASK]] if self._own_mask else []), *memory]

    def forward(self, *given: Tensor) -> tuple[Tensor, ...]:
        policy, spaces, rows = self._policy, self._spaces, given[0].shape[0]
        obs = self._normalizer.observation(spaces.stored(given))
        after: Tree = {}
        if policy.memory is None:
            out = self.model(obs)
        else:
            state = dict(zip(self._states, given[-1 - len(self._states) : -1], strict=True))
            out, after = policy.memory.unroll(self.model, obs, state, given[-1][None])
        if spaces.mask:
            parts = [it for it, leaf in zip(given, spaces.leaves, strict=False) if leaf.path[:1] == (MASK,)]
            mask = (
                given[len(spaces.leaves)]
                if self._own_mask
                else torch.cat([it.reshape(rows, -1).bool() for it in parts], 1)
            )
            out = policy.only_legal(out, mask, torch.where)
        chosen: Any = policy.draw(out) if self.samples else policy.exploit(out)
        action = chosen.reshape(rows, -1)
        if isinstance(spaces.action, Box):
            middle, radius, low, high = self._scale
            action = torch.minimum(torch.maximum(middle + radius * action, low), high)
            action = action if self._dtype.is_floating_point else action.round()
        else:
            action = action + self._start
        return action.to(self._dtype).reshape(rows, *spaces.action.shape), *after.values()


def _sample(actor: Actor, rows: int) -> Tree:
    spaces, rng = actor.policy.spaces, np.random.default_rng(rows)
    arrays = [_draw_within(leaf, rows, rng) for leaf in spaces.leaves]
    inputs = {"obs": spaces.stored(arrays), **actor.blank_memory(rows)}
    if spaces.mask:
        inputs[MASK] = np.concatenate(
            [rng.permuted(np.tile(np.arange(n) <= n // 3, (rows, 1)), axis=1) for n in spaces.choices], 1
        )
        taken = 0
        for array, leaf in zip(arrays, spaces.leaves, strict=True):
            if spaces.mask == "obs" and leaf.path[:1] == (MASK,):
                array[...] = inputs[MASK][:, taken : taken + array[0].size].reshape(array.shape)
                taken += array[0].size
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


def _act(actor: Actor, inputs: Tree, noise: Any = None) -> NDArray[Any]:
    action = actor.choose(actor.forward(inputs, [Shard(slice(None), generator(0, "evaluating"))]), noise)
    return batch_adapter(actor.policy.spaces.action)(action.reshape(len(action), -1))


def _check_sampling(actor: Actor, graph: _Graph, session: Any) -> None:
    """For one observation, each component's actions must have the same distribution (Kolmogorov and Smirnov's test)."""
    inputs = map_leaves(lambda leaf: leaf.repeat(_SAMPLED_ROWS, 0), _sample(actor, 1))
    got = _run(graph, session, inputs)[0].reshape(_SAMPLED_ROWS, -1).astype(np.float64)
    wanted = _act(actor, inputs, actor.policy.noise(generator(0, "sampling"), _SAMPLED_ROWS)).reshape(got.shape)
    for ours, theirs in zip(np.sort(got.T), np.sort(wanted.T.astype(np.float64)), strict=True):
        slack, ranks = (
            1e-4 * (1 + np.abs(ours) * (actor.policy.spaces.action.dtype.kind == "f")),
            np.arange(_SAMPLED_ROWS),
        )
        gap = np.maximum(theirs.searchsorted(ours - slack) - ranks, ranks - theirs.searchsorted(ours + slack, "right"))
        if gap.max() > 5 * _SAMPLED_ROWS**0.5:  # by chance, once in 1e10 times
            raise RunError(
                f"the exported graph does not sample as {type(actor.policy).__name__}.explore does, so it was not "
                "written. Give the class a method draw(out) that does the same with tensors."
            )


def _check(actor: Actor, graph: _Graph, session: Any, rows: int) -> None:
    inputs = _sample(actor, rows)
    if any(isinstance(end.shape[0], int) for end in session.get_inputs()):
        raise RunError("the model's export takes one batch size only. Write x.shape[0] where it has len(x).")
    for _ in range(2):  # the second step starts from a state
        got, wanted = _run(graph, session, inputs), [_act(actor, inputs), *inputs.get("state", {}).values()]
        pairs = list(zip(got, wanted, strict=True))[graph.samples :]
        # Where two actions are all but equally good, rounding may choose the other.
        wrong = sum(~np.isclose(a, b, 1e-3, 1e-3).reshape(rows, -1).all(1) for a, b in pairs)
        if np.count_nonzero(wrong) > max(rows // 8, 1):
            raise RunError(
                "the exported graph does not act as the policy does, so it was not written. "
                "A model that draws random numbers, or branches on values, cannot be exported."
            )
        if "first" in inputs:
            inputs["first"][::2] = False
