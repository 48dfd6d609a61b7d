from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch
import treetensor.torch as ttorch

from ding_like.example import curiosity, curriculum, job_shop, time_series
from ding_like.example.envs.job_shop import JobShop
from ding_like.example.rnd import NoveltyBonus
from ding_like.framework import OnlineRLContext, task
from ding_like.run import read_checkpoint
from ding_like.run.options import RunOptions, using_options
from tests.support import EXAMPLES, ditask, read_json, read_metrics, write_config

pytestmark = pytest.mark.slow


def train(example, run_dir="run", **changes):
    with using_options(RunOptions(run_dir=run_dir, overrides=[("test", changes)])):
        example.main()
    return read_json(Path(run_dir) / "summary.json")


def column(key, run_dir="run"):
    return [row[key] for row in read_metrics(run_dir, key)]


def test_the_job_shop_books_every_operation_once_and_without_overlap():
    env, rng, booked = JobShop(), np.random.default_rng(0), []
    obs, _ = env.reset(seed=0)
    work = env.work.copy()
    while obs["action_mask"].any():
        job = rng.choice(np.flatnonzero(obs["action_mask"]))
        machine = env.route[job, env.booked[job]]
        obs, _, terminated, _, info = env.step(job)
        assert env.observation_space.contains(obs)
        start, end = env.job_free[job] - work[job, machine], env.job_free[job]
        assert all(start >= earlier for j, m, earlier in booked if j == job or m == machine)
        booked.append((job, machine, end))

    assert terminated
    assert sorted(operation[:2] for operation in booked) == list(np.ndindex(work.shape))
    assert info["makespan"] == max(end for *_, end in booked)
    with pytest.raises(ValueError, match="no operation left"):
        env.step(0)


def test_the_job_shop_gets_only_legal_actions_and_its_makespan_falls():
    # Without retries, the env's error for an illegal action ends the run.
    train(job_shop, max_env_step=3072, env={"max_retry": 0}, eval={"episodes": 20})

    makespans = column("collect/info/makespan")
    assert set(column("collect/length")) == {24}
    assert makespans == pytest.approx([-10 * score for score in column("collect/return")])
    assert fmean(makespans[-32:]) < 0.9 * fmean(makespans[:32])
    assert column("eval/info/makespan") == pytest.approx([-10 * score for score in column("eval/return")])


def test_the_time_series_has_two_lstms_and_beats_any_rule_on_the_last_row():
    summary = train(time_series, max_env_step=4096, eval={"episodes": 25})

    # The best such rule expects 100 * 0.96 * erf(|LOADINGS| / sqrt(2)), which is 31.
    assert summary["eval_return"] > 45
    model = read_checkpoint("run/ckpt/latest.safetensors")["model"]
    actor, critic = (weights for name, weights in model.items() if name.endswith("lstm.weight_ih_l0"))
    assert actor.shape == critic.shape == (4 * 16, 11)
    assert not np.array_equal(actor, critic)


def test_the_bonus_favours_the_unfamiliar_and_skips_rows_without_a_step():
    torch.manual_seed(0)
    seen = []

    def supply(ctx):
        cells = [0, 1, 2, 3] if ctx.total_step else [0, 1, 0, 1]
        rollout = {"next_obs": torch.eye(4)[cells], "reward": torch.ones(4), "valid": torch.tensor(cells) != 3}
        ctx.trajectories = ttorch.Tensor({name: leaf[:, None] for name, leaf in rollout.items()})
        yield
        seen.append(ctx.trajectories.reward.flatten().tolist())

    with task.start(ctx=OnlineRLContext()):
        task.use(supply).use(NoveltyBonus(features=4, weight=1.0, learning_rate=1e-2, updates=50))
        task.run(max_step=2)
    first, second, new, skipped = seen[1]
    assert max(first, second) < skipped == 1 < new


def test_the_rnd_loss_falls_and_its_bonus_reaches_the_policy():
    curious = train(curiosity, max_env_step=4096)
    plain = train(curiosity, "plain", max_env_step=4096, user={"rnd": {"weight": 0}})

    losses = column("rnd/loss")
    assert len(losses) == 4
    assert losses[-1] < 0.7 * losses[0]
    assert curious["weights_sha256"] != plain["weights_sha256"]
    assert set(column("collect/return")) <= {0, 1}  # the metrics keep the env's own reward


def test_the_level_follows_the_score_in_the_collectors_envs_alone():
    train(curriculum, max_env_step=5120)

    levels, scores = column("collect/info/level"), column("eval/return")
    assert levels[0] == 2
    assert levels[-1] >= 5
    assert set(levels) <= {score + 2 for score in [0, *scores]}
    assert set(column("eval/info/level")) == {16}


def test_the_curriculum_gives_the_same_weights_on_four_workers():
    changes = {"max_env_step": 3072}
    alone = train(curriculum, "alone", **changes)
    flags = ["--parallel-workers", 4, "--config", write_config(changes), "--run-dir", "four"]
    ditask("--main", "ding_like.example.curriculum.main", *flags)

    assert len(set(column("collect/info/level", "four"))) > 1
    assert read_json("four/summary.json")["weights_sha256"] == alone["weights_sha256"]


def test_the_memory_config_trains_an_lstm_on_hidden_speeds():
    ditask("train", "ppo", "--config", EXAMPLES / "memory.yaml", "--set=max_env_step=512", "--run-dir=run")
    checkpoint = read_checkpoint("run/ckpt/latest.safetensors")
    assert "cores.0.cell.weight_hh" in checkpoint["model"]
    assert (checkpoint["normalizer"]["obs"]["0"]["variance"] > 0).tolist() == [True, False, True, False]
