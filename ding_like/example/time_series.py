"""An LSTM over a window of 40 rows of 11 features, one for the actor and one for the critic, from the config alone."""

from ding_like.config import compile_config
from ding_like.envs import make_envs
from ding_like.framework import OnlineRLContext, task
from ding_like.framework import middleware as stock
from ding_like.policy import PPOPolicy

CONFIG = {
    "algo": "ppo",
    "max_env_step": 30_000,
    "env": {"id": "ding_like.example.envs.time_series:TimeSeries", "num": 32, "eval_num": 25},
    "model": {"encoder": "lstm", "rnn_size": 16, "hidden": [], "shared": False},
    "collect": {"n_sample": 1024},
    # A bet does not move the series, so later rewards say nothing about it.
    "learn": {"discount": 0.0, "batch_size": 256, "epochs": 2, "learning_rate": {"start": 1e-2, "end": 0.0}},
    "eval": {"every": 10_000, "episodes": 50},
}


def main() -> None:
    cfg = compile_config(CONFIG)
    with task.start(ctx=OnlineRLContext()):
        collector_env, evaluator_env = make_envs(cfg)
        policy = PPOPolicy(cfg, collector_env.spaces)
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
