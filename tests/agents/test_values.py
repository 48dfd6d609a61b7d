"""Games whose values and best play are known by hand."""

import numpy as np
import pytest
import torch

import ding_like
from tests.agents import games

FALLING = {"start": 2e-2, "end": 0}
NEVER = {"every": None}
SETTINGS = {
    "ppo": {"collect": {"n_sample": 24}, "learn": {"epochs": 4, "batch_size": None, "max_grad_norm": None}},
    "dqn": {"collect": {"n_sample": 24}, "learn": {"updates": 6, "target_update": 48}, "replay": {"nstep": 2}},
}


@pytest.mark.slow
@pytest.mark.parametrize("algo", SETTINGS)
@pytest.mark.parametrize(("is_cut", "wanted"), [(False, [3, 4, 6, 8]), (True, [4, 6, 8, 12])])
def test_a_waiting_agent_gets_its_rewards_and_bootstraps_from_its_own_last_observation(algo, is_cut, wanted):
    """Each rollout has three moves of each env, so transitions stay open across rollouts."""
    settings = SETTINGS[algo] | {"learn": SETTINGS[algo]["learn"] | {"discount": 0.5, "learning_rate": FALLING}}
    config = games.config(algo, "Relay", max_env_step=3000, env={"kwargs": {"is_cut": is_cut}}, eval=NEVER, **settings)
    model = ding_like.load_policy(ding_like.train(config)["run_dir"], "latest")._actor.actors["shared"].model
    out = model({"observation": torch.tensor([0, 1, 0, 1]), "agent_index": torch.tensor([0, 0, 1, 1])})
    values = out["value"] if algo == "ppo" else out["q"].amax(1)
    assert values.tolist() == pytest.approx(wanted, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(("mixer", "wanted"), [("qmix", 8), ("sum", 7)])
def test_qmix_finds_what_a_sum_cannot(mixer, wanted):
    changes = {
        "collect": {"eps": {"end": 1.0}},
        "learn": {"updates": 16, "learning_rate": 3e-3},
        "replay": {"nstep": 1},
        "model": {"mixer": mixer},
    }
    summary = ding_like.train(games.config("qmix", "TwoSteps", max_env_step=3000, eval=NEVER, **changes))
    assert 2 * summary["eval_return"] == wanted


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["mappo", "qmix", "dqn"])
def test_each_agent_remembers_its_own_sign(algo):
    learn = {
        "learning_rate": 3e-3,
        "sequence_length": 4,
        "batch_size": 64,
        **({} if algo == "mappo" else {"updates": 8}),
    }
    config = games.config(algo, "Signal", max_env_step=8000, model={"rnn": "gru"}, learn=learn, eval=NEVER)
    summary = ding_like.train(config | {"eval": {"every": None, "episodes": 20}})
    assert summary["eval_return"] == 1
    policy = ding_like.load_policy(summary["run_dir"])
    for signs in np.ndindex(2, 2):
        policy.reset()
        chosen = [[policy.act(obs[agent], agent=agent) for agent in (0, 1)] for obs in (signs, (2, 2), (2, 2))]
        assert tuple(chosen[-1]) == signs
