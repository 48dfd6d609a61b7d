"""The middleware of the stock pipeline that collect, train and evaluate, with those that the config's `use` adds."""

from typing import Any

from ding_like.data import Dataset, ReplayBuffer
from ding_like.entry.placement import build_named, place_for
from ding_like.envs import make_envs
from ding_like.errors import ConfigError
from ding_like.framework import Role, middleware
from ding_like.framework.middleware.for_policy import BY_POLICY
from ding_like.framework.tags import Middleware, Step
from ding_like.learning.policy import policy_class
from ding_like.policy import Policies, Policy


def learning_middleware(cfg: Any, data: Dataset | None) -> tuple[Policy | Policies, list[Any]]:
    """The policy, and the middleware. Under `max_train_iter` there is no collector, and an env is optional."""
    is_offline = cfg.max_train_iter is not None
    data = Dataset(cfg.data) if data is None and cfg.data else data
    if is_offline and data is None:
        raise ConfigError(
            f"with max_train_iter, {cfg.algo} learns from recorded episodes alone. Name them with --data."
        )
    collector_env, evaluator_env = make_envs(cfg)
    spaces = data.spaces if data and is_offline and not cfg.env.id else collector_env.spaces
    policy = Policies(cfg, spaces) if spaces.agents else policy_class(cfg.algo)(cfg, spaces)
    trained: dict[Any, Policy] = policy.trained if isinstance(policy, Policies) else {None: policy}
    for each in trained.values() if data else ():
        each.check_takes_data("data")
    pipeline: list[Any] = []
    if data and is_offline:
        pipeline.append(middleware.OfflineLearner(cfg, trained[None].learn_mode, data, holds_out=not cfg.env.id))
    else:
        pipeline += [
            _bound(name, middleware.eps_greedy_handler(it.cfg)) for name, it in trained.items() if it.needs_eps
        ]
        if isinstance(policy, Policies) and policy.needs_opponents:
            pipeline.append(middleware.opponent_handler(cfg, policy))
        pipeline.append(middleware.StepCollector(cfg, policy.collect_mode, collector_env))
        stages = [[_bound(name, step) for step in _training(it, data)] for name, it in trained.items()]
        pipeline += [step for stage in zip(*stages, strict=True) for step in stage]
    if cfg.env.id:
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
    return policy, pipeline


def _training(policy: Policy, data: Dataset | None) -> list[Middleware]:
    cfg, learner = policy.cfg, policy.learn_mode
    if not policy.off_policy:
        return [middleware.gae_estimator(cfg, learner), middleware.multistep_trainer(cfg, learner)]
    buffer = ReplayBuffer(cfg.replay.size)
    return [middleware.data_pusher(cfg, buffer), middleware.OffPolicyLearner(cfg, learner, buffer, data=data)]


def _bound(name: str | None, step: Middleware) -> Middleware:
    return step if name is None else middleware.for_policy(name, step)
