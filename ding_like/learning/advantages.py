"""Turns a rollout into on-policy training data."""

import torch

from ding_like.data.batches import flatten_steps, to_device
from ding_like.data.lazy_batch import take_rows
from ding_like.envs.spaces import MASK
from ding_like.errors import PipelineError
from ding_like.learning.learner import Learner
from ding_like.values.tensors import shapes_of
from ding_like.values.tree import Tree


def training_rows(learner: Learner, rollout: Tree) -> Tree:
    """The rollout's valid steps as flat rows on the learner's device, with `value`, `adv` and `ret`."""
    steps, envs = rollout["reward"].shape
    # Only truncated steps and a column's last need a value for `next_obs`. The others use the next step's value.
    truncated = rollout["truncated"]
    if "valid" in rollout and (is_last := rollout["valid"][:-1] & ~rollout["valid"][1:]).any():
        truncated = torch.cat([truncated[:-1] | is_last, truncated[-1:]])
    cut = truncated.clone()
    cut[-1] = True
    rows = cut.flatten().nonzero().squeeze(1)

    data = flatten_steps(rollout)
    staged = {"data": data, "rows": rows, "final_obs": take_rows(data.pop("next_obs"), rows)}
    staged["truncated"] = truncated.flatten()
    if f"next_{MASK}" in data:
        staged["final_mask"] = take_rows(data.pop(f"next_{MASK}"), rows)
    if (valid := data.pop("valid", None)) is not None and not valid.all():
        staged["kept"] = valid.nonzero().squeeze(1)
    moved = to_device(staged, learner.device)
    data = moved["data"]
    estimates = {**_assessed(learner, moved, envs), "reward": learner.normalizer.reward(data["reward"])}
    estimates["truncated"] = moved["truncated"]
    adv, ret = learner.policy.estimate_advantages(data | estimates, envs)
    if not adv.shape == ret.shape == (steps * envs,):
        raise PipelineError(f"estimate_advantages must give two flat [{steps * envs}], not {shapes_of([adv, ret])}")
    data = {**data, "value": estimates["value"], "adv": adv, "ret": ret}
    if "kept" in moved:
        data = take_rows(data, moved["kept"])
    if learner.policy.memory is not None:  # `env` stays on the host, where the sequences are chosen
        data["env"] = staged.get("kept", torch.arange(steps * envs)) % envs
    return data


def _assessed(learner: Learner, moved: Tree, envs: int) -> Tree:
    """`value` and `next_value`, which are 0 without a critic, and any other outputs that the algorithm needs."""
    policy, data, rows, name = learner.policy, moved["data"], moved["rows"], learner.policy.value_output
    names = tuple(it for it in policy.outputs if policy.rescores_actions or it == name)
    out, state = learner.assess(data, names) if names else ({}, {})
    out = policy.only_legal(out, data[MASK], torch.where) if MASK in data else out
    if name not in out:
        return out | dict.fromkeys(["value", "next_value"], torch.zeros_like(data["reward"]))
    goes_on = torch.zeros_like(rows, dtype=torch.bool)
    final, _ = learner.assess({"obs": moved["final_obs"], "state": take_rows(state, rows), "first": goes_on}, (name,))
    final = policy.only_legal(final, moved["final_mask"], torch.where) if "final_mask" in moved else final
    value = _of_best_action(out[name])
    return {**out, "value": value, "next_value": value.roll(-envs).index_copy_(0, rows, _of_best_action(final[name]))}


def _of_best_action(values: torch.Tensor) -> torch.Tensor:
    """A state's value from `[B]`, or from `[B, A]`. Without a legal action it is 0."""
    if values.dim() == 1:
        return values
    best = values.amax(-1)
    return best.masked_fill(best == -torch.inf, 0)
