"""Tries a model or encoder once when the policy is built, so that a misfit is named before the first step."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ding_like.envs.spaces import AGENT_INDEX, Spaces
from ding_like.errors import ConfigError
from ding_like.learning.modes import evaluating
from ding_like.learning.recurrent_state import Memory
from ding_like.model.memory import WithMemory
from ding_like.values.tensors import shapes_of
from ding_like.values.tree import map_leaves

_STEPS, _ROWS = 2, 3
Shapes = Mapping[str, tuple[int, ...]]


def count_features(encoder: nn.Module, spaces: Spaces) -> int:
    with _trying(encoder, spaces, _ROWS) as obs:
        features = encoder(obs)
    if not isinstance(features, Tensor) or features.dim() != 2 or len(features) != _ROWS:
        raise ConfigError(f"an encoder must return [B, F], but for B = {_ROWS} it gave {shapes_of([features])}")
    return features.shape[1]


def check_model(model: nn.Module, spaces: Spaces, outputs: Shapes, policy: str) -> None:
    with _trying(model, spaces, _ROWS) as obs:
        out = model(obs)
    _check_shapes(out, outputs, {"B": _ROWS}, policy)


def check_critic(model: Any, memory: Memory | None, spaces: Spaces, shape: tuple[int, ...], policy: str) -> None:
    actions = [] if spaces.choices else [torch.zeros(_ROWS, spaces.continuous)]
    call, expected = f"critic(obs{', action' * len(actions)})", f"[{', '.join(map(str, ['B', *shape]))}]"
    need = f"{policy} needs a model with a module `critic`, for which {call} gives a list of {expected} tensors"
    if not isinstance(getattr(model, "critic", None), nn.Module):
        raise ConfigError(f"{need}, but it has none")
    with _trying(model, spaces, _ROWS) as obs:
        if memory:
            out, _ = memory.unroll(model, obs, memory.initial(model, _ROWS), torch.ones(1, _ROWS, dtype=torch.bool))
            if (obs := out.get("critic_input")) is None:
                raise ConfigError(
                    f"{policy} needs a recurrent model to return `critic_input` [T, B, ...] with its outputs. "
                    "The critic gets that in place of the observation, so that it has a memory too."
                )
        qs = model.critic(obs, *actions)
    given = qs if isinstance(qs, list | tuple) else None
    if not given or not all(isinstance(q, Tensor) and q.shape == (_ROWS, *shape) for q in given):
        shown = f"no list, but {shapes_of([qs])}" if given is None else shapes_of(given)
        raise ConfigError(f"{need}, but for B = {_ROWS} it gave {shown}")


def check_recurrent_model(model: Any, memory: Memory, spaces: Spaces, outputs: Shapes, policy: str) -> None:
    first = torch.ones(_STEPS, _ROWS, dtype=torch.bool)
    with _trying(model, spaces, _STEPS, _ROWS) as obs:
        result = model(obs, model.initial_state(_ROWS), first)
        if isinstance(result, tuple) and len(result) == 2:
            _check_shapes(result[0], outputs, {"T": _STEPS, "B": _ROWS}, policy)
        obs, initial = map_leaves(lambda leaf: leaf.flatten(0, 1), obs), memory.initial(model, _ROWS)
        used = map_leaves(lambda leaf: leaf + 0.5 if leaf.is_floating_point() else leaf, initial)
        late = first.clone()
        late[0] = False
        results: list[list[Tensor]] = [[], []]
        for state, seen in zip((initial, used), results, strict=True):
            for firsts, rows in ((first, slice(None)), (late, slice(-_ROWS, None))):
                with torch.random.fork_rng(devices=[]):
                    out, after = memory.unroll(model, obs, map_leaves(torch.clone, state), firsts)
                seen += [*(out[name][rows] for name in outputs), *after.values()]
    if not all(a.double().allclose(b.double(), atol=1e-6, equal_nan=True) for a, b in zip(*results, strict=True)):
        raise ConfigError(
            "the model's result depends on its state though `first` is true, so one episode would leak into the next. "
            "Before step t, reset the state of the envs for which first[t] is true."
        )


def check_acts_alone(model: nn.Module, memory: Memory | None, spaces: Spaces, outputs: Shapes) -> None:
    """Raise if these outputs depend on what only training has. The weights are random, since some may begin at 0."""
    model, results = with_random_weights(model), []
    for value in (0, 1):
        with _trying(model, spaces, _ROWS) as obs, torch.random.fork_rng(devices=[]):
            obs |= {it.path[0]: obs[it.path[0]] + value for it in spaces.leaves if spaces.is_for_training(it)}
            first = torch.ones(1, _ROWS, dtype=torch.bool)
            results.append(memory.unroll(model, obs, memory.initial(model, _ROWS), first)[0] if memory else model(obs))
    if differing := [name for name in outputs if not results[0][name].allclose(results[1][name], equal_nan=True)]:
        raise ConfigError(
            f"the model's `{differing[0]}` depends on obs['team_state'], which an agent does not have when it acts "
            "alone. Only the critic or the mixer may read that."
        )


def acting_parameters(policy: Any) -> list[str]:
    """The names of the parameters that the actions depend on, unlike a critic's."""
    model, memory = copy.deepcopy(policy.model).cpu().requires_grad_(), policy.memory
    with _trying(model, policy.spaces, _ROWS) as obs, torch.enable_grad(), torch.random.fork_rng(devices=[]):
        first = torch.ones(1, _ROWS, dtype=torch.bool)
        out = memory.unroll(model, obs, memory.initial(model, _ROWS), first)[0] if memory else model(obs)
        acting = [out[name].sum() for name in policy.outputs if name != "value" and out[name].requires_grad]
        grads = torch.autograd.grad(acting, list(model.parameters()), allow_unused=True)
    return [name for (name, _), grad in zip(model.named_parameters(), grads, strict=True) if grad is not None]


