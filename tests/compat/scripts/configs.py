from easydict import EasyDict


def created(env, policy):
    return EasyDict(
        env={"type": env, "import_names": ["own_envs"]}, env_manager={"type": "base"}, policy={"type": policy}
    )


ENVS = {"collector_env_num": 8, "evaluator_env_num": 5, "n_evaluator_episode": 5, "stop_value": 195}

ppo_config = EasyDict(
    exp_name="pole_ppo",
    env=ENVS,
    policy={
        "cuda": False,
        "action_space": "discrete",
        "model": {"obs_shape": 4, "action_shape": 2, "action_space": "discrete", "encoder_hidden_size_list": [64, 64]},
        "learn": {"epoch_per_collect": 4, "batch_size": 64, "learning_rate": 1e-3, "entropy_weight": 0.01},
        "collect": {"n_sample": 256, "unroll_len": 1, "discount_factor": 0.95, "gae_lambda": 0.95},
        "eval": {"evaluator": {"eval_freq": 48}},
    },
)
dqn_config = EasyDict(
    exp_name="pole_dqn",
    env={**ENVS, "replay_path": "pole_dqn/video"},
    policy={
        "model": {"obs_shape": 4, "action_shape": 2, "encoder_hidden_size_list": [128, 64], "dueling": True},
        "nstep": 1,
        "discount_factor": 0.97,
        "learn": {"update_per_collect": 10, "batch_size": 64, "learning_rate": 1e-3},
        "collect": {"n_sample": 16},
        "eval": {"evaluator": {"eval_freq": 100}},
        "other": {
            "eps": {"type": "exp", "start": 0.95, "end": 0.1, "decay": 10_000},
            "replay_buffer": {"replay_buffer_size": 2e4},
        },
    },
)
sac_config = EasyDict(
    exp_name="swing_sac",
    env={**ENVS, "act_scale": True, "stop_value": -250},
    policy={
        "random_collect_size": 800,
        "model": {"obs_shape": 3, "action_shape": 1, "twin_critic": True, "action_space": "reparameterization"},
        "learn": {
            "update_per_collect": 8,
            "batch_size": 128,
            "learning_rate_q": 1e-3,
            "learning_rate_policy": 1e-3,
            "learning_rate_alpha": 3e-4,
            "target_theta": 0.01,
            "ignore_done": True,
        },
        "collect": {"n_sample": 16},
        "eval": {"evaluator": {"eval_freq": 400}},
        "other": {"replay_buffer": {"replay_buffer_size": 100_000}},
    },
)
