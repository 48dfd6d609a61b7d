"""A team of three hunters that learn by MAPPO, against a prey that learns by DQN."""

from ding_like.config import compile_config
from ding_like.data import ReplayBuffer
from ding_like.envs import make_envs
from ding_like.framework import OnlineRLContext, task
from ding_like.framework.middleware import (
    CkptSaver,
    OffPolicyLearner,
    StepCollector,
    data_pusher,
    eps_greedy_handler,
    for_policy,
    gae_estimator,
    interaction_evaluator,
    multistep_trainer,
    online_logger,
    termination_checker,
)
from ding_like.policy import DQNPolicy, Policies

CONFIG = {
    "algo": "mappo",
    "max_env_step": 300_000,
    "env": {"id": "mpe2.simple_tag_v4:parallel_env"},
    "agents": {"policies": {"adversary_*": "hunters", "agent_0": "prey"}},
    "learn": {"discount": 0.95, "batch_size": 256},
}


def main() -> None:
    cfg = compile_config(CONFIG)
    with task.start(ctx=OnlineRLContext()):
        collector_env, evaluator_env = make_envs(cfg)
        policies = Policies(cfg, collector_env.spaces, {"prey": DQNPolicy})
        hunters, prey = policies.by_name["hunters"], policies.by_name["prey"]
        buffer = ReplayBuffer(prey.cfg.replay.size)
        task.use(for_policy("prey", eps_greedy_handler(prey.cfg)))
        task.use(StepCollector(cfg, policies.collect_mode, collector_env))
        task.use(for_policy("hunters", gae_estimator(hunters.cfg, hunters.learn_mode)))
        task.use(for_policy("hunters", multistep_trainer(hunters.cfg, hunters.learn_mode)))
        task.use(for_policy("prey", data_pusher(prey.cfg, buffer)))
        task.use(for_policy("prey", OffPolicyLearner(prey.cfg, prey.learn_mode, buffer)))
        task.use(interaction_evaluator(cfg, policies.eval_mode, evaluator_env))
        task.use(CkptSaver(cfg, policies))
        task.use(online_logger(cfg))
        task.use(termination_checker(cfg))
        task.run()


if __name__ == "__main__":
    main()
