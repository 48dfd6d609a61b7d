import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from torch import nn

import ding_like
from ding_like import compat
from ding_like.entry import evaluation
from ding_like.entry.loading import load_named
from ding_like.errors import ConfigError, PipelineError
from tests.compat.support import Counting, compiled, train
from tests.support import ditask


@pytest.mark.slow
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
        ("qrdqn", lambda: compat.QRDQN(2, 2, [5, 6], num_quantiles=4), [(5, 2), (6, 5), (6, 6), (8, 6)]),
        (
            "discrete_sac",
            lambda: compat.DiscreteQAC(2, 2, True, 5, 0, 7, 0),
            [(7, 2), (2, 7), (7, 2), (2, 7), (5, 2), (2, 5)],
        ),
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
    (model := compat.DQN(2, 2)).add_module("encoder", nn.Linear(2, 2))
    with pytest.raises(ConfigError, match="a part of its own, encoder"):
        train(compiled("dqn"), model=model)
    compat.DQNPolicy(compiled("dqn").policy, model := compat.DQN(2, 2))
    with pytest.raises(ConfigError, match="a part of its own, head"):
        model.head = nn.Linear(2, 2)


def test_rainbows_atoms_are_those_of_its_config():
    with pytest.raises(ConfigError, match=r"policy\.model\.v_max is 50, but the RainbowDQN has 10"):
        compat.RainbowDQNPolicy(compiled("rainbow", {"policy.model.v_max": 50}).policy, compat.RainbowDQN(2, 2))


@pytest.mark.parametrize("algo", ["qrdqn", "rainbow", "r2d2", "discrete_sac"])
def test_an_own_module_is_sent_to_the_native_algorithm(algo):
    with pytest.raises(ConfigError, match=f"{algo} takes a .*, not a Own.*native algorithm"):
        train(compiled(algo), model=Own())


def test_a_policys_subclass_is_refused():
    class Mine(compat.DQNPolicy):
        def _forward_learn(self, data): ...

    with pytest.raises(PipelineError, match=r"Mine has its own _forward_learn.*ding_like\.policy\.DQNPolicy"):
        Mine(compiled("dqn").policy)

    class Tuned(compat.PPOPolicy):
        def __init__(self, cfg):
            super().__init__(cfg)
            self._clip_ratio = 0

    with pytest.raises(PipelineError, match="Tuned has its own _clip_ratio"):
        Tuned(compiled("ppo").policy)
    with pytest.raises(PipelineError, match="PPOPolicy has its own _model"):
        compat.PPOPolicy(compiled("ppo").policy)._model = Own()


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


class Mixed(Counting):
    def __init__(self):
        super().__init__()
        self.observation_space = Dict(pixels=Box(0, 255, (3, 2), np.uint8), level=Box(0, 1, (1,)))

    def observe(self):
        return {"pixels": np.full((3, 2), self.steps, np.uint8), "level": np.ones(1)}


class Encoder(nn.Module):
    def forward(self, obs):
        assert (obs["pixels"].dtype, obs["level"].dim()) == (torch.float32, 1)
        return obs["pixels"].flatten(1)[:, :2]


def mixed_env():
    return compat.native_env(Mixed, "ppo")


def own_encoder():
    return compat.NativeModel(Encoder(), "encoder")


def own_model():
    return compat.NativeModel(Chained(), "ppo")


class Chained(Own):
    def forward(self, obs, mode):
        return super().forward(Encoder()(obs), mode)


@pytest.mark.parametrize("part", ["encoder", "model"])
def test_a_module_gets_observations_as_di_engine_collates_them_also_after_the_run(part):
    train(compiled("ppo"), env=Mixed, model=Chained() if part == "model" else compat.VAC(None, 2, encoder=Encoder()))
    names = {"which": "best", "model": None, "encoder": None, part: f"{__name__}:own_{part}"}
    assert "mean_return 40" in evaluation.command("run", 1, None, f"{__name__}:mixed_env", False, False, **names)
    assert load_named("run", **names).act(Mixed().reset()) in (0, 1)


def test_the_stock_pipeline_leaves_a_scripts_run_to_its_script():
    train(compiled("ppo"))
    assert "--main MODULE.FUNC --resume --run-dir run" in ditask("train", "--resume", "--run-dir=run", code=2).stderr


def test_set_pkg_seed_decides_the_first_weights():
    def first_weights(seed):
        cfg, model = compiled("dqn", {"policy.learn.learning_rate": 0}), compat.DQN(2, 2)
        compat.set_pkg_seed(seed)
        train(cfg, model=model, steps=16)
        return next(model.parameters())

    assert first_weights(1).equal(first_weights(1))
    assert not first_weights(1).equal(first_weights(2))
