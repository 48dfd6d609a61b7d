"""The learner's device. `meta` tensors hold no values, so reading one back, or mixing it with a CPU tensor, fails."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ding_like.data import ReplayBuffer
from ding_like.data.batches import through_one_buffer
from ding_like.envs import make_envs
from ding_like.errors import ConfigError
from ding_like.framework import OnlineRLContext, Parallel, task
from ding_like.framework.middleware import OffPolicyLearner, StepCollector, gae_estimator, multistep_trainer
from ding_like.policy import learner
from ding_like.run import read_checkpoint
from tests.pipelines import build_policy, train
from tests.support import short
from tests.toys import NormedNet

CASES = [
    ("ppo", "CartPole-v1", None),
    ("ppo", "Pendulum-v1", None),
    ("ppo", "FrozenLake-v1", None),
    ("ppo", "CartPole-v1", NormedNet),
    ("dqn", "CartPole-v1", None),
    ("dqn", "CartPole-v1", NormedNet),
]


class Crossings(TorchDispatchMode):
    """Counts transfers, and lists other operations that touch both devices, which some meta kernels allow."""

    def __init__(self):
        super().__init__()
        self.transfers, self.mixed = 0, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
        if len({tensor.device for tensor in tensors}) > 1:
            if op is torch.ops.aten._to_copy.default:
                self.transfers += 1
            else:
                self.mixed.append(op)
        return result


def training_batches(policy):
    """A function that does what the stock middleware do between a rollout and the update."""
    cfg, mode = policy.cfg, policy.learn_mode
    with task.start(ctx=OnlineRLContext()):
        task.use(lambda ctx: ctx.collect_kwargs.update(eps=1.0))
        task.use(StepCollector(cfg, policy.collect_mode, make_envs(cfg)[0])).run(1)
    ctx = task.ctx

    def batches():
        if policy.off_policy:
            buffer = ReplayBuffer(1000)
            buffer.push(ctx.trajectories)
            return list(OffPolicyLearner(cfg, mode, buffer)._sampled())
        gae_estimator(cfg, mode)(ctx)
        return list(multistep_trainer(cfg, mode)._batches(ctx))

    return batches


@pytest.mark.parametrize(("algo", "env", "model"), CASES)
def test_no_tensor_is_left_behind_and_nothing_is_read_back(algo, env, model, monkeypatch):
    monkeypatch.setattr(learner, "choose_device", lambda name: torch.device("meta"))
    policy = build_policy(short(algo, env={"id": env}), model=model and model())
    prepare = training_batches(policy)
    assert policy.learn_mode.weights.flat.is_meta
    with Crossings() as preparing:
        batches = prepare()
    with Crossings() as updating:
        measured = policy.learn_mode.update(batches, env_step=1000)
    # The batch, and for PPO the order of its rows.
    assert (preparing.transfers, preparing.mixed) == (2 if algo == "ppo" else 1, [])
    assert (updating.transfers, updating.mixed) == (0, [])
    assert measured["loss"].is_meta
    assert measured["loss"].shape == (len(batches),)


def test_one_buffer_carries_leaves_of_any_type_and_shape():
    batch = {"a": torch.tensor([True, False, True]), "b": {"c": torch.arange(6).view(2, 3).T, "d": torch.ones(0)}}
    batch["e"] = torch.tensor(2.5)
    moved = through_one_buffer(batch, torch.device("cpu"))
    torch.testing.assert_close(moved, batch)
    assert len({leaf.untyped_storage().data_ptr() for leaf in tree_leaves(moved)}) == 1


def test_a_missing_gpu_is_a_clear_error_and_leaves_no_folder(tmp_path):
    with pytest.raises(ConfigError, match=r"learn\.device is 'cuda:99', but torch"):
        train(short("ppo", learn={"device": "cuda:99"}))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("count", "name", "chosen"), [(0, "auto", "cpu"), (2, "auto", "cuda:0"), (2, "cuda:1", "cuda:1")]
)
def test_auto_takes_cuda_when_it_is_there(count, name, chosen, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    assert str(learner.choose_device(name)) == chosen


def test_only_the_learners_node_asks_for_cuda():
    def main():
        asked, is_available = [], torch.cuda.is_available
        torch.cuda.is_available = lambda: (asked.append(1), is_available())[1]
        train(short("dqn"), model=NormedNet)
        return bool(asked), torch.cuda.is_initialized()

    assert Parallel.runner(3)(main) == [(True, torch.cuda.is_available()), (False, False), (False, False)]


@pytest.mark.gpu
@pytest.mark.parametrize(("algo", "env", "model"), [case for case in CASES if case[2] is None])
def test_the_gpu_learns_what_the_cpu_does(algo, env, model):
    weights = []
    for device in ("cpu", "cuda:0"):
        summary = train(short(algo, max_env_step=128, env={"id": env}, learn={"device": device, "learning_rate": 1e-3}))
        assert summary["device"] == device
        weights.append(read_checkpoint(summary["run_dir"] + "/ckpt/latest.safetensors")["model"])
    torch.testing.assert_close(*weights, atol=2e-4, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(("algo", "env", "model"), CASES)
def test_the_gpu_update_never_waits_for_the_device(algo, env, model):
    policy = build_policy(short(algo, env={"id": env}, learn={"device": "cuda"}), model=model and model())
    prepare = training_batches(policy)
    policy.learn_mode.update(prepare(), env_step=1000)
    torch.cuda.set_sync_debug_mode("error")
    try:
        measured = policy.learn_mode.update(prepare(), env_step=2000)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert measured["loss"].isfinite().all()
