"""TD3 on Pendulum."""

from ding_like.config import compile_config
from ding_like.data import ReplayBuffer
from ding_like.envs import make_envs
from ding_like.framework import OnlineRLContext, task
from ding_like.framework.middleware import (
    CkptSaver,
    OffPolicyLearner,
    StepCollector,
    data_pusher,
    interaction_evaluator,
    online_logger,
    termination_checker,
)
from ding_like.policy import TD3Policy


def main() -> None:
    cfg = compile_config({"algo": "td3", "env": {"id": "Pendulum-v1"}})
    with task.start(ctx=OnlineRLContext()):
        collector_env, evaluator_env = make_envs(cfg)
        policy = TD3Policy(cfg, collector_env.spaces)
        buffer = ReplayBuffer(cfg.replay.size)
        task.use(StepCollector(cfg, policy.collect_mode, collector_env))
        task.use(data_pusher(cfg, buffer))
        task.use(OffPolicyLearner(cfg, policy.learn_mode, buffer))
        task.use(interaction_evaluator(cfg, policy.eval_mode, evaluator_env))
        task.use(CkptSaver(cfg, policy))
        task.use(online_logger(cfg))
        task.use(termination_checker(cfg))
        task.run()


if __name__ == "__main__":
    main()
