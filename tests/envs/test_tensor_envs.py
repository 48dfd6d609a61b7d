"""Envs that take and give batched tensors."""

from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

import ding_like
from ding_like.config import compile_config
from ding_like.envs import make_envs
from ding_like.envs.actions import action_layout, batch_adapter
from ding_like.errors import ConfigError, RunError
from ding_like.learning.device_loop import DeviceLoop
from ding_like.learning.policy import policy_class
from ding_like.learning.tensor_actions import tensor_adapter
from ding_like.policy import PPOPolicy
from ding_like.values import tensors
from ding_like.values.tensors import to_dict
from ding_like.values.tree import leaves, map_leaves
from tests.envs.tensor_specimens import Counters
from tests.learning.test_device import Crossings
from tests.pipelines import resume, train
from tests.support import read_metrics, short

POINT_MASS = "ding_like.example.envs.point_mass:PointMass"
WITH_FINALS = ["SameStep", "NextStep", "LikeManiSkill", "LikeRslRlWithFinals"]
WITHOUT_FINALS = ["LikeIsaacLab", "LikeRslRl"]


def config_of(name, algo="ppo", kwargs=(), **changes):
    env = {"id": name if ":" in name else f"tests.envs.tensor_specimens:{name}", "num": 8, "kwargs": dict(kwargs)}
    return short(algo, **{"max_env_step": 256, **changes, "env": env | changes.get("env", {})})


def with_rollouts(config):
    rollouts = []
    summary = train(config, lambda steps, _: steps.append(lambda ctx: rollouts.append(to_dict(ctx.trajectories))))
    return summary, {name: torch.cat([it[name] for it in rollouts]) for name in rollouts[0]}


@pytest.mark.parametrize("name", WITH_FINALS + WITHOUT_FINALS)
def test_each_convention_gives_the_same_steps_and_scores(name):
    summary, steps = with_rollouts(config_of(name, env={"eval_num": 2}, eval={"episodes": 4}))
    valid, index = steps["valid"], torch.arange(8).expand_as(steps["valid"])
    obs, next_obs = steps["obs"][..., 0], steps["next_obs"][..., 0]
    ends = obs + 1 == 3 + index % 2
    assert torch.equal(steps["terminated"][valid], (ends & (index % 3 == 0))[valid])
    assert torch.equal(steps["truncated"][valid], (ends & (index % 3 != 0))[valid])
    assert torch.equal(next_obs[valid], (obs + 1 - ends.int() * (name in WITHOUT_FINALS))[valid])
    assert valid.all() == (name != "NextStep")
    assert summary["env_step"] == valid.sum()
    rows = read_metrics(summary["run_dir"], "collect/return")
    assert sum(row["collect/episodes"] for row in rows) == (ends & valid).sum()
    assert sum(row["collect/episodes"] * row["collect/return"] for row in rows) == pytest.approx(
        (obs + 1)[ends & valid].sum()
    )
    assert {row["eval/return"] for row in read_metrics(summary["run_dir"], "eval/return")} == {3.5}


@pytest.mark.parametrize(("name", "key"), [("LikeManiSkill", "count"), ("LikeRslRl", "log./x")])
def test_an_episodes_last_info_is_logged(name, key):
    summary = train(config_of(name, env={"info_keys": [key, "absent"]}))
    for kind in ("collect", "eval"):
        for row in (rows := read_metrics(summary["run_dir"], f"{kind}/return")):
            assert row[f"{kind}/info/{key}"] == pytest.approx(row[f"{kind}/return"] if key == "count" else 7)
            assert row[f"{kind}/missing/absent"] > 0
        assert rows


def test_infos_masks_and_recorded_scores_are_heeded():
    rows = read_metrics(train(config_of("Recording", env={"info_keys": ["far"]}))["run_dir"], "collect/return")
    assert {(row["collect/return"], row["collect/info/far"]) for row in rows} == {(4, 7)}
    assert sum(row["collect/missing/far"] for row in rows) == 4 * 256 // 8 // 4


