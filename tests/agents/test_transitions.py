"""Our transitions are those of a plain loop over PettingZoo's API."""

from collections import defaultdict
from contextlib import closing

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from ding_like.config import compile_config
from ding_like.data import WholeEpisodes
from ding_like.data.replay import whole_episodes
from ding_like.envs import make_envs
from ding_like.learning import RolloutLoop
from ding_like.policy import Policies
from ding_like.values.tensors import to_dict
from ding_like.values.tree import map_leaves
from tests.agents import games

ENVS = 2


def seen(obs):
    return tuple((obs["seen"] if isinstance(obs, dict) else obs).tolist())


def plain_loop(game, log):
    """Each agent's transitions, and each finished episode's returns."""
    env, opened, transitions, returns = game(), {}, defaultdict(list), []

    def arrive(agent, obs, reward, terminated, truncated):
        returns[-1][agent] = returns[-1].get(agent, 0) + reward
        if agent in opened:
            transitions[agent].append((*opened.pop(agent), reward, seen(obs), terminated, truncated))
        latest[agent] = seen(obs)

    for kind, given_ in log:
        if kind == "reset":
            opened, latest, first = {}, {}, env.reset(seed=given_)
            returns.append({})
            for agent in env.agents if first else ():
                arrive(agent, first[0][agent], 0, False, False)
        else:
            opened |= {agent: (latest[agent], action) for agent, action in given_.items()}
            result = env.step(given_ if game is games.AtOnce else given_[env.agent_selection])
            for agent in result[0] if result else ():
                arrive(agent, *(part[agent] for part in result[:4]))
        for agent in env.agent_iter() if game is games.InTurns else ():
            arrive(agent, *env.last()[:4])
            if not (env.terminations[agent] or env.truncations[agent]):
                break
            env.step(None)
    return transitions, returns[:-1]


def collect(config, lengths):
    """Each policy's rollouts as arrays, the episodes, and each env's log."""
    cfg = compile_config(config)
    with closing(make_envs(cfg)[0]) as envs:
        policies = Policies(cfg, envs.spaces)
        envs.open(range(ENVS))
        loop, rng, rollouts, episodes = (
            RolloutLoop(policies.collect_mode, envs, lengths[0]),
            np.random.default_rng(0),
            [],
            [],
        )
        loop.reset()
        kwargs = {name: {"eps": 1.0} for name, it in policies.trained.items() if it.needs_eps}
        for _ in range(lengths[1]):
            noise = np.stack([policies.noise(rng, lengths[0]) for _ in range(ENVS)], 1)
            episodes += loop.play(lambda out, step, noise=noise: policies.explore(out, noise[step], **kwargs))
            rollouts.append(map_leaves(np.asarray, to_dict(loop.trajectories())))
        return policies, rollouts, episodes, envs.call("log")


def rows_of(rollouts, policy, column):
    for rollout in (it[policy] for it in rollouts):
        count = np.count_nonzero(rollout["valid"][:, column])
        assert rollout["valid"][:count, column].all()
        for row in range(count):
            yield map_leaves(lambda leaf, row=row: leaf[row, column], rollout)


def as_tuple(row, agent):
    action, flags = row["action"] - (agent == "mouse"), (row["terminated"], row["truncated"])
    return seen(row["obs"]), action, row["reward"], seen(row["next_obs"]), *flags


