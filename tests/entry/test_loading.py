"""A run's policy afterwards: `load_policy`, `ditask eval` and `ditask export`."""

import json
import shutil
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from torch import nn

import ding_like
from ding_like.entry import evaluation
from ding_like.errors import RunError, UsageError
from ding_like.framework import Role, tag
from ding_like.run import read_checkpoint
from tests.envs.specimens import IMAGE_AND_TUPLE, ODD_KEYS, Masked, Recall, Sampling
from tests.nets import NormedNet
from tests.pipelines import train
from tests.support import ditask, read_metrics, run, short


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 16), nn.BatchNorm1d(16), nn.Dropout(0.5), nn.Linear(16, 3))

    def forward(self, obs):
        out = self.body(obs)
        return {"mean": out[:, :1], "log_std": out[:, 1:2], "value": out[:, 2]}


class Diary(gym.Wrapper):
    """Notes what the env showed, and what it was then told to do."""

    def __init__(self, env, pages):
        super().__init__(env)
        self.pages = pages

    def reset(self, **kwargs):
        self.shown = (*super().reset(**kwargs), True)
        return self.shown[:2]

    def step(self, action):
        self.pages.append((*self.shown, action))
        obs, *rest, info = super().step(action)
        self.shown = obs, info, False
        return obs, *rest, info


