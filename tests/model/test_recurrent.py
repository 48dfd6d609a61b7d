import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from ding_like.data.batches import sequences
from ding_like.errors import ConfigError
from ding_like.framework import Parallel
from ding_like.values.tensors import to_dict
from ding_like.values.tree import map_leaves
from tests.envs.driving import specimen
from tests.pipelines import build_policy, train
from tests.support import read_metrics, short
from tests.toys import Counting

RECALL = specimen("Recall")


class OwnLSTM(nn.Module):
    """With torch's own layout of the state, `(layers, B, H)`."""

    def __init__(self, inputs=2):
        super().__init__()
        self.lstm, self.head = nn.LSTM(inputs, 8, num_layers=2), nn.Linear(8, 3)

    def initial_state(self, count):
        return torch.zeros(2, count, 8), torch.zeros(2, count, 8)

    def forward(self, obs, state, first):
        outputs = []
        for x, starts in zip(obs, first, strict=True):
            output, state = self.lstm(x[None], tuple(part * ~starts[:, None] for part in state))
            outputs.append(output)
        out = self.head(torch.cat(outputs))
        return {"logits": out[..., :2], "value": out[..., 2]}, state


class Counter(nn.Module):
    """Its state counts the episode's steps. It takes action 1 and gives that count as the value."""

    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(()))

    def initial_state(self, count):
        return {"steps": torch.zeros(count, dtype=torch.long)}

    def forward(self, obs, state, first):
        counts = [state["steps"]]
        for starts in first:
            counts.append(counts[-1] * ~starts + 1)
        value = torch.stack(counts[1:]) + 0 * self.unused
        return {"logits": torch.stack([value * 0, value * 100], -1), "value": value}, {"steps": counts[-1]}


@pytest.mark.parametrize(
    ("model", "own"), [({"rnn": "lstm"}, None), ({"rnn": "gru", "shared": True}, None), ({}, OwnLSTM)]
)
def test_the_ratio_is_one_before_the_first_update(model, own):
    learn = {"epochs": 1, "batch_size": 1000, "sequence_length": 5, "learning_rate": 0.03}
    config = short("ppo", env={**RECALL, "normalize": True}, model=model, learn=learn, log={"every": 1})
    rows = read_metrics(train(config, model=own)["run_dir"], "learn/approx_kl")
    assert [row["learn/approx_kl"] for row in rows] == pytest.approx([0] * 5, abs=1e-6)


def test_only_the_ended_envs_state_resets_in_collection_evaluation_and_bootstrap():
    lengths, mismatches, kept = iter([9, 9, 2, 3, 2, 5]), [], []

    class Watching(Counter):
        def forward(self, obs, state, first):
            out, state = super().forward(obs, state, first)
            if kept:  # after the trial
                mismatches.extend((out["value"] != obs[..., 0] + 1)[obs[..., 0] < 2].tolist())
            return out, state

    def edit(steps, policy):
        kept.append(None)
        steps.append(lambda ctx: kept.append(map_leaves(torch.clone, to_dict(ctx.train_data))))

    learn = {"discount": 0.5, "gae_lambda": 0}
    config = short("ppo", max_env_step=16, env={"num": 2}, collect={"n_sample": 8}, learn=learn, eval={"episodes": 4})
    config["env"]["eval_num"] = 2
    train(config, edit, Watching, lambda: Counting(next(lengths), terminated=False, truncated=True))
    assert len(mismatches) > 50
    assert not any(mismatches)
    values = torch.cat([data["value"] for data in kept[1:]]).view(8, 2)
    assert values.T.tolist() == [[1, 2, 1, 2, 1, 2, 1, 2], [1, 2, 3, 1, 2, 3, 1, 2]]
    # The final observation is valued with the state of its own episode.
    assert torch.cat([data["ret"] for data in kept[1:]]).view(8, 2).tolist() == (1 + 0.5 * (values + 1)).tolist()


@pytest.mark.parametrize(
    ("algo", "rnn", "solves"),
    [("ppo", "lstm", True), ("a2c", "gru", True), ("impala", "gru", True), ("ppo", None, False)],
)
@pytest.mark.slow
def test_memory_solves_what_an_mlp_cannot(algo, rnn, solves):
    model, learn = {"rnn": rnn, "rnn_size": 16, "hidden": [16]}, {"learning_rate": 1e-2, "sequence_length": 8}
    config = short(algo, max_env_step=4000, env=RECALL, model=model, learn=learn, eval={"every": None, "episodes": 40})
    score = train(config)["eval_return"]
    assert score == 1 if solves else score < 0.75


@pytest.mark.slow
def test_a_recurrent_run_gives_one_hash_on_any_worker_count():
    config = short("ppo", env={**RECALL, "normalize": True}, model={"rnn": "lstm"}, collect={"max_policy_lag": 1})
    summary = Parallel.runner(4)(train, config)[0]
    assert train(config)["weights_sha256"] == summary["weights_sha256"]


@pytest.mark.slow
@pytest.mark.parametrize("rnn", ["lstm", "gru"])
def test_the_captured_update_of_a_core_is_the_eager_one(rnn):
    configs = [short("ppo", env=RECALL, model={"rnn": rnn}, learn={"compile": mode}) for mode in ("auto", False)]
    assert len({train(config)["weights_sha256"] for config in configs}) == 1


@given(st.lists(st.integers(0, 3), min_size=1, max_size=60), st.integers(1, 20), st.integers(1, 9))
def test_sequences_cover_every_row_in_its_envs_order(envs, size, length):
    envs, rows = torch.tensor(envs), torch.arange(len(envs))
    batch = {"row": rows, "env": envs, "first": rows, "state": {"0": rows}}
    seen = set()
    for minibatch in sequences(batch, size, length, 1, np.random.default_rng(0), torch.device("cpu")):
        assert len(minibatch["row"]) <= size
        assert minibatch["state"]["0"].tolist() == minibatch["first"][0].tolist()
        for run in minibatch["row"].view_as(minibatch["first"]).T:
            assert run.tolist() == rows[(envs == envs[run[0]]) & (rows >= run[0])][: len(run)].tolist()
            seen.update(run.tolist())
    assert seen == set(rows.tolist())


def changed(**methods):
    return type("Changed", (OwnLSTM,), methods)()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (changed(initial_state=lambda self, count: None), r"initial_state\(n\) must return a tensor"),
        (changed(initial_state=lambda self, count: torch.zeros(8)), r"one dimension of size n.* gave \[8\]"),
        (changed(forward=lambda *given: OwnLSTM.forward(*given)[0]), r"must return \(dict, state\)"),
        (changed(forward=lambda *given: (OwnLSTM.forward(*given)[0], ())), "was given a state of .* returned nothing"),
        (
            changed(forward=lambda *given: (map_leaves(lambda out: out[0], OwnLSTM.forward(*given)[0]), given[2])),
            r"logits \[T, B, 2\].* for T = 2 and B = 3 its logits is \[3, 2\]",
        ),
        (changed(forward=lambda *given: OwnLSTM.forward(*given[:3], ~given[3])), "would leak into the next"),
        (changed(forward=lambda *given: OwnLSTM.forward(*given[:3], given[3][[0] * len(given[3])])), "would leak"),
        (changed(forward=lambda self, obs, *rest: OwnLSTM.forward(self, obs.mul_(2), *rest)), "observation in place"),
    ],
)
def test_a_recurrent_misfit_is_named_when_the_policy_is_built(model, message):
    with pytest.raises(ConfigError, match=message):
        build_policy(short("ppo", env=RECALL), model=model)
