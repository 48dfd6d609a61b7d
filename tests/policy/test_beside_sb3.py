"""Stable-Baselines3 and ding_like train on one fixed batch from the same weights."""

import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples, RolloutBufferSamples

from tests.pipelines import build_policy
from tests.support import short

ROWS = 32


def pair(algo, env, learn=None, model=None, **theirs):
    plain = {"dueling": False} if algo == "dqn" else {}
    config = short(algo, env={"id": env}, model=plain | (model or {}), learn={"learning_rate": 1e-2})
    ours = build_policy(config | {"learn": config["learn"] | (learn or {})})
    shape = {"net_arch": [32, 32]}
    agent = getattr(sb3, algo.upper())("MlpPolicy", env, 1e-2, policy_kwargs=shape, device="cpu", seed=0, **theirs)
    agent.set_logger(Logger(None, []))
    torch.manual_seed(1)
    size, actions = ours.spaces.observation.shape[0], ours.spaces.choices
    batch = {name: torch.randn(ROWS, size) for name in ("obs", "next_obs")}
    batch |= {name: torch.randn(ROWS) for name in ("reward", "adv", "ret")}
    batch |= {"logp": torch.rand(ROWS) - 1.2, "terminated": torch.rand(ROWS) < 0.3}
    batch["action"] = torch.randint(*actions, (ROWS,)) if actions else torch.rand(ROWS, 1) * 2 - 1
    return ours, agent, batch


def of(*modules):
    return [parameter for module in modules for parameter in module.parameters()]


def copy(own, theirs):
    for target, source in zip(own, theirs, strict=True):
        target.data.copy_(source)


def replaying(agent, batch):
    columns = batch["obs"], batch["action"].view(ROWS, 1), batch["next_obs"], batch["terminated"][:, None].float()
    agent.replay_buffer.sample = lambda *args, **kwargs: ReplayBufferSamples(*columns, batch["reward"][:, None])


def agree(measured, agent, **names):
    for own, theirs in names.items():
        assert measured[own].item() == pytest.approx(agent.logger.name_to_value[f"train/{theirs}"], rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize("algo", ["ppo", "a2c", "impala"])
def test_the_on_policy_losses(algo, env):
    """It has no IMPALA, whose loss is that of A2C once V-trace has given the advantages."""
    learn = {"entropy_weight": 0.1} | ({"clip_ratio": 0.2, "max_kl": None} if algo == "ppo" else {})
    ours, agent, batch = pair(algo.replace("impala", "a2c"), env, learn, ent_coef=0.1)
    if algo == "impala":
        ours = build_policy(short(algo, env={"id": env}, learn=learn))
    net, model, agent.n_epochs = agent.policy, ours.model, 1
    net.action_net.weight.data *= 50
    theirs = of(net.mlp_extractor.policy_net, net.mlp_extractor.value_net, net.action_net, net.value_net)
    copy(of(model.encoder, model.critic_encoder, model.actor, model.critic), theirs)
    columns = batch["obs"], batch["action"].view(ROWS, 1), batch["ret"], batch["logp"], batch["adv"], batch["ret"]
    agent.rollout_buffer.get = lambda *args, **kwargs: [RolloutBufferSamples(*columns)]
    agent.train()
    measured = ours.learn_mode.update([batch], 0)
    policy_loss = "policy_gradient_loss" if algo == "ppo" else "policy_loss"
    measured["entropy"] = -measured["entropy"]
    agree(measured, agent, policy_loss=policy_loss, value_loss="value_loss", entropy="entropy_loss")
    # Both have clipped their gradient in place.
    gradient = torch.cat(
        [it.grad.ravel() for it in [*[getattr(net, "log_std", None)] * (env != "CartPole-v1"), *theirs]]
    )
    torch.testing.assert_close(ours.learn_mode._steps[0]._grad, gradient, atol=1e-5, rtol=1e-3)


def test_dqn():
    ours, agent, batch = pair("dqn", "CartPole-v1", {"double_q": False}, buffer_size=1)
    copy(of(ours.model), of(agent.q_net))
    replaying(agent, batch)
    for _ in range(5):
        agent.train(1)
        agree(ours.learn_mode.update([batch], 0), agent, loss="loss")
    torch.testing.assert_close(of(ours.model), of(agent.q_net), atol=1e-4, rtol=0)


def test_sac_with_its_temperature_and_targets(monkeypatch):
    ours, agent, batch = pair("sac", "Pendulum-v1", {"tau": 0.3}, tau=0.3, buffer_size=1)

    def theirs():
        heads = [torch.cat(both) for both in zip(of(agent.actor.mu), of(agent.actor.log_std), strict=True)]
        return [*of(agent.critic, agent.actor.latent_pi), *heads]

    copy(of(ours.model), theirs())
    replaying(agent, batch)
    noise = torch.randn(ROWS, 1)
    monkeypatch.setattr(torch, "randn_like", lambda like: noise)
    monkeypatch.setattr(torch.distributions.normal, "_standard_normal", lambda *args, **kwargs: noise)
    for _ in range(5):
        agent.train(1)
        measured = ours.learn_mode.update([batch], 0)
        agree(measured, agent, loss="critic_loss", policy_loss="actor_loss", temperature="ent_coef")
    torch.testing.assert_close(of(ours.model), theirs(), atol=1e-3, rtol=0)


def test_td3_with_its_delay_and_targets():
    ours, agent, batch = pair("td3", "Pendulum-v1", {"tau": 0.3, "discount": 0.99}, tau=0.3, buffer_size=1)
    copy(of(ours.model), of(agent.critic, agent.actor))
    replaying(agent, batch)
    agent._n_updates = 1  # its actor's first step would be on the second minibatch
    for step in range(5):
        torch.manual_seed(step)
        agent.train(1)
        torch.manual_seed(step)
        agree(ours.learn_mode.update([batch], 0), agent, loss="critic_loss", actor_loss="actor_loss")
    torch.testing.assert_close(of(ours.model), of(agent.critic, agent.actor), atol=1e-4, rtol=0)
