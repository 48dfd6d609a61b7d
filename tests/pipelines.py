"""The examples' pipeline, with room for a test's own parts."""

from dataclasses import replace

import numpy as np

from ding_like.config import compile_config
from ding_like.data import ReplayBuffer
from ding_like.envs import make_envs
from ding_like.framework import OnlineRLContext, task
from ding_like.framework import middleware as stock
from ding_like.learning.policy import policy_class
from ding_like.learning.shards import Shard
from ding_like.run import read_checkpoint
from ding_like.run.options import current_options, using_options
from tests.support import read_metrics


def build_policy(config, **parts):
    cfg = compile_config(config)
    return policy_class(cfg.algo)(cfg, make_envs(cfg)[0].spaces, **parts)


def weights_of(summary):
    return read_checkpoint(summary["run_dir"] + "/ckpt/latest.safetensors")["model"]


def whole_batch():
    return [Shard(slice(None), np.random.default_rng(0))]


def train(config, edit=None, model=None, env_fn=None, sinks=()):
    """`edit(steps, policy)` may change the list of middleware."""
    cfg = compile_config(config)
    with task.start(ctx=OnlineRLContext()):
        collector_env, evaluator_env = make_envs(cfg, env_fn)
        policy = policy_class(cfg.algo)(cfg, collector_env.spaces, model=model and model())
        steps = [stock.eps_greedy_handler(cfg)] * policy.needs_eps
        steps += [stock.StepCollector(cfg, policy.collect_mode, collector_env)]
        if policy.off_policy:
            buffer = ReplayBuffer(cfg.replay.size)
            steps += [stock.data_pusher(cfg, buffer), stock.OffPolicyLearner(cfg, policy.learn_mode, buffer)]
        else:
            steps += [stock.gae_estimator(cfg, policy.learn_mode), stock.multistep_trainer(cfg, policy.learn_mode)]
        steps += [
            stock.interaction_evaluator(cfg, policy.eval_mode, evaluator_env),
            stock.CkptSaver(cfg, policy),
            stock.online_logger(cfg, sinks),
            stock.termination_checker(cfg),
        ]
        if edit:
            edit(steps, policy)
        for step in steps:
            task.use(step)
        return task.run()


def resume(config, *args, **kwargs):
    """`train`, going on in the config's `run_dir`."""
    with using_options(replace(current_options(), run_dir=config["run_dir"], resume=True)):
        return train(config, *args, **kwargs)


class Crash(Exception):
    pass


def crash_at(step):
    def crash(ctx):
        if ctx.env_step >= step:
            raise Crash

    return crash


def outcome(summary):
    """The weights, and every metric but the time."""
    rows = [{**row, "wall_s": None} for row in read_metrics(summary["run_dir"]) if "resumed" not in row]
    return summary["weights_sha256"], rows