def with_random_weights(model: nn.Module) -> nn.Module:
    """A copy, which is the same on every node."""
    model, rng = copy.deepcopy(model).cpu(), torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.detach().normal_(0, max(parameter.shape[1:].numel(), 1) ** -0.5, generator=rng)
    return model


def _check_shapes(out: object, outputs: Shapes, lead: dict[str, int], policy: str) -> None:
    expected = ", ".join(f"{name} [{', '.join(map(str, [*lead, *shape]))}]" for name, shape in outputs.items())
    need = f"{policy} needs a model that returns a dict with {expected}"
    if not isinstance(out, Mapping):
        raise ConfigError(f"{need}, but it returned {shapes_of([out])}")
    for name, shape in outputs.items():
        if name not in out:
            raise ConfigError(f"{need}, but its keys are {list(out)}")
        allowed = [(*lead.values(), *shape), *[shape] * (name == "log_std")]
        if not isinstance(out[name], Tensor) or out[name].shape not in allowed:
            sizes = " and ".join(f"{letter} = {size}" for letter, size in lead.items())
            raise ConfigError(f"{need}, but for {sizes} its {name} is {shapes_of([out[name]])}")


@contextmanager
def _trying(module: nn.Module, spaces: Spaces, *lead: int) -> Iterator[Any]:
    given = [torch.from_numpy(leaf) for leaf in spaces.listed(spaces.empty_observations(*lead))]
    obs = spaces.nested(given)
    try:
        with torch.no_grad(), evaluating(module):
            yield obs
    except ConfigError:
        raise
    except Exception as error:
        shown = map_leaves(lambda leaf: f"{str(leaf.dtype).removeprefix('torch.')} {list(leaf.shape)}", obs)
        error.add_note(f"Raised by a trial of the model on observations of {shown}.")
        if spaces.members and any(leaf.path == (AGENT_INDEX,) for leaf in spaces.leaves):
            error.add_note("A shared policy gets a dict with `agent_index`, unless agents.tell_apart is false.")
        if isinstance(module, WithMemory):
            error.add_note("Under model.rnn, only the module from encoder_with_size may read the network's `obs`.")
        raise
    if any(leaf._version for leaf in given):
        raise ConfigError(
            "the model changes its observation in place, which would change the rollout too. "
            "Write `obs = obs / 255`, not `obs /= 255`."
        )