@pytest.mark.slow
@settings(max_examples=30, phases=[Phase.generate])
@given(st.sampled_from([games.AtOnce, games.InTurns]), st.integers(0, 10**6), st.integers(1, 12))
def test_on_random_games_with_births_deaths_and_turns(game, seed, length):
    config = games.config("ppo", game.__name__, seed=seed, env={"num": ENVS}, model={"hidden": [4]})
    policies, rollouts, episodes, logs = collect(config, (length, 48 // length))
    for env, log in enumerate(logs):
        wanted, returns = plain_loop(game, log)
        for name, policy in policies.trained.items():
            members = policy.spaces.members
            for slot, agent in enumerate(members):
                rows = list(rows_of(rollouts, name, env * len(members) + slot))
                assert [as_tuple(row, agent) for row in rows] == wanted[agent]
                assert all(row["action_mask"][row["action"]] for row in rows)
                assert name == "mouse" or {int(row["obs"]["agent_index"]) for row in rows} <= {slot}
        own = [it for it in episodes if it.env == env]
        assert [it.agents.returns for it in own] == returns
        assert [it.score for it in own] == pytest.approx([np.mean(list(it.values())) for it in returns])


@pytest.mark.slow
@settings(max_examples=15, phases=[Phase.generate])
@given(st.integers(0, 10**6), st.integers(1, 8))
def test_n_step_rewards_run_across_turns_and_rollouts(seed, length):
    config = games.config("dqn", "InTurns", seed=seed, env={"num": ENVS}, model={"hidden": [4]})
    _, rollouts, _, logs = collect(config, (length, 48 // length))
    joiner, got = WholeEpisodes(), set()
    for part in (part for it in rollouts for part in joiner.add(it["mouse"], 3)):
        for row in (map_leaves(lambda leaf, at=at: leaf[at, 0], part) for at in range(len(part["valid"]))):
            rewards = tuple(row["nstep_reward"][: int(row["nstep_length"])].tolist())
            got.add((seen(row["obs"]), rewards, seen(row["next_obs"]), bool(row["terminated"])))
    wanted = set()
    for steps in (plain_loop(games.InTurns, log)[0]["mouse"] for log in logs):
        for at, first in enumerate(steps):
            if ends := [place for place in range(at, len(steps)) if any(steps[place][4:])]:
                window = steps[at : min(at + 2, ends[0]) + 1]
                wanted.add((first[0], tuple(it[2] for it in window), window[-1][3], window[-1][4]))
    assert got == wanted


def test_a_long_episode_goes_in_pieces_and_a_restart_ends_one(monkeypatch):
    monkeypatch.setattr(whole_episodes, "LONGEST", 4)
    joiner, flags = WholeEpisodes(), np.zeros((2, 1), bool)

    def add(first, restarted=False):
        steps = {"reward": np.float32([[first], [first + 1]]), "valid": ~flags, "terminated": flags, "truncated": flags}
        parts = joiner.add(steps | {"restarted": np.array([[restarted], [False]])}, None)
        return [(it["reward"][:, 0].tolist(), it["restarted"][:, 0].tolist()) for it in parts]

    assert [add(0), add(2), add(4)] == [[], [([0, 1, 2, 3], [True, False, False, False])], []]
    assert add(6, restarted=True) == [([4, 5], [True, False])]


@pytest.mark.parametrize("game", ["AtOnce", "InTurns"])
def test_no_transition_joins_two_episodes_when_envs_fail(game):
    env = {"num": ENVS, "kwargs": {"fails": 0.05}, "max_retry": 100}
    _, rollouts, _, _ = collect(games.config("ppo", game, env=env), (200, 1))
    steps = rollouts[0]["mouse"]
    lost = steps["truncated"] & ~steps["valid"]
    goes_on = (steps["valid"] & ~steps["terminated"] & ~steps["truncated"])[:-1] & (steps["valid"] | lost)[1:]
    assert lost.sum() > 3
    assert not (goes_on & lost[1:]).any()
    assert (steps["next_obs"][:-1][goes_on] == steps["obs"][1:][goes_on]).all()


def test_a_teams_row_has_the_sum_of_its_rewards_and_who_is_present():
    _, rollouts, _, logs = collect(games.config("qmix", "WithState", env={"num": ENVS}), (7, 10))
    wanted, rows = plain_loop(games.AtOnce, logs[0])[0], list(rows_of(rollouts, "cat", 0))
    for slot in range(3):
        own = [row for row in rows if row["obs"]["is_present"][slot, 0]]
        steps = wanted[f"cat_{slot}"]
        assert [(tuple(it["obs"]["seen"][slot]), it["action"][slot]) for it in own] == [it[:2] for it in steps]
        assert [not it["next_obs"]["is_present"][slot, 0] for it in own] == [it[4] for it in steps]
    env, sums = games.AtOnce(), []
    for kind, argument in logs[0]:
        result = env.reset(argument) if kind == "reset" else env.step(argument)
        if kind == "step" and argument.keys() - {"mouse"}:
            sums.append(sum(reward for name, reward in result[1].items() if name != "mouse"))
    assert [row["reward"] for row in rows] == sums
    assert all(row["terminated"] == (not row["next_obs"]["is_present"].any()) for row in rows)
    assert all(
        row["obs"]["team_state"][0, 0] == row["obs"]["seen"][row["obs"]["is_present"].argmax(), 0] for row in rows
    )
