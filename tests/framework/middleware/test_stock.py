import itertools
import operator
import re
import signal
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from ding_like.errors import PipelineError
from ding_like.framework import Role, tag, task
from ding_like.learning.weights import sha256
from ding_like.run import read_checkpoint
from ding_like.values.tensors import to_dict
from ding_like.values.tree import map_leaves
from tests.pipelines import train
from tests.support import read_json, read_metrics, short
from tests.toys import Counting


class KnownValues(nn.Module):
    """Values the toy env's first observation at -100, its final one at 10, and the one between at 5."""

    def __init__(self):
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(2))

    def forward(self, obs):
        value = torch.tensor([-100.0, 5.0, 10.0])[obs[:, 0].long()]
        return {"logits": self.logits.expand(len(obs), 2), "value": value}


def first(field, config, **options):
    seen = []

    def keep(ctx):
        seen.append(map_leaves(torch.clone, to_dict(getattr(ctx, field))))

    train(config, lambda steps, policy: steps.append(keep), **options)
    return seen[0]


@pytest.mark.parametrize(("terminated", "truncated", "target"), [(False, True, 10), (True, False, 1), (True, True, 1)])
def test_a_time_limit_bootstraps_from_the_true_final_observation(terminated, truncated, target):
    env = {
        "id": "tests.toys:Counting",
        "num": 2,
        "kwargs": {"length": 2, "terminated": terminated, "truncated": truncated},
    }
    config = short("ppo", max_env_step=10, env=env, collect={"n_sample": 10}, learn={"discount": 0.9, "gae_lambda": 1})
    returns = first("train_data", config, model=KnownValues)["ret"].view(5, 2)
    expected = [1 + 0.9 * target, target, 1 + 0.9 * target, target, 1 + 0.9 * 5]
    assert returns.T.tolist() == [pytest.approx(expected, abs=1e-4)] * 2


def test_no_transition_joins_two_episodes_though_the_env_reuses_its_array():
    config = short("dqn", max_env_step=5, env={"id": "tests.toys:Counting", "num": 1}, collect={"n_sample": 5})
    rollout = first("trajectories", config)
    assert rollout["obs"].flatten().tolist() == [0, 1, 2, 0, 1]
    assert rollout["next_obs"].flatten().tolist() == [1, 2, 3, 1, 2]
    assert rollout["terminated"].flatten().tolist() == [False, False, True, False, False]


def test_a_users_step_changes_what_is_trained_on():
    @tag(Role.LEARNER, reads=["trajectories"], writes=["trajectories"])
    def clip_rewards(ctx):
        ctx.trajectories.reward.clamp_(-1, 0.25)

    seen = []

    def edit(steps, policy):
        steps.insert(1, clip_rewards)
        steps.append(lambda ctx: seen.append(ctx.train_data.reward.max().item()))

    train(short("ppo"), edit)
    assert seen == [0.25] * 5


def test_each_evaluation_env_plays_its_share():
    lengths = itertools.cycle([2, 50])
    config = short("ppo", env={"eval_num": 2}, eval={"episodes": 10})
    assert train(config, env_fn=lambda: Counting(next(lengths)))["eval_return"] == 26


def test_an_endless_evaluation_episode_is_cut(caplog):
    config = short("ppo", eval={"every": None, "max_episode_steps": 30})
    assert train(config, env_fn=lambda: Counting(length=-1))["eval_return"] == 30
    assert "cut at eval.max_episode_steps (30)" in caplog.text


@pytest.mark.parametrize(
    ("max_env_step", "every", "steps"), [(640, 256, [256, 512, 640]), (512, 256, [256, 512]), (256, None, [256])]
)
def test_a_run_ends_with_an_evaluation_if_the_weights_changed(max_env_step, every, steps):
    summary = train(short("ppo", max_env_step=max_env_step, eval={"every": every}))
    assert [row["env_step"] for row in read_metrics(summary["run_dir"], "eval/return")] == steps


@pytest.mark.parametrize(("lag", "env_step"), [(0, 256), (1, 512)])
def test_stop_value_ends_the_run(lag, env_step):
    assert train(short("ppo", eval={"stop_value": 1, "lag": lag}))["env_step"] == env_step


def test_nothing_is_trained_after_the_evaluator_has_ended_the_run():
    summary = train(short("ppo", eval={"stop_value": 1}), lambda steps, policy: steps.insert(0, steps.pop(3)))
    assert summary["train_iter"] == read_metrics(summary["run_dir"], "eval/return")[-1]["train_iter"]


def test_best_is_the_snapshot_that_was_evaluated():
    hashes = {}

    def edit(steps, policy):
        @tag(Role.LEARNER, reads=["env_step"])
        def note(ctx):
            hashes[ctx.env_step] = policy.learn_mode.facts()["weights_sha256"]

        steps.append(note)

    # Every evaluation scores the same, so the first stays the best, and its reply is taken two iterations late.
    summary = train(short("ppo"), edit, env_fn=Counting)
    best, latest = (read_checkpoint(f"{summary['run_dir']}/ckpt/{name}.safetensors") for name in ("best", "latest"))
    assert (best["env_step"], best["eval_return"], sha256(best["model"])) == (256, 3, hashes[256])
    assert sha256(latest["model"]) == hashes[640] == summary["weights_sha256"] != hashes[256]


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_saving_and_evaluating_never_change_the_result(algo):
    lagged = {"collect": {"max_policy_lag": 1}}
    busy = train(short(algo, **lagged, checkpoint={"every": 1}, eval={"every": 1}))
    assert busy["weights_sha256"] == train(short(algo, **lagged, eval={"every": None}))["weights_sha256"]


