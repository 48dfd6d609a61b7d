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

MASKED, PICTURES = {"id": "tests.envs.specimens:Masked"}, {"id": "tests.envs.specimens:pictures"}
CASES = {
    "ppo": short("ppo"),
    "continuous": short("ppo", env={"id": "Pendulum-v1"}),
    "one-hot": short("ppo", env={"id": "FrozenLake-v1"}),
    "normalised": short("ppo", env={"normalize": True}),
    "mask": short("ppo", env=MASKED),
    "cnn": short("ppo", env=PICTURES),
    "lstm": short("ppo", model={"rnn": "lstm"}),
    "gru": short("ppo", model={"rnn": "gru"}),
    "own model": short("ppo"),
    "dqn": short("dqn"),
    "dqn, mask": short("dqn", env=MASKED),
    "dqn, cnn": short("dqn", env=PICTURES),
    "dqn, own model": short("dqn"),
}


def config_of(case, **learn):
    return CASES[case] | {"learn": CASES[case]["learn"] | learn}


def policy_of(case, **learn):
    return build_policy(config_of(case, **learn), model=NormedNet() if "own model" in case else None)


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


@pytest.mark.parametrize("case", CASES)
def test_no_tensor_is_left_behind_and_nothing_is_read_back(case, monkeypatch):
    monkeypatch.setattr(learner, "choose_device", lambda name: torch.device("meta"))
    policy = policy_of(case)
    prepare = training_batches(policy)
    assert policy.learn_mode.weights.flat.is_meta
    with Crossings() as preparing:
        batches = prepare()
    with Crossings() as updating:
        measured = policy.learn_mode.update(batches, env_step=1000)
    # The batch; for PPO the order of its rows; a shift and a scale for observations and for rewards.
    assert (preparing.transfers, preparing.mixed) == (1 + (not policy.off_policy) + 4 * (case == "normalised"), [])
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
@pytest.mark.parametrize("case", [case for case in CASES if "own model" not in case])
def test_the_gpu_learns_what_the_cpu_does(case, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    weights = []
    for device in ("cpu", "cuda:0"):
        summary = train(config_of(case, device=device, learning_rate=1e-3) | {"max_env_step": 128})
        assert summary["device"] == device
        weights.append(read_checkpoint(summary["run_dir"] + "/ckpt/latest.safetensors")["model"])
    torch.testing.assert_close(*weights, atol=2e-4, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_the_gpu_update_never_waits_for_the_device(case):
    policy = policy_of(case, device="cuda")
    prepare = training_batches(policy)
    policy.learn_mode.update(prepare(), env_step=1000)
    torch.cuda.set_sync_debug_mode("error")
    try:
        measured = policy.learn_mode.update(prepare(), env_step=2000)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert measured["loss"].isfinite().all()
