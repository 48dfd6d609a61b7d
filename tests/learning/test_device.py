"""The learner's device. `meta` tensors hold no values, so reading one back, or mixing it with a CPU tensor, fails."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ding_like.capture import cuda_graph
from ding_like.data import ReplayBuffer
from ding_like.data.batches import through_one_buffer
from ding_like.envs import make_envs
from ding_like.errors import ConfigError
from ding_like.framework import OnlineRLContext, Parallel, task
from ding_like.framework.middleware import (
    OffPolicyLearner,
    StepCollector,
    data_pusher,
    gae_estimator,
    multistep_trainer,
)
from ding_like.learning import device as choice
from ding_like.learning import learner
from tests.nets import NormedNet
from tests.pipelines import build_policy, train, weights_of
from tests.support import short

pytestmark = pytest.mark.slow

MASKED, PICTURES = {"id": "tests.envs.specimens:Masked"}, {"id": "tests.envs.specimens:pictures"}
GOALS = {"id": "tests.toys:Roaming", "kwargs": {"masked": True}}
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
    "dqn, n-step": short("dqn", replay={"nstep": 3, "warmup": 64}),
    "impala, mask": short("impala", env=MASKED, learn={"epochs": 3}),
    "sac": short("sac"),
    "td3": short("td3"),
    "pqn, mask": short("pqn", env=MASKED),
    "rainbow": short("rainbow", replay={"warmup": 64}),
    "qrdqn, gru": short("qrdqn", env=GOALS, model={"rnn": "gru"}, replay={"nstep": 2}),
    "tqc, lstm": short("tqc", model={"rnn": "lstm"}),
    "crossq, mask": short("crossq", env=GOALS),
}
WITH_CRITIC = ("ppo", "continuous", "one-hot", "normalised", "mask", "cnn", "impala, mask")
RANDOM = ("own model", "dqn, own model", "sac", "td3", "rainbow", "tqc, lstm")
"""Each device draws other numbers."""


@pytest.fixture(autouse=True, scope="module")
def meta_adam():
    """torch has no meta kernel for an Adam whose rate is a tensor."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_fused_adam_.tensor_lr", lambda *args, **kwargs: None, "Meta")
        yield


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
            trainer = OffPolicyLearner(cfg, mode, buffer)
            for push in [data_pusher(cfg, buffer)] * 2:
                push(ctx)
            if cfg.replay.prioritized:
                given, learn = [], cfg.learn

                def note(batches):
                    given.extend(batches)
                    return {"td_error": torch.ones(learn.updates, learn.batch_size)}

                trainer._sampler.train_by_priority(note, learn.batch_size, learn.updates, trainer.rng, mode.device, 1)
                return given
            return list(trainer.batches(ctx))
        gae_estimator(cfg, mode)(ctx)
        return list(multistep_trainer(cfg, mode).batches(ctx))

    return batches


@pytest.mark.parametrize("case", CASES)
def test_no_tensor_is_left_behind_and_nothing_is_read_back(case, monkeypatch):
    monkeypatch.setattr(learner, "device_for", lambda policy: torch.device("meta"))
    policy = policy_of(case)
    prepare = training_batches(policy)
    assert policy.learn_mode.weights.flat.is_meta
    assert policy.learn_mode.normalizer.reward(torch.zeros(1, device="meta")).is_meta
    with Crossings() as preparing:
        batches = prepare()
    with Crossings() as updating:
        measured = policy.learn_mode.update(batches, env_step=1000)
    # The new rows, the minibatches' row numbers, and any importance weights.
    assert (preparing.transfers, preparing.mixed) == (2 + policy.cfg.replay.prioritized, [])
    assert (updating.transfers, updating.mixed) == (0, [])
    assert measured["loss"].is_meta
    assert measured["loss"].shape == (len(batches),)


@pytest.fixture
def meta_graphs(monkeypatch):
    """Stands in for CUDA's capture. It lists the captures, and fails if `refusal` is set."""
    graphs = SimpleNamespace(captured=[], refusal=None)

    def capture(fn, stream):
        if graphs.refusal:
            raise RuntimeError(graphs.refusal)
        with Crossings() as crossings:
            graphs.captured.append(fn())
        assert (crossings.transfers, crossings.mixed) == (0, [])
        return lambda: None, graphs.captured[-1]

    monkeypatch.setattr(learner, "device_for", lambda policy: torch.device("meta"))
    monkeypatch.setattr(cuda_graph, "side_stream", nullcontext)
    monkeypatch.setattr(cuda_graph, "capture", capture)
    return graphs


def updated_twice(policy):
    prepare = training_batches(policy)
    return [policy.learn_mode.update(prepare(), env_step) for env_step in (1000, 2000)][-1]


@pytest.mark.parametrize("case", CASES)
def test_nothing_in_a_step_stands_in_the_way_of_a_graph(case, meta_graphs, caplog):
    updated_twice(policy := policy_of(case, compile=True))
    assert caplog.text == ""
    assert policy.learn_mode._steps[0].take.replays >= 4


@pytest.mark.parametrize(("on_device", "transfers"), [(True, 3), (False, 2)])
def test_prioritised_minibatches_reach_the_device_with_their_weights(on_device, transfers, meta_graphs):
    policy = build_policy(short("sac", replay={"prioritized": True, "on_device": on_device}, learn={"compile": True}))
    prepare = training_batches(policy)
    with Crossings() as preparing:
        batches = prepare()
    assert (preparing.transfers, preparing.mixed) == (transfers, [])
    assert policy.learn_mode.update(batches, env_step=1000)["td_error"].shape == (3, 64)


