"""A recurrent model learns from replay, whoever has written the model or the algorithm."""

import pytest
import torch
from torch import nn

import ding_like
from ding_like.errors import ConfigError
from ding_like.framework import Parallel
from ding_like.framework import middleware as stock
from tests.pipelines import build_policy, train, weights_of
from tests.support import short


@pytest.mark.slow
@pytest.mark.parametrize(("rnn", "burn_in"), [("lstm", 0), ("gru", 3), ("lstm", 9)])
def test_the_learner_gets_the_values_that_the_collector_had(rnn, burn_in):
    def edit(steps, policy):
        explore, seen = policy.explore, {}

        def keeping(out, noise, **kwargs):
            return explore(out, noise, **kwargs) | {"q": out["q"]}

        def compare(ctx):
            learner = next(it for it in steps if isinstance(it, stock.OffPolicyLearner))
            for batch in learner.batches(ctx) or ():
                torch.testing.assert_close(policy.forward(batch)["q"], batch["q"])
                seen.update(zip(map(tuple, batch["obs"].tolist()), batch["q"], strict=True))
                for obs, q in zip(batch["next_obs"].tolist(), policy.forward(batch, "next_")["q"], strict=True):
                    if tuple(obs) in seen:
                        torch.testing.assert_close(q, seen[tuple(obs)])
                        compared.append(obs)

        policy.explore = keeping
        steps.append(compare)

    learn, replay = {"learning_rate": 0, "sequence_length": 4, "batch_size": 32}, {"nstep": 2, "size": 200}
    model, compared = {"rnn": rnn, "scale_inputs": False}, []
    train(short("dqn", model=model, learn=learn, replay={**replay, "burn_in": burn_in}), edit)
    assert len(compared) > 100


def test_a_loss_changes_the_observations_in_the_sequence_or_is_told_so():
    def weights(change):
        def edit(steps, policy):
            def loss(batch, progress, inherited=policy.loss):
                policy.forward(batch)
                change(batch)
                return inherited(batch, progress)

            policy.loss = loss

        return train(short("dqn", max_env_step=128, model={"rnn": "gru"}), edit)["weights_sha256"]

    assert weights(lambda it: it["sequence"].update(obs=it["sequence"]["obs"] * 2)) != weights(lambda it: None)
    with pytest.raises(ConfigError, match=r"replaced batch\['obs'\]"):
        weights(lambda batch: batch.update(obs=batch["obs"] * 2))


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(3, 8), nn.Linear(9, 2)

    def forward(self, remembered, action):
        return self.head(torch.cat([remembered, action], -1)).unbind(-1)


class Remembering(nn.Module):
    """The actor reads the critic's memory."""

    def __init__(self, for_critic="critic_input"):
        super().__init__()
        self.critic, self.actor, self.log_std = Critic(), nn.Linear(8, 1), nn.Parameter(torch.zeros(1))
        self.for_critic = for_critic

    def initial_state(self, n):
        return self.log_std.new_zeros(n, 8)

    def forward(self, obs, state, first):
        states = [state := self.critic.cell(it, state * ~new[:, None]) for it, new in zip(obs, first, strict=True)]
        features = torch.stack(states)
        return {"mean": self.actor(features), "log_std": self.log_std, self.for_critic: features}, state


def test_a_users_recurrent_actor_and_critic_train():
    after = weights_of(train(short("sac", max_env_step=192), model=Remembering))
    torch.manual_seed(0)
    assert not [name for name, it in Remembering().state_dict().items() if it.equal(torch.from_numpy(after[name]))]
    with pytest.raises(ConfigError, match="return `critic_input`"):
        build_policy(short("sac"), model=Remembering("features"))


def test_a_users_algorithm_gets_a_memory_and_its_defaults():
    config = short("dqn", max_env_step=192, model={"rnn": "gru"}) | {"algo": "ding_like.example.c51:C51"}
    summary = ding_like.train(config)
    learn = ding_like.load_policy(summary["run_dir"]).config.learn
    assert (learn.batch_size, learn.sequence_length) == (256, 16)
    assert "network.encoder.core.cell.weight_hh" in weights_of(summary)


@pytest.mark.slow
def test_two_learners_share_the_sequences():
    config = short("qrdqn", max_env_step=256, model={"rnn": "gru"}, replay={"prioritized": True})
    config["learn"] |= {"sequence_length": 4, "batch_size": 20}
    shared = weights_of(Parallel.runner(2, roles="learner+collector+evaluator,learner")(train, config)[0])
    for name, weight in weights_of(train(config)).items():
        assert shared[name] == pytest.approx(weight, abs=1e-4), name
