"""What a ported script is told of the things that are missing here, or have no effect."""

import logging
import re
import sys
from collections.abc import Iterable

from ding_like.errors import UsageError, suggest
from ding_like.run.options import current_options

logger = logging.getLogger("ding_like")

LOADING = "Use ding_like.load_policy(RUN).act(obs)."
NO_VIDEO = "no video is recorded, unless the env does that itself."
RESUMING = "Go on with a run by `ditask --main MODULE.main --resume --run-dir RUN`."
OTHER_ALGORITHMS = (
    "Use PPO, DQN, QR-DQN, Rainbow, R2D2, SAC, discrete SAC or TD3. A2C and IMPALA are in ding_like.policy, and any "
    "other is one short subclass of ding_like.policy.Policy."
)
OWN_NETWORK = "Pass an nn.Module of your own as VAC(encoder=...), or as the model of PPOPolicy or DQNPolicy."

_INSTEAD = {
    r"BaseEnvManager|EnvSupervisor|ChildType|\w+EnvManager(V2)?": "Use BaseEnvManagerV2 or SubprocessEnvManagerV2.",
    r"\w*Policy(Factory)?|create_policy|POLICY_REGISTRY": OTHER_ALGORITHMS,
    r"serial_pipeline\w+": "Use serial_pipeline or serial_pipeline_onpolicy.",
    r"eval|\w*SerialEvaluator": f"In a pipeline use interaction_evaluator. After it: {LOADING}",
    r"\w+Collector|inferencer|rolloutor": "Use StepCollector.",
    r"trainer|\w+_data_fetcher|\w+Learner": "Use OffPolicyLearner or multistep_trainer.",
    r"\w*Buffer\w*|use_time_check|staleness_check": "Use DequeBuffer, with or without PriorityExperienceReplay.",
    r"\w*_logger|DistributedWriter": "Use online_logger(). The native one takes sinks, such as Weights & Biases.",
    r"\w+Wrapper|\w+_wrapper": "Use those of gymnasium.wrappers.",
    "QAC": "Use ContinuousQAC or DiscreteQAC.",
    r"\w+Head|\w+Encoder|\w*(DQN|QAC|VAC|DRQN)|MLP|model_wrap|MODEL_REGISTRY": OWN_NETWORK,
    r"\w+RewardModel|reward_estimator|her_\w+": "Change ctx.trajectories in a middleware, as example/rnd.py does.",
    r"DDPContext|DistContext|ddp_\w+|get_rank|get_world_size": "Use `ditask --roles 'learner*2,evaluator,collector'`.",
    r"epoch_timer|EasyTimer": "Use StepTimer, or `ditask --profile`.",
    r"to_tensor|to_device": "Use torch.as_tensor and Tensor.to.",
}


class UnsupportedName(UsageError, ImportError):
    pass


def unsupported_name(name: str, known: Iterable[str]) -> UnsupportedName:
    advice = next((f" {text}" for pattern, text in _INSTEAD.items() if re.fullmatch(pattern, name)), None)
    fallback = " If the script does not use it, drop the import. docs/porting.md lists what there is."
    return UnsupportedName(f"ding_like.compat has no {name}.{advice or suggest(name, known, 0.8) or fallback}")


def notice(what: str, reason: str) -> None:
    _warn(f"{what} has no effect here: {reason}")


def notice_difference(what: str, how: str) -> None:
    """Warn that `what` works, but not by DI-engine's formula."""
    _warn(f"{what} differs from DI-engine's: {how}")


def _warn(text: str) -> None:
    """Every node runs the script, but only one logs the warning."""
    if current_options().speaks:
        logger.warning(text)


def say(text: str) -> None:
    """Log at INFO, or print if there is no handler: DI-engine's scripts set the level but add no handler."""
    if logger.isEnabledFor(logging.INFO):
        logger.info(text) if logger.hasHandlers() else print(text, file=sys.stderr)
