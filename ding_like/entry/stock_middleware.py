"""The middleware of the stock pipeline that collect, train and evaluate, with those that the config's `use` adds."""

from typing import Any

from ding_like.data import ReplayBuffer
from ding_like.entry.placement import build_named, place_for
from ding_like.envs import EnvBatch
from ding_like.framework import Role, middleware
from ding_like.framework.middleware.for_policy import BY_POLICY
from ding_like.framework.tags import Middleware, Step
from ding_like.policy import Policies, Policy


def learning_middleware(
    cfg: Any, policy: Policy | Policies, collector_env: EnvBatch, evaluator_env: EnvBatch
) -> list[Any]:
    trained: dict[Any, Policy] = policy.trained if isinstance(policy, Policies) else {None: policy}
    stages = [[_bound(name, step) for step in _training(it)] for name, it in trained.items()]
    pipeline = [_bound(name, middleware.eps_greedy_handler(it.cfg)) for name, it in trained.items() if it.needs_eps]
    if isinstance(policy, Policies) and policy.needs_opponents:
        pipeline.append(middleware.opponent_handler(cfg, policy))
    pipeline.append(middleware.StepCollector(cfg, policy.collect_mode, collector_env))
    pipeline += [step for stage in zip(*stages, strict=True) for step in stage]
    pipeline.append(middleware.interaction_evaluator(cfg, policy.eval_mode, evaluator_env))
    envs = {"collector_env": collector_env, "evaluator_env": evaluator_env}
    for entry in cfg.use:
        for name, it in trained.items():
            own = build_named(entry, cfg=it.cfg, spaces=it.spaces, policy=it, **envs)
            step = Step(own)
            is_for_each = step.role == Role.LEARNER and bool((step.reads | step.writes) & BY_POLICY)
            pipeline.insert(place_for(own, pipeline), _bound(name, own) if is_for_each else own)
            if not is_for_each:
                break
    return pipeline


def _training(policy: Policy) -> list[Middleware]:
    cfg, learner = policy.cfg, policy.learn_mode
    if not policy.off_policy:
        return [middleware.gae_estimator(cfg, learner), middleware.multistep_trainer(cfg, learner)]
    buffer = ReplayBuffer(cfg.replay.size)
    return [middleware.data_pusher(cfg, buffer), middleware.OffPolicyLearner(cfg, learner, buffer)]


def _bound(name: str | None, step: Middleware) -> Middleware:
    return step if name is None else middleware.for_policy(name, step)
