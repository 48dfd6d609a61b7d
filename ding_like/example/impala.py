"""IMPALA on CartPole. The collectors run `collect.max_policy_lag` rollouts ahead, on any worker count."""

from ding_like.config import compile_config
from ding_like.envs import make_envs
from ding_like.framework import OnlineRLContext, task
from ding_like.framework.middleware import (
    CkptSaver,
    StepCollector,
    gae_estimator,
    interaction_evaluator,
    multistep_trainer,
    online_logger,
    termination_checker,
)
from ding_like.policy import IMPALAPolicy


def main() -> None:
    cfg = compile_config({"algo": "impala", "env": {"id": "CartPole-v1"}})
    with task.start(ctx=OnlineRLContext()):
        collector_env, evaluator_env = make_envs(cfg)
        policy = IMPALAPolicy(cfg, collector_env.spaces)
        task.use(StepCollector(cfg, policy.collect_mode, collector_env))
        task.use(gae_estimator(cfg, policy.learn_mode))  # with this policy, V-trace
        task.use(multistep_trainer(cfg, policy.learn_mode))
        task.use(interaction_evaluator(cfg, policy.eval_mode, evaluator_env))
        task.use(CkptSaver(cfg, policy))
        task.use(online_logger(cfg))
        task.use(termination_checker(cfg))
        task.run()


if __name__ == "__main__":
    main()
