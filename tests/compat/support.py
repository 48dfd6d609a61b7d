"""Short runs in DI-engine's spelling, on an env that notes what it is given."""

from pathlib import Path

import numpy as np
import yaml
from gymnasium.spaces import Box, Discrete

from ding_like import compat
from ding_like.config.layers import merged
from ding_like.values.tree import nested

POLICIES = {
    "ppo": "PPOPolicy",
    "dqn": "DQNPolicy",
    "qrdqn": "QRDQNPolicy",
    "rainbow": "RainbowDQNPolicy",
    "r2d2": "R2D2Policy",
    "sac": "SACPolicy",
    "discrete_sac": "DiscreteSACPolicy",
    "td3": "TD3Policy",
}
SHORT_SEQUENCES = {
    "policy": {
        "burnin_step": 1,
        "learn_unroll_len": 3,
        "nstep": 1,
        "learn": {"value_rescale": False},
        "collect": {"n_sample": 4},
    }
}


class Counting(compat.BaseEnv):
    """Episodes of four steps that pay 1 each, with a score of 40."""

    def __init__(self, cfg=None, continuous=False, notes=None, last_info=None):
        self.observation_space = Box(0, 9, (2,))
        self.action_space = Box(-5, 5, (1,)) if continuous or (cfg and cfg.get("continuous")) else Discrete(2)
        self.notes = {"seeds": [], "actions": []} if notes is None else notes
        self.last_info = {"eval_episode_return": 40} if last_info is None else last_info

    def seed(self, seed, dynamic_seed=True):
        self.notes["seeds"].append(seed)

    def reset(self):
        self.steps = 0
        return self.observe()

    def step(self, action):
        self.steps += 1
        self.notes["actions"].append(action)
        done = self.steps == 4
        return compat.BaseEnvTimestep(self.observe(), np.ones(1, np.float32), done, self.last_info if done else {})

    def observe(self):
        return np.full(2, self.steps, np.float32)


def configs(algo, changes=()):
    """`changes` has dotted keys."""
    is_continuous = algo in ("sac", "td3")
    main = {
        "exp_name": "run",
        "env": {"collector_env_num": 2, "evaluator_env_num": 2, "n_evaluator_episode": 2, "continuous": is_continuous},
        "policy": {
            "model": {"obs_shape": 2, "action_shape": 1 if is_continuous else 2},
            "learn": {"batch_size": 8, **({"epoch_per_collect": 2} if algo == "ppo" else {"update_per_collect": 2})},
            "collect": {"n_sample": 16},
            **({"random_collect_size": 16} if is_continuous or algo == "discrete_sac" else {}),
        },
    }
    main = merged(main, SHORT_SEQUENCES if algo == "r2d2" else {})
    return merged(main, nested(dict(changes))), {"env_manager": {"type": "base"}, "policy": {"type": algo}}


def compiled(algo, changes=()):
    main, create = configs(algo, changes)
    return compat.compile_config(main, create_cfg=create, auto=True)


def train(cfg, env=None, model=None, extra=(), buffer=None, collector_env=None, steps=64):
    """Gives the native config as the run has stored it."""
    algo, env = cfg.policy.type, env or (lambda: Counting(cfg.env))
    with compat.task.start(ctx=compat.OnlineRLContext()):
        use, policy = compat.task.use, getattr(compat, POLICIES[algo])(cfg.policy, model=model)
        collector_env = collector_env or compat.BaseEnvManagerV2([env] * 2, cfg.env.manager)
        use(compat.interaction_evaluator(cfg, policy.eval_mode, compat.BaseEnvManagerV2([env] * 2)))
        if algo not in ("ppo", "sac", "td3"):
            use(compat.eps_greedy_handler(cfg))
        use(compat.StepCollector(cfg, policy.collect_mode, collector_env, cfg.policy.random_collect_size))
        if algo == "ppo":
            use(compat.gae_estimator(cfg, policy.collect_mode)).use(compat.multistep_trainer(policy.learn_mode))
        else:
            buffer = compat.DequeBuffer(1000) if buffer is None else buffer
            use(compat.data_pusher(cfg, buffer, group_by_env=algo == "r2d2"))
            use(compat.OffPolicyLearner(cfg, policy.learn_mode, buffer))
        for middleware in extra:
            use(middleware)
        use(compat.CkptSaver(policy, cfg.exp_name))
        use(compat.termination_checker(max_env_step=steps) if steps else compat.task.void())
        summary = compat.task.run()
    return yaml.safe_load(Path(summary["run_dir"], "config.yaml").read_text())
