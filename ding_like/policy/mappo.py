"""Multi-agent PPO (Yu et al., 2022): each agent acts on its own observation, and the critic sees the team's state."""

from typing import ClassVar

from ding_like.policy.ppo import PPOPolicy


class MAPPOPolicy(PPOPolicy):
    """PPO whose critic also reads `env.state()`, or else all the agents' observations."""

    name = config_from = "mappo"
    sees_team_state = True
    config_keys: ClassVar = PPOPolicy.config_keys
    config_by_spaces: ClassVar = {
        **PPOPolicy.config_by_spaces,
        "large images": {"learn": PPOPolicy.config_by_spaces["large images"]["learn"]},
    }