def test_gymnasiums_wrapper_keeps_the_final_observation():
    _, steps = with_rollouts(config_of("cart_poles", max_env_step=512))
    has_fallen = steps["next_obs"][..., 2].abs() > 0.2094
    assert has_fallen.any()
    assert torch.equal(has_fallen, steps["terminated"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [("SameStep", {}), ("NextStep", {"model": {"rnn": "gru"}}), ("LikeIsaacLab", {}), (POINT_MASS, {"algo": "a2c"})],
)
def test_a_rollout_reads_nothing_back_and_moves_nothing(name, changes, monkeypatch):
    cfg = compile_config(config_of(name, kwargs={"device": "meta"}, **changes))
    envs = make_envs(cfg)[0]
    learner = policy_class(cfg.algo)(cfg, envs.spaces).learn_mode
    envs.open(range(8))
    loop = DeviceLoop(learner, envs, 5, marks_restarts=False)
    with monkeypatch.context() as patch:  # a reset is checked on the host
        patch.setattr(tensors, "as_array", lambda it: np.zeros(it.shape, np.float32))
        loop.reset(0)
    loop.play(None)
    with Crossings() as crossings:
        rollout = loop.play(None)
    envs.close()
    assert (crossings.transfers, crossings.mixed, learner.device.type) == (0, [], "meta")
    assert {(leaf.device.type, leaf.shape[:2]) for _, leaf in leaves(rollout)} == {("meta", (5, 8))}


class Timid(PPOPolicy):
    def explore(self, out, noise, **kwargs):
        return super().explore(out, 0 * noise) | {"timid": np.ones(len(noise))}


def test_an_algorithms_own_way_to_explore_is_used():
    config = config_of("SameStep") | {"algo": f"{__name__}:Timid"}
    assert with_rollouts(config)[1]["timid"].all()


@pytest.mark.parametrize("changes", [{"algo": "sac", "replay": {"nstep": 3}}, {"model": {"rnn": "lstm"}}])
def test_replay_and_memory_train_and_resume(changes):
    config = config_of(POINT_MASS, max_env_step=128, **changes)
    first = train(config)
    assert resume(config | {"run_dir": first["run_dir"], "max_env_step": 256})["train_iter"] > first["train_iter"] > 0


def test_an_env_with_a_mask_acts_legally(caplog):
    caplog.set_level("INFO")
    assert with_rollouts(config_of("Masked"))[1]["action"].min() == 2
    assert "copied to the host, because it has an action mask" in caplog.text


def test_a_failed_env_is_rebuilt_and_no_step_joins_two_episodes(monkeypatch, caplog):
    monkeypatch.setattr(Counters, "failures", 0)
    _, steps = with_rollouts(config_of("SameStep", kwargs={"fails_at": 6}, eval={"every": None}))
    assert "the simulator is gone" in caplog.text
    assert torch.equal(steps["next_obs"], steps["obs"] + 1)


@pytest.mark.parametrize(
    ("config", "error", "text"),
    [
        (config_of("WithoutAnActor"), ConfigError, "Name the one to act on 'policy'"),
        (config_of("Undeclared"), ConfigError, "autoreset_mode"),
        (config_of("SameStep", kwargs={"nan_at": 5}), RunError, "env 0, at its step 5: its reward holds nan"),
    ],
)
def test_a_breach_is_named(config, error, text):
    with pytest.raises(error, match=text):
        train(config)


@pytest.mark.parametrize(
    "space",
    [
        Discrete(3, start=-1),
        MultiDiscrete([[2, 3], [4, 5]], start=[[1, 0], [0, 7]]),
        MultiBinary(3),
        Box(np.float32([-np.inf, 2]), np.float32([np.inf, 5])),
        Box(0, 9, (2, 2), np.int32),
        Dict(amount=Box(0, 1, ()), kind=Discrete(2)),
    ],
)
def test_actions_are_converted_as_in_numpy(space):
    shape, dtype = action_layout(space)
    actions = np.random.default_rng(0).integers(2, size=(9, *shape)).astype(dtype)
    actions = actions * np.float32(1.7) - np.float32(0.4) if isinstance(space, Box) else actions
    converted = map_leaves(torch.Tensor.numpy, tensor_adapter(space, torch.device("cpu"))(torch.from_numpy(actions)))
    for (_, own), (_, wanted) in zip(leaves({"": converted}), leaves({"": batch_adapter(space)(actions)}), strict=True):
        np.testing.assert_array_equal(own, wanted, strict=True)


@pytest.mark.slow
def test_the_example_learns_the_same_on_any_number_of_workers_and_exports(tmp_path):
    text = Path(ding_like.__file__).with_name("example").joinpath("point_mass.yaml").read_text()
    Path("small.yaml").write_text(text.replace("4000000", "650000"))
    one, three = (ding_like.train("small.yaml", workers) for workers in (1, 3))
    assert one["weights_sha256"] == three["weights_sha256"]
    assert one["eval_return"] > 35
    assert ding_like.load_policy(one["run_dir"]).act(np.float32([0.5, -0.5, 0, 0])).round().tolist() == [-1, 1]


@pytest.mark.gpu
@pytest.mark.parametrize("is_graph", [False, True])
def test_the_example_learns_on_a_gpu(is_graph):
    config = config_of(POINT_MASS, kwargs={"device": "cuda"}, env={"num": 4096}, max_env_step=650_000)
    learn = {"batch_size": 8192, "epochs": 4, "learning_rate": 2e-3, "discount": 0.95, "compile": is_graph}
    summary = train(config | {"collect": {"n_sample": 65536}, "learn": learn, "eval": {"every": None}})
    assert (summary["device"], summary["eval_return"] > 30) == ("cuda:0", True)
    assert bool(summary["capture"]["acting"]["replays"]) == is_graph
