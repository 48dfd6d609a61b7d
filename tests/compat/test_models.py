import numpy as np
import pytest
import torch
from torch import nn

import ding_like
from ding_like import compat
from ding_like.errors import ConfigError, PipelineError
from tests.compat.support import Counting, compiled, train


@pytest.mark.parametrize(
    ("algo", "model", "layers"),
    [
        (
            "ppo",
            lambda: compat.VAC(
                2, 2, encoder_hidden_size_list=[5, 6], actor_head_hidden_size=6, critic_head_layer_num=0
            ),
            [(5, 2), (6, 5), (6, 6), (2, 6), (1, 6)],
        ),
        ("dqn", lambda: compat.DQN(2, 2, [5, 6]), [(5, 2), (6, 5), (6, 6), (2, 6), (6, 6), (1, 6)]),
        (
            "td3",
            lambda: compat.ContinuousQAC(2, 1, "regression", True, 5, 0, 7),
            [(7, 3), (7, 7), (1, 7), (7, 3), (7, 7), (1, 7), (5, 2), (1, 5)],
        ),
    ],
)
def test_a_template_gets_di_engines_layers(algo, model, layers):
    train(compiled(algo), model=(model := model()))
    assert [tuple(weight.shape) for weight in model.parameters() if weight.dim() == 2] == layers


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"policy.model.obs_shape": 3}, "obs_shape is 3, but the env gives Box"),
        ({"policy.model.action_shape": 3}, r"action_shape is 3, but the env has Discrete\(2\)"),
        ({"policy.model.action_space": "continuous"}, "has continuous actions, but the env has Discrete"),
        ({"policy.action_space": "continuous"}, "action_space is 'continuous', but the env has Discrete"),
        ({"policy.model.norm_type": "LN"}, "VAC does not support norm_type='LN'. Pass an nn.Module"),
        ({"policy.model.activation": nn.ELU()}, "activation is nn.ReLU"),
    ],
)
def test_a_misfit_is_named(changes, message):
    with pytest.raises(ConfigError, match=message):
        train(compiled("ppo", changes))


def test_nothing_of_a_template_is_dropped_in_silence():
    class Changed(compat.VAC):
        def compute_actor(self, obs): ...

    with pytest.raises(ConfigError, match="Changed adds methods to VAC"):
        train(compiled("ppo"), model=Changed(2, 2))
    with pytest.raises(ConfigError, match="checkpoints do not load"):
        compat.VAC(2, 2).load_state_dict({})
    for use in (lambda model: model.apply(print), lambda model: list(model.named_parameters())):
        with pytest.raises(ConfigError, match="gets its layers with StepCollector"):
            use(compat.DQN(2, 2))
    (model := compat.DQN(2, 2)).encoder = nn.Linear(2, 2)
    with pytest.raises(ConfigError, match="a part of its own, encoder"):
        train(compiled("dqn"), model=model)


def test_a_policys_subclass_is_refused():
    class Mine(compat.DQNPolicy):
        def _forward_learn(self, data): ...

    with pytest.raises(PipelineError, match=r"Mine has its own _forward_learn.*ding_like\.policy\.DQNPolicy"):
        Mine(compiled("dqn").policy)


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 3)

    def forward(self, obs, mode=None):
        out = self.layer(obs)
        return {"logit": out[:, :2], **({"value": out[:, 2]} if mode == "compute_actor_critic" else {})}


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_a_scripts_own_module_is_trained_in_place(algo):
    before = (model := Own()).layer.weight.detach().clone()
    train(compiled(algo), model=model)
    assert not model.layer.weight.equal(before)
    loaded, obs = ding_like.load_policy("run", "latest", compat.NativeModel(Own(), algo)), 9 * torch.randn(20, 2)
    assert list(map(loaded.act, obs.numpy())) == model(obs)["logit"].argmax(1).tolist()


def test_an_encoder_gets_observations_as_di_engine_collates_them():
    class Mixed(Counting):
        def observe(self):
            return {"pixels": np.zeros((3, 2), np.uint8), "level": np.ones(1)}

    seen = set()

    class Encoder(nn.Module):
        def forward(self, obs):
            seen.add((obs["pixels"].dtype, obs["level"].dim()))
            return obs["pixels"].flatten(1)

    train(compiled("ppo"), env=Mixed, model=compat.VAC(None, 2, encoder=Encoder()))
    assert seen == {(torch.float32, 1)}


def test_set_pkg_seed_decides_the_first_weights():
    def first_weights(seed):
        cfg, model = compiled("dqn", {"policy.learn.learning_rate": 0}), compat.DQN(2, 2)
        compat.set_pkg_seed(seed)
        train(cfg, model=model, steps=16)
        return next(model.parameters())

    assert first_weights(1).equal(first_weights(1))
    assert not first_weights(1).equal(first_weights(2))
