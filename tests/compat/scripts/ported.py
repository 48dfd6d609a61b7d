"""Pipelines in DI-engine's style. Only the import line is ours."""

import logging

from configs import created, dqn_config, ppo_config, sac_config
from own_envs import PoleEnv, SwingEnv

from ding_like.compat import (
    DQN,
    VAC,
    BaseEnvManagerV2,
    CkptSaver,
    ContextExchanger,
    ContinuousQAC,
    DequeBuffer,
    DQNPolicy,
    ModelExchanger,
    OffPolicyLearner,
    OnlineRLContext,
    PPOPolicy,
    PriorityExperienceReplay,
    SACPolicy,
    StepCollector,
    SubprocessEnvManagerV2,
    compile_config,
    data_pusher,
    ding_init,
    eps_greedy_handler,
    final_ctx_saver,
    gae_estimator,
    interaction_evaluator,
    multistep_trainer,
    nstep_reward_enhancer,
    online_logger,
    set_pkg_seed,
    task,
    termination_checker,
)


def managers(cfg, env, kind=BaseEnvManagerV2):
    counts = cfg.env.collector_env_num, cfg.env.evaluator_env_num
    fns = [[lambda: env(cfg.env) for _ in range(count)] for count in counts]
    return kind(env_fn=fns[0], cfg=cfg.env.manager), BaseEnvManagerV2(env_fn=fns[1], cfg=cfg.env.manager)


def claim_a_role(model):
    if task.router.is_active:
        if task.router.node_id == 0:
            task.add_role(task.role.LEARNER)
        elif task.router.node_id == 1:
            task.add_role(task.role.EVALUATOR)
        else:
            task.add_role(task.role.COLLECTOR)
        task.use(ContextExchanger(skip_n_iter=1))
        task.use(ModelExchanger(model))


def ppo():
    cfg = compile_config(ppo_config, create_cfg=created("pole", "ppo"), auto=True, save_cfg=task.router.node_id == 0)
    ding_init(cfg)
    with task.start(async_mode=False, ctx=OnlineRLContext()):
        collector_env, evaluator_env = managers(cfg, PoleEnv)
        set_pkg_seed(cfg.seed, use_cuda=cfg.policy.cuda)
        model = VAC(**cfg.policy.model)
        policy = PPOPolicy(cfg.policy, model=model)
        claim_a_role(model)
        task.use(interaction_evaluator(cfg, policy.eval_mode, evaluator_env))
        task.use(StepCollector(cfg, policy.collect_mode, collector_env))
        task.use(gae_estimator(cfg, policy.collect_mode))
        task.use(multistep_trainer(policy.learn_mode, log_freq=50))
        task.use(CkptSaver(policy, cfg.exp_name, train_freq=100))
        task.use(online_logger(train_show_freq=3))
        task.run()


def dqn():
    logging.getLogger().setLevel(logging.INFO)
    dqn_config.policy.nstep = 3
    dqn_config.policy.priority = dqn_config.policy.priority_IS_weight = True
    cfg = compile_config(dqn_config, create_cfg=created("pole", "dqn"), auto=True, save_cfg=False)
    with task.start(async_mode=False, ctx=OnlineRLContext()):
        collector_env, evaluator_env = managers(cfg, PoleEnv, SubprocessEnvManagerV2)
        model = DQN(**cfg.policy.model)
        buffer = DequeBuffer(size=cfg.policy.other.replay_buffer.replay_buffer_size)
        buffer.use(PriorityExperienceReplay(buffer, IS_weight=True))
        policy = DQNPolicy(cfg.policy, model=model)
        claim_a_role(model)
        task.use(interaction_evaluator(cfg, policy.eval_mode, evaluator_env))
        task.use(eps_greedy_handler(cfg))
        task.use(StepCollector(cfg, policy.collect_mode, collector_env))
        task.use(nstep_reward_enhancer(cfg))
        task.use(data_pusher(cfg, buffer))
        task.use(OffPolicyLearner(cfg, policy.learn_mode, buffer))
        task.use(CkptSaver(policy, cfg.exp_name, train_freq=1000))
        task.use(final_ctx_saver(cfg.exp_name))
        task.run()


def sac():
    cfg = compile_config(sac_config, create_cfg=created("swing", "sac"), auto=True)
    with task.start(async_mode=False, ctx=OnlineRLContext()):
        collector_env, evaluator_env = managers(cfg, SwingEnv)
        model = ContinuousQAC(**cfg.policy.model)
        buffer = DequeBuffer(size=cfg.policy.other.replay_buffer.replay_buffer_size)
        policy = SACPolicy(cfg.policy, model=model)
        task.use(interaction_evaluator(cfg, policy.eval_mode, evaluator_env))
        task.use(StepCollector(cfg, policy.collect_mode, collector_env, cfg.policy.random_collect_size))
        task.use(data_pusher(cfg, buffer))
        task.use(OffPolicyLearner(cfg, policy.learn_mode, buffer))
        task.use(CkptSaver(policy, cfg.exp_name, train_freq=1000))
        task.use(termination_checker(max_train_iter=10_000))
        task.use(online_logger())
        task.run()
