"""A workload as sb3-contrib or SBX runs it, for peers.py. Both have the interface of Stable-Baselines3."""

import sys
import time
from importlib import import_module

from harness import serve
from workloads import WORKLOADS, their_envs

CLASSES = {"ppo": "PPO", "dqn": "DQN", "sac": "SAC", "qrdqn": "QRDQN", "tqc": "TQC", "crossq": "CrossQ"}


def run(name, untimed, timed, package):
    import torch

    torch.set_num_threads(1)
    agent = agent_for(WORKLOADS[name], package)
    updates, parameters = (jax_updates, jax_parameters) if package == "sbx" else (torch_updates, torch_parameters)
    agent.learn(untimed)
    if hasattr(agent, "vf"):  # SBX's PPO would compile this when an episode first reaches its time limit
        agent.vf.apply(agent.policy.vf_state.params, agent._last_obs[:1]).flatten()
    compilations = watch_jax() if package == "sbx" else []
    steps_before, updates_before, start = agent.num_timesteps, updates(agent), time.perf_counter()
    agent.learn(timed, reset_num_timesteps=False)
    made = updates(agent) - updates_before  # reading the count waits for JAX to finish
    seconds = time.perf_counter() - start
    if compilations:
        sys.exit(f"{name}: SBX compiled for {sum(compilations):.2f} s while the clock ran")
    steps = agent.num_timesteps - steps_before
    return {"seconds": seconds, "env_steps": steps, "updates": made, "parameters": parameters(agent)}


def agent_for(workload, package):
    algo, learn = workload["algo"], workload["learn"]
    steps = workload["collect"]["n_sample"] // workload["env"]["num"]
    settings = {"batch_size": learn["batch_size"], "learning_rate": learn["learning_rate"], "seed": 0, "device": "cpu"}
    if algo == "ppo":
        settings |= {
            "n_steps": steps,
            "n_epochs": learn["epochs"],
            "gamma": learn["discount"],
            "gae_lambda": learn["gae_lambda"],
            "clip_range": learn["clip_ratio"],
            "ent_coef": learn["entropy_weight"],
        }
    else:
        settings |= {
            "train_freq": steps,
            "gradient_steps": learn["updates"],
            "buffer_size": workload["replay"]["size"],
            "learning_starts": workload["replay"]["warmup"] - 1,  # it starts above this number, and we start at ours
        }
    if "target_update" in learn:
        settings["target_update_interval"] = learn["target_update"]
    kind, policy = ("RecurrentPPO", "MlpLstmPolicy") if "rnn" in workload["model"] else (CLASSES[algo], "MlpPolicy")
    build = getattr(import_module(package), kind)
    return build(policy, their_envs(workload["env"]), policy_kwargs=network_for(workload["model"]), **settings)


def network_for(model):
    if "rnn" in model:
        return recurrent_network(model["hidden"], model["rnn_size"])
    if "critic_width" in model:
        return {"net_arch": {"pi": model["hidden"], "qf": [model["critic_width"]] * 2}}
    return {"net_arch": model["hidden"], **({"n_quantiles": model["quantiles"]} if "quantiles" in model else {})}


def recurrent_network(hidden, rnn_size):
    """`net_arch` would come after the LSTM. Our layers come before it, where a features extractor does."""
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, create_mlp
    from torch import nn

    class Encoder(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, hidden[-1])
            self.layers = nn.Sequential(*create_mlp(space.shape[0], 0, hidden, nn.Tanh))

        def forward(self, obs):
            return self.layers(obs)

    return {
        "features_extractor_class": Encoder,
        "share_features_extractor": False,
        "lstm_hidden_size": rnn_size,
        "enable_critic_lstm": True,
        "net_arch": [],
    }


def torch_updates(agent):
    optimizer = getattr(agent, "critic", agent.policy).optimizer
    return int(next(iter(optimizer.state.values()))["step"])


def torch_parameters(agent):
    return sum(it.numel() for name, it in agent.policy.named_parameters() if "target" not in name)


def jax_states(agent):
    """The critic's comes first, since an actor may skip updates."""
    names = ("qf_state", "qf1_state", "qf2_state", "vf_state", "actor_state")
    return [getattr(agent.policy, name) for name in names if hasattr(agent.policy, name)]


def jax_updates(agent):
    return int(jax_states(agent)[0].step)


def jax_parameters(agent):
    import jax

    return sum(leaf.size for state in jax_states(agent) for leaf in jax.tree.leaves(state.params))


def watch_jax():
    """A list that gets the seconds of each compilation from now on."""
    import jax.monitoring

    compilations = []

    def note(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            compilations.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(note)
    return compilations


if __name__ == "__main__":
    serve(globals())
