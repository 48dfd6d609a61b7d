"""A sparse reward, sought with a novelty bonus. With `user.rnd.weight` at 0 it is plain PPO."""

from ding_like.config import compile_config
from ding_like.envs import make_envs
from ding_like.example.envs.maze import CELLS
from ding_like.example.rnd import NoveltyBonus
from ding_like.framework import OnlineRLContext, task
from ding_like.framework import middleware as stock
from ding_like.policy import PPOPolicy

CONFIG = {
    "algo": "ppo",
    "max_env_step": 100_000,
    "env": {"id": "ding_like.example.envs.maze:Maze", "num": 16},
    "collect": {"n_sample": 1024},
    "learn": {"batch_size": 256, "epochs": 4, "learning_rate": 1e-3, "entropy_weight": 0.01},
    "eval": {"every": 5000, "episodes": 1, "stop_value": 1},
    "user": {"rnd": {"weight": 0.01, "learning_rate": 1e-3, "updates": 4}},
}


def main() -> None:
    cfg = compile_config(CONFIG)
    with task.start(ctx=OnlineRLContext()):
        collector_env, evaluator_env = make_envs(cfg)
        policy = PPOPolicy(cfg, collector_env.spaces)
        task.use(stock.StepCollector(cfg, policy.collect_mode, collector_env))
        task.use(NoveltyBonus(len(CELLS), **cfg.user.rnd))
        task.use(stock.gae_estimator(cfg, policy.learn_mode))
        task.use(stock.multistep_trainer(cfg, policy.learn_mode))
        task.use(stock.interaction_evaluator(cfg, policy.eval_mode, evaluator_env))
        task.use(stock.CkptSaver(cfg, policy))
        task.use(stock.online_logger(cfg))
        task.use(stock.termination_checker(cfg))
        task.run()


if __name__ == "__main__":
    main()
