"""A curriculum: the collectors practise a little beyond the digits that the evaluator gets right on the whole lock."""

from typing import Any

from ding_like.config import compile_config
from ding_like.envs import make_envs
from ding_like.framework import OnlineRLContext, Role, tag, task
from ding_like.framework import middleware as stock
from ding_like.policy import PPOPolicy

LEVELS = {"kwargs": {"level": 2}, "eval_kwargs": {"level": 16, "partial_credit": True}}
CONFIG = {
    "algo": "ppo",
    "max_env_step": 60_000,
    "env": {"id": "ding_like.example.envs.lock:Lock", "info_keys": ["level"], **LEVELS},
    "collect": {"n_sample": 512},
    "learn": {"batch_size": 128, "epochs": 4, "learning_rate": 1e-3, "entropy_weight": 0.01},
    "eval": {"every": 1024, "episodes": 1, "stop_value": 16},
    "user": {"ahead": 2},
}


def main() -> None:
    cfg = compile_config(CONFIG)
    with task.start(ctx=OnlineRLContext()):
        collector_env, evaluator_env = make_envs(cfg)
        policy = PPOPolicy(cfg, collector_env.spaces)

        @tag(Role.COLLECTOR, reads=["last_eval_value"])
        def set_level(ctx: Any) -> None:
            mastered = int(max(ctx.last_eval_value, 0))  # it is -inf until the first evaluation
            collector_env.set_attr("level", mastered + cfg.user.ahead)

        task.use(set_level)
        task.use(stock.StepCollector(cfg, policy.collect_mode, collector_env))
        task.use(stock.gae_estimator(cfg, policy.learn_mode))
        task.use(stock.multistep_trainer(cfg, policy.learn_mode))
        task.use(stock.interaction_evaluator(cfg, policy.eval_mode, evaluator_env))
        task.use(stock.CkptSaver(cfg, policy))
        task.use(stock.online_logger(cfg))
        task.use(stock.termination_checker(cfg))
        task.run()


if __name__ == "__main__":
    main()
