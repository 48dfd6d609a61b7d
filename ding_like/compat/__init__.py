"""DI-engine 0.5.3's API over the native parts. To port a script, import its `ding` names from here."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ding_like.compat.notices import unsupported_name

if TYPE_CHECKING:
    from ding_like.compat.adapter import native_env
    from ding_like.compat.buffers import DequeBuffer, PriorityExperienceReplay
    from ding_like.compat.config import compile_config, read_config
    from ding_like.compat.envs import (
        ENV_REGISTRY,
        BaseEnv,
        BaseEnvTimestep,
        DingEnvWrapper,
        EvalEpisodeReturnWrapper,
        get_vec_env_setting,
    )
    from ding_like.compat.helpers import affine_transform, set_pkg_seed, to_list, to_ndarray, ttorch_collate
    from ding_like.compat.managers import BaseEnvManagerV2, SubprocessEnvManagerV2, create_env_manager
    from ding_like.compat.middleware import (
        CkptSaver,
        OffPolicyLearner,
        StepCollector,
        data_pusher,
        eps_greedy_handler,
        final_ctx_saver,
        gae_estimator,
        interaction_evaluator,
        multistep_trainer,
        online_logger,
        termination_checker,
    )
    from ding_like.compat.models import DQN, DRQN, QRDQN, VAC, ContinuousQAC, DiscreteQAC, RainbowDQN
    from ding_like.compat.own_modules import NativeModel
    from ding_like.compat.pipelines import serial_pipeline, serial_pipeline_onpolicy
    from ding_like.compat.policies import (
        DiscreteSACPolicy,
        DQNPolicy,
        PPOPolicy,
        QRDQNPolicy,
        R2D2Policy,
        RainbowDQNPolicy,
        SACPolicy,
        TD3Policy,
    )
    from ding_like.compat.timer import StepTimer
    from ding_like.compat.unneeded import (
        ContextExchanger,
        FileModelLoader,
        FileStorageLoader,
        ModelExchanger,
        ding_init,
        nstep_reward_enhancer,
    )
    from ding_like.framework import Context, OfflineRLContext, OnlineRLContext, Parallel, Role, task

_NAMES = {
    ".adapter": "native_env",
    ".buffers": "DequeBuffer PriorityExperienceReplay",
    ".config": "compile_config read_config",
    ".envs": "ENV_REGISTRY BaseEnv BaseEnvTimestep DingEnvWrapper EvalEpisodeReturnWrapper get_vec_env_setting",
    ".helpers": "affine_transform set_pkg_seed to_list to_ndarray ttorch_collate",
    ".managers": "BaseEnvManagerV2 SubprocessEnvManagerV2 create_env_manager",
    ".middleware": "CkptSaver OffPolicyLearner StepCollector data_pusher eps_greedy_handler final_ctx_saver "
    "gae_estimator interaction_evaluator multistep_trainer online_logger termination_checker",
    ".models": "DQN DRQN QRDQN VAC ContinuousQAC DiscreteQAC RainbowDQN",
    ".own_modules": "NativeModel",
    ".pipelines": "serial_pipeline serial_pipeline_onpolicy",
    ".policies": "DiscreteSACPolicy DQNPolicy PPOPolicy QRDQNPolicy R2D2Policy RainbowDQNPolicy SACPolicy TD3Policy",
    ".timer": "StepTimer",
    ".unneeded": "ContextExchanger FileModelLoader FileStorageLoader ModelExchanger ding_init nstep_reward_enhancer",
    "..framework": "Context OfflineRLContext OnlineRLContext Parallel Role task",
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names.split()}

__all__ = [
    "DQN",
    "DRQN",
    "ENV_REGISTRY",
    "QRDQN",
    "VAC",
    "BaseEnv",
    "BaseEnvManagerV2",
    "BaseEnvTimestep",
    "CkptSaver",
    "Context",
    "ContextExchanger",
    "ContinuousQAC",
    "DQNPolicy",
    "DequeBuffer",
    "DingEnvWrapper",
    "DiscreteQAC",
    "DiscreteSACPolicy",
    "EvalEpisodeReturnWrapper",
    "FileModelLoader",
    "FileStorageLoader",
    "ModelExchanger",
    "NativeModel",
    "OffPolicyLearner",
    "OfflineRLContext",
    "OnlineRLContext",
    "PPOPolicy",
    "Parallel",
    "PriorityExperienceReplay",
    "QRDQNPolicy",
    "R2D2Policy",
    "RainbowDQN",
    "RainbowDQNPolicy",
    "Role",
    "SACPolicy",
    "StepCollector",
    "StepTimer",
    "SubprocessEnvManagerV2",
    "TD3Policy",
    "affine_transform",
    "compile_config",
    "create_env_manager",
    "data_pusher",
    "ding_init",
    "eps_greedy_handler",
    "final_ctx_saver",
    "gae_estimator",
    "get_vec_env_setting",
    "interaction_evaluator",
    "multistep_trainer",
    "native_env",
    "nstep_reward_enhancer",
    "online_logger",
    "read_config",
    "serial_pipeline",
    "serial_pipeline_onpolicy",
    "set_pkg_seed",
    "task",
    "termination_checker",
    "to_list",
    "to_ndarray",
    "ttorch_collate",
]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that an env worker which imports BaseEnv does not import torch.
    if name in _HOMES:
        return getattr(import_module(_HOMES[name], __name__), name)
    refusal = unsupported_name(name, __all__)
    # An import statement would drop an AttributeError's text, and any other look-up needs that type.
    raise refusal if sys._getframe(1).f_code.co_name == "_handle_fromlist" else AttributeError(str(refusal))