VECTOR = Box(5, 9, (3,))
CASES = {
    "mlp, offset": ("dqn", partial(Sampling, VECTOR, Discrete(3, start=-1)), {}, None),
    "dropout, Box(10, 20)": ("ppo", partial(Sampling, VECTOR, Box(10, 20, (1,))), {}, Dropping),
    "cnn, scalar float64": ("sac", partial(Sampling, IMAGE_AND_TUPLE, Box(0, 1, (), np.float64)), {}, None),
    "dict, grid": (
        "ppo",
        partial(Sampling, ODD_KEYS, MultiDiscrete([[2, 3], [4, 5]], np.int32, start=[[1, 0], [0, -2]])),
        {},
        None,
    ),
    "lstm encoder, fixed": (
        "td3",
        partial(Sampling, Box(0, 1, (4, 3)), Box(np.float32([2, 0]), np.float32([2, 1]))),
        {"encoder": "lstm"},
        None,
    ),
    "mask in obs, bits": ("impala", partial(Masked, "obs", "binary"), {}, None),
    "mask in info, gru": ("a2c", partial(Masked, "info", "multi"), {"rnn": "gru"}, None),
    "lstm": ("ppo", Recall, {"rnn": "lstm"}, None),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_the_evaluator_load_policy_and_onnxruntime_give_the_same_actions(case):
    (algo, make, network, model), pages = CASES[case], []
    env = {"normalize": True, "eval_num": 1, "eval_kwargs": {"watched": True}, "manager": "base", "max_retry": 0}
    config = short(algo, max_env_step=256, env=env, model=network, eval={"every": None, "episodes": 4}, run_dir="run")
    config["learn"] = {**config.get("learn", {}), "learning_rate": 1e-2}
    train(config, model=model, env_fn=lambda watched=False: Diary(make(), pages if watched else []))
    rng = torch.get_rng_state() if model is None else None
    policy = ding_like.load_policy("run", model=model and model())
    assert rng is None or torch.equal(rng, torch.get_rng_state())
    policy.export("policy.onnx")
    session, space = onnxruntime.InferenceSession("policy.onnx"), policy.spaces.action
    fed = {end.name: np.ones((1, *end.shape[1:]), np.float32) for end in session.get_inputs()}

    assert len(pages) > 8
    for obs, info, first, action in pages:
        if first:
            policy.reset()
        acted = policy.act(obs, info.get("action_mask"))
        for name, leaf in zip(list(fed), policy.spaces.leaves, strict=False):
            value = obs
            for key in leaf.path:
                value = value[key]
            fed[name] = np.asarray(value, leaf.dtype)[None]
        given = {**fed, "first": np.array([first]), "action_mask": np.bool_([info.get("action_mask")])}
        exported, *states = session.run(None, {name: given[name] for name in fed})
        fed |= {f"state.{place}": state for place, state in enumerate(states)}
        np.testing.assert_array_equal(acted, action, strict=True)
        np.testing.assert_allclose(exported[0], action, rtol=1e-4, atol=1e-5)
        assert (exported.dtype, exported.shape) == (space.dtype, (1, *space.shape))
        assert space.contains(exported[0, ...])


@pytest.mark.slow
def test_a_model_that_cannot_be_exported_writes_nothing():
    class Branching(NormedNet):
        def forward(self, obs):
            return super().forward(obs if obs.sum() > 0 else -obs)

    train(short("ppo", max_env_step=128, run_dir="run"), model=Branching)
    with pytest.raises(RunError, match="cannot export this model"):
        ding_like.load_policy("run", model=Branching()).export("policy.onnx")
    assert not Path("policy.onnx").exists()


class Drifting(gym.ObservationWrapper):
    def __init__(self, drift=0.02):
        super().__init__(gym.make("CartPole-v1"))
        self.drift, self.offset = drift, 0

    def observation(self, obs):
        self.offset += self.drift
        return obs + np.float32([self.offset, 0, 0, 0])


def evaluated(run_dir, which="best", **flags):
    defaults = {"episodes": None, "seed": None, "env": None, "video": False, "model": None, "encoder": None}
    return json.loads(evaluation.command(run_dir, which=which, as_json=True, **defaults | flags))


def test_early_best_and_last_checkpoints_have_their_own_statistics_and_give_their_logged_scores():
    @tag(Role.LEARNER, reads=["env_step"])
    def keep_early(ctx):
        if ctx.env_step == 384:
            shutil.copytree("run/ckpt", "early/ckpt")

    env = {"id": f"{__name__}:Drifting", "normalize": True, "eval_kwargs": {"drift": 0}}
    config = short("ppo", max_env_step=1280, env=env, checkpoint={"every": 256}, run_dir="run", eval={"episodes": 7})
    train(config, lambda steps, policy: steps.append(keep_early))
    logged = {row["env_step"]: row["eval/return"] for row in read_metrics("run", "eval/return")}

    early, best, last = evaluated("early", "latest"), evaluated("run"), evaluated("run", "latest")
    assert (early["env_step"], last["env_step"], best["mean_return"]) == (256, 1280, max(logged.values()))
    for name, result in (("early", early), ("run", best), ("run", last)):
        assert result["mean_return"] == logged[result["env_step"]]
        statistics = read_checkpoint(f"{name}/ckpt/{result['which']}.safetensors")["normalizer"]["obs"]["0"]
        assert statistics["mean"][0] == pytest.approx(0.02 * result["env_step"] / 8 / 2, rel=0.25)
    assert evaluated("run", seed=5)["returns"] != best["returns"]


@pytest.mark.slow
def test_a_stock_model_loads_without_its_script_and_without_pickle():
    train(short("dqn", max_env_step=128, run_dir="run"), env_fn=lambda: gym.make("CartPole-v1"))
    program = (
        "import sys, ding_like.entry.loading\n"
        "sys.addaudithook(lambda event, args: event == 'pickle.find_class' and sys.exit(9))\n"
        "print(ding_like.load_policy('run').act([0, 0, 0, 0]))"
    )
    assert run(sys.executable, "-c", program, env={"PYTHONPATH": "", "CUDA_VISIBLE_DEVICES": ""}).stdout in (
        "0\n",
        "1\n",
    )
    with pytest.raises(UsageError, match="came from a function in its script"):
        evaluated("run")
    assert evaluated("run", env="CartPole-v1", episodes=3)["episodes"] == 3


def test_a_mistake_in_loading_or_acting_is_named():
    train(short("ppo", max_env_step=128, run_dir="own"), model=NormedNet)
    train(short("ppo", max_env_step=128, run_dir="masked"), env_fn=Masked)
    act, obs = ding_like.load_policy("masked").act, {"x": np.zeros(3)}
    for mistake, message in [
        (lambda: ding_like.load_policy("own"), "Pass a new one as model="),
        (lambda: ding_like.load_policy("masked", "last"), "'best' or 'latest'"),
        (lambda: ding_like.load_policy("."), "holds no run. Did you mean .*own"),
        (lambda: act(obs), r"act\(obs, info\['action_mask'\]\)"),
        (lambda: act({"x": np.zeros((2, 3))}, [1] * 5), r"must have the shape \(3,\)"),
        (lambda: act({"x": [0, np.nan, 0]}, [1] * 5), "not finite"),
        (lambda: act(obs, [0] * 5), "allows no action"),
        (lambda: evaluated("masked", env="CartPole-v1"), "was trained for"),
        (lambda: evaluated("masked", env="tests.envs.specimens:Masked", video=True), "--video builds the env with"),
    ]:
        with pytest.raises(UsageError, match=message):
            mistake()


@pytest.mark.slow
def test_the_commands_take_a_users_module():
    summary = train(short("ppo", max_env_step=256, run_dir="a run; $x"), model=NormedNet)
    flags = "a run; $x", "--model", "tests.nets:NormedNet"
    result = json.loads(ditask("eval", *flags, "--json", "--video").stdout)
    assert result["mean_return"] == summary["best_eval_return"]
    assert imageio_ffmpeg.count_frames_and_secs(result["video"])[0] == result["returns"][0]
    done = ditask("export", *flags, env={"TORCHINDUCTOR_CACHE_DIR": str(Path("cache").absolute())})
    assert ("obs  float [batch, 4]" in done.stdout, done.stderr) == (True, "")
    assert Path("a run; $x/policy.onnx").exists()
