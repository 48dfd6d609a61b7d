"""Job-shop scheduling: a Dict observation, an action mask, a network of its own and a metric from `info`."""

from ding_like.config import compile_config
from ding_like.envs import make_envs
from ding_like.example.job_scorer import JobScorer
from ding_like.framework import OnlineRLContext, task
from ding_like.framework import middleware as stock
from ding_like.policy import PPOPolicy

CONFIG = {
    "algo": "ppo",
    "max_env_step": 30_000,
    "env": {"id": "ding_like.example.envs.job_shop:JobShop", "num": 16, "eval_num": 20, "info_keys": ["makespan"]},
    "collect": {"n_sample": 768},
    "learn": {"batch_size": 256, "epochs": 4, "discount": 1.0, "learning_rate": {"start": 5e-3, "end": 0.0}},
    "eval": {"every": 10_000, "episodes": 100},
    "user": {"width": 32},
}


def main() -> None:
    cfg = compile_config(CONFIG)
    with task.start(ctx=OnlineRLContext()):
        collector_env, evaluator_env = make_envs(cfg)
        model = JobScorer(features=5, width=cfg.user.width)
        policy = PPOPolicy(cfg, collector_env.spaces, model=model)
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