def test_graphs_are_opt_in(meta_graphs):
    updated_twice(policy_of("ppo", compile="auto", epochs=10))
    assert meta_graphs.captured == []


def test_a_capture_that_cuda_refuses_falls_back_with_one_notice(meta_graphs, caplog):
    meta_graphs.refusal = "CUDA error: operation not permitted when stream is capturing\nSearch for it"
    assert updated_twice(policy_of("ppo", compile=True))["loss"].shape == (6,)
    assert (
        caplog.text.count("runs eagerly, which is slower, because CUDA refused: CUDA error: operation not permitted")
        == 1
    )


def test_a_number_from_the_host_is_not_frozen_into_a_graph(meta_graphs, caplog):
    class Jittered(NormedNet):
        def forward(self, obs):
            return super().forward(obs * torch.rand(()))

    updated_twice(build_policy(config_of("ppo", compile=True), model=Jittered()))
    assert "on a tensor that is not on meta" in caplog.text


def test_tf32_is_on_during_the_update_alone():
    seen = set()

    class Watching(NormedNet):
        def forward(self, obs):
            seen.add((torch.is_grad_enabled(), torch.backends.cuda.matmul.fp32_precision == "tf32"))
            return super().forward(obs)

    train(short("ppo", learn={"precision": "tf32", "device": "cpu"}), model=Watching)
    assert seen == {(True, True), (False, False)}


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


def test_only_the_learners_node_asks_for_cuda_and_only_for_a_large_model():
    def main():
        asked, is_available = [], torch.cuda.is_available
        torch.cuda.is_available = lambda: (asked.append(1), is_available())[1]
        train(short("dqn", max_env_step=192), model=NormedNet)
        for_small = bool(asked)
        choice.WORTH_A_GPU = 0
        train(short("dqn", max_env_step=192), model=NormedNet)
        return for_small, bool(asked)

    assert Parallel.runner(3)(main) == [(False, True), (False, False), (False, False)]


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("case", [case for case in CASES if case not in RANDOM])
def test_the_gpu_learns_what_the_cpu_does(case, graphs, monkeypatch, caplog):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    weights = []
    for device in ("cpu", "cuda:0"):
        config, policies = config_of(case, device=device, learning_rate=1e-4, compile=graphs), []
        summary = train(config | {"max_env_step": 384}, lambda steps, policy, seen=policies: seen.append(policy))
        mode = policies[0].learn_mode
        assessed = any(assessor.captured.replays for assessor in mode._forwards.values())
        assert (mode._steps[0].take.replays > 8, assessed) == (graphs, graphs and case in WITH_CRITIC)
        assert summary["device"] == device
        weights.append(weights_of(summary))
    torch.testing.assert_close(*weights, atol=2e-4, rtol=0)
    assert "runs eagerly" not in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_schedules_buffers_and_dropout_go_on_under_a_graph(algo, caplog):
    learn = {"device": "cuda", "learning_rate": {"start": 1e-3, "end": 0}}
    learn |= {"clip_ratio": {"start": 0.2, "end": 0}} if algo == "ppo" else {}
    eager, graphed = (train(short(algo, learn={**learn, "compile": it}), model=NormedNet) for it in (False, True))
    torch.testing.assert_close(weights_of(graphed), weights_of(eager), atol=2e-4, rtol=0)
    assert "runs eagerly" not in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("algo", ["sac", "td3"])
def test_noise_targets_and_priorities_go_on_under_a_graph(algo, caplog):
    replay = {"nstep": 2, "prioritized": True, "alpha": 0.01}
    eager, graphed = (
        train(short(algo, learn={"device": "cuda", "compile": it}, replay=replay)) for it in (False, True)
    )
    torch.testing.assert_close(weights_of(graphed), weights_of(eager), atol=2e-3, rtol=0)
    assert "runs eagerly" not in caplog.text


@pytest.mark.gpu
def test_training_goes_on_after_a_capture_that_cuda_refuses(caplog):
    class Waiting(NormedNet):
        def forward(self, obs):
            if obs.is_cuda:
                torch.cuda.synchronize()
            return super().forward(obs)

    summary = train(short("ppo", learn={"device": "cuda", "compile": True}), model=Waiting)
    assert (summary["train_iter"], caplog.text.count("CUDA refused")) == (30, 1)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


@pytest.mark.gpu
@pytest.mark.parametrize("env", [{"id": "CartPole-v1"}, {"id": "tests.toys:Film"}])
def test_a_replay_on_the_gpu_gives_the_batches_of_one_on_the_host(env, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    configs = [short("dqn", env=env, learn={"device": "cuda"}, replay={"size": 200, "on_device": it}) for it in (0, 1)]
    torch.testing.assert_close(*(weights_of(train(config)) for config in configs))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", ["continuous", "mask", "cnn", "lstm", "dqn", "sac"])
def test_bf16_gives_nearly_the_same_loss_and_gradient(case, device):
    results = []
    for precision in ("float32", "bf16"):
        policy = policy_of(case, device=device, precision=precision, learning_rate=1e-5, compile=True)
        measured = updated_twice(policy)
        results.append(torch.stack([measured["loss"], measured["grad_norm"]]))
    torch.testing.assert_close(*results, rtol=0.1, atol=0.02)
    assert not torch.equal(*results)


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