def test_an_interrupt_saves_the_last_whole_iteration_and_skips_the_evaluation():
    def edit(steps, policy):
        steps.insert(1, lambda ctx: ctx.total_step == 2 and signal.raise_signal(signal.SIGINT))

    with pytest.raises(KeyboardInterrupt):
        train(short("ppo", run_dir="run", eval={"every": None}), edit)
    summary, latest = read_json("run/summary.json"), read_checkpoint("run/ckpt/latest.safetensors")
    assert (summary["status"], summary["eval_return"]) == ("interrupted", None)
    assert (latest["env_step"], latest["train_iter"]) == (384, 18)


def test_epsilon_falls_over_its_share_of_the_run():
    seen = []
    config = short("dqn", collect={"eps": {"start": 1, "end": 0.2, "fraction": 0.4}})
    train(config, lambda steps, policy: steps.append(lambda ctx: seen.append(ctx.collect_kwargs["eps"])))
    assert seen == pytest.approx([1, 0.8, 0.6, 0.4] + [0.2] * 6)


@pytest.mark.parametrize(
    ("untagged", "cause"),
    [([], "which nothing writes"), ([lambda ctx: None], "but no middleware before it has set that")],
    ids=["tagged", "untagged"],
)
@pytest.mark.parametrize(
    ("algo", "dropped", "message"),
    [
        ("dqn", 0, r"StepCollector reads ctx.collect_kwargs(\['eps'\])?, {}.* such as eps_greedy_handler"),
        ("dqn", 2, "Put data_pusher"),
        ("ppo", 0, "gae_estimator reads ctx.trajectories, {}.* such as StepCollector"),
        ("ppo", 1, "multistep_trainer reads ctx.train_data, {}.* such as gae_estimator"),
    ],
)
def test_a_missing_middleware_is_named(algo, dropped, message, untagged, cause):
    with pytest.raises(PipelineError, match=message.format(cause)):
        train(short(algo), lambda steps, policy: operator.setitem(steps, slice(dropped, dropped + 1), untagged))


def test_a_misnamed_eps_is_named():
    def own(ctx):
        ctx.collect_kwargs["epsilon"] = 0.1

    with pytest.raises(PipelineError, match=r"reads ctx.collect_kwargs\['eps'\], but no middleware"):
        train(short("dqn"), lambda steps, policy: operator.setitem(steps, 0, own))


def test_sinks_get_every_row_and_the_console_gets_plain_lines(capsys):
    rows = []
    summary = train(
        short("ppo"), lambda steps, policy: steps.append(lambda ctx: task.log({"mine": 1})), sinks=[rows.append]
    )
    assert rows == read_metrics(summary["run_dir"])
    assert np.sum([row.get("mine", 0) for row in rows]) == 5
    console = capsys.readouterr().err
    assert re.search(r"^640/640 steps, [\d,]+ steps/s, return [\d.]+, eval [\d.]+$", console, re.MULTILINE)
    assert "\r" not in console


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda steps, policy: tag(Role.COLLECTOR, "trajectories", "train_data")(steps[1]), "uses policy.learn_mode"),
        (lambda steps, policy: steps.insert(0, partial(operator.call, steps.pop(0))), "without its setup"),
        (lambda steps, policy: type(steps[3])(policy.cfg, policy.eval_mode, steps[0]._envs), "the collector's envs"),
        (lambda steps, policy: steps.append(tag("Learner")(print)), "Write Role.LEARNER"),
        (lambda steps, policy: task.start(), r"ctx=OnlineRLContext\(\)"),
    ],
)
def test_a_slip_in_the_pipeline_is_named(edit, message):
    with pytest.raises(PipelineError, match=message):
        train(short("ppo"), edit)


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_a_users_step_may_put_a_numpy_array_into_the_rollout(algo):
    def edit(steps, policy):
        def to_numpy(ctx):
            ctx.trajectories.reward = ctx.trajectories.reward.numpy().astype(float)

        steps.insert(1 + policy.off_policy, to_numpy)

    assert train(short(algo), edit)["weights_sha256"] == train(short(algo))["weights_sha256"]


def test_a_step_behind_the_evaluator_sees_each_score_once():
    def edit(steps, policy):
        steps.insert(4, tag(Role.EVALUATOR, "eval_value")(lambda ctx: seen.append(ctx.eval_value)))

    seen = []
    train(short("ppo", eval={"every": 384}, max_env_step=768), edit, env_fn=Counting)
    assert seen == [-np.inf, -np.inf, 3, -np.inf, -np.inf, 3]


def test_a_further_run_collects_new_episodes_and_warns_past_the_budget(caplog):
    def edit(steps, policy):
        steps[-1] = lambda ctx: setattr(task, "finish", True) or seen.append(ctx.trajectories.obs[0, 0, 0].item())

    seen = []
    train(short("ppo", max_env_step=1), edit)
    task.run(), task.run()
    assert len(set(seen)) == 3
    assert "termination_checker(cfg) would end it" in caplog.text
