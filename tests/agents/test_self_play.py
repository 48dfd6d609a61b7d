from collections import Counter
from contextlib import closing
from types import SimpleNamespace

import pytest
from pettingzoo.test import api_test

import ding_like
from ding_like.config import compile_config
from ding_like.envs import make_envs
from ding_like.example.envs.nim import Nim
from ding_like.framework import Role, tag
from ding_like.framework.middleware import opponent_handler
from ding_like.learning import evaluate
from ding_like.learning.agents.ratings import labels_of, rating_from
from ding_like.policy import Policies
from ding_like.run import read_checkpoint
from tests.agents import games
from tests.agents.test_policies import evaluated
from tests.support import read_metrics

NIM = "ding_like.example.envs.nim"
RELAY = {"kwargs": {"is_cut": False}}


def test_seats_alternate_and_only_the_learners_seat_is_trained_on():
    """In the relay b always wins."""
    config = games.config("ppo", "Relay", env=RELAY, agents={"self_play": {"latest": 0}}, eval={"episodes": 10})
    run_dir = ding_like.train(config | {"use": "tests.agents.test_self_play:count_rows"})["run_dir"]
    first_env = [row["collect/return"] for row in read_metrics(run_dir, "collect/return")[:4]]
    assert first_env == [5, 10, 5, 10]
    assert ROWS.pop() == [4] * 16
    row = read_metrics(run_dir, "eval/return")[0]
    assert [row[f"eval/{it}"] for it in ("return", "a/return", "b/return", "win_rate", "loss_rate")] == [
        7.5,
        5,
        10,
        0.5,
        0.5,
    ]
    assert (row["eval/vs/random/draw_rate"], row["eval/vs/pool/win_rate"], row["eval/rating"]) == (0, 0.5, 0)


ROWS = []


@tag(Role.LEARNER, reads=["trajectories"])
def count_rows(ctx):
    ROWS.append(ctx.trajectories.valid.sum(0).tolist())


def test_a_game_against_itself_has_no_return_and_trains_both_seats():
    config = games.config("ppo", "Relay", env=RELAY, agents={"self_play": {"latest": 1}})
    run_dir = ding_like.train(config | {"use": "tests.agents.test_self_play:count_rows"})["run_dir"]
    assert (read_metrics(run_dir, "collect/return"), ROWS.pop()) == ([], [8] * 16)


def test_hard_opponents_are_drawn_more_often_and_the_easiest_is_dropped():
    cfg = compile_config(
        games.config("ppo", "Relay", env=RELAY, agents={"self_play": {"every": 10, "pool": 2, "latest": 0}})
    )
    policies = Policies(cfg, make_envs(cfg)[0].spaces)
    handler = opponent_handler(cfg, policies)
    ctx = SimpleNamespace(weights=policies.learn_mode.snapshot(), fixed_players=None)
    handler.setup(ctx)
    for ctx.env_step, ctx.pool_outcomes in ((0, []), (11, []), (15, [[0, 0.0], [11, 1.0]] * 20)):
        handler(ctx)
    odds = {number: it["odds"] for number, it in ctx.fixed_players["pool"].items()}
    assert odds[0] > 3 * odds[11]
    players, count = policies.collect_mode, 2000
    players.load_opponents(ctx.fixed_players)
    players.begin(inputs := players.blank_memory(count), range(count), 0)
    for env in range(count):
        players._begin_episode(inputs["state"], env)
    drawn = Counter(inputs["state"]["opponent"].tolist())
    assert drawn[0] / count == pytest.approx(odds[0] / (odds[0] + odds[11]), abs=0.03)
    ctx.env_step, ctx.pool_outcomes = 20, []
    handler(ctx)
    assert list(ctx.fixed_players["pool"]) == [0, 20]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_example_keeps_to_pettingzoos_contract():
    api_test(Nim())


def test_an_evaluation_meets_every_snapshot_on_both_sides():
    cfg = compile_config(games.config("ppo", "Relay", env=RELAY, agents={"self_play": True}, eval={"episodes": 40}))
    with closing(make_envs(cfg)[1]) as envs:
        policies = Policies(cfg, envs.spaces)
        pool = {number: {"weights": policies.learn_mode.snapshot()} for number in range(20)}
        policies.eval_mode.load_opponents({"runs": {}, "pool": pool})
        envs.open(range(5))
        met = [(it.agents.opponent, *it.agents.returns) for it in evaluate(cfg, policies.eval_mode, envs)[40:]]
    assert met == [(number, side) for number in pool for side in "ab"]


def test_opponents_with_the_same_name_keep_their_results_apart():
    labels = labels_of(["a/prey", "b/prey", "runs/pool", "my:flee", 7])
    assert list(labels.values()) == ["a/prey", "b/prey", "runs/pool", "flee", "pool"]


def test_a_rating_is_on_elos_scale():
    assert rating_from([100] * 11_000, [1] * 10_000 + [0] * 1000) == pytest.approx(500, abs=1)
    assert rating_from([0, 200], [1, 0]) == pytest.approx(100, abs=0.2)
    assert 800 < rating_from([0] * 100, [1] * 100) < 1000


@pytest.mark.slow
def test_self_play_learns_nim_and_best_follows_the_rating():
    self_play = {"every": 2048, "opponents": ["random", f"{NIM}:perfect"]}
    changes = {"collect": {"n_sample": 512}, "learn": {"learning_rate": 3e-3, "epochs": 4, "batch_size": 128}}
    config = games.config(
        "ppo", f"{NIM}:Nim", agents={"self_play": self_play}, eval={"every": 4096, "episodes": 40}, **changes
    )
    ding_like.train(config | {"max_env_step": 40_000, "run_dir": "strong"})
    ding_like.train(config | {"max_env_step": 1, "run_dir": "weak"})
    rows, best = read_metrics("strong", "eval/rating"), read_checkpoint("strong/ckpt/best.safetensors")
    assert best["env_step"] == max(rows, key=lambda row: row["eval/rating"])["env_step"]
    assert rows[-1]["eval/vs/random/win_rate"] > 0.9
    assert rows[-1]["eval/vs/perfect/win_rate"] > 0.3
    assert evaluated("strong", against="weak")["against"]["weak"]["win_rate"] > 0.9
    assert evaluated("weak", against="strong:latest")["win_rate"] < 0.4
