"""Sequences and hindsight never cross an episode's end, a restart or the ring's seam."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ding_like.config import compile_config
from ding_like.data import EpisodeSampler, ReplayBuffer, Sampler, Stored, Timeline
from ding_like.errors import PipelineError
from ding_like.values.tree import leaves, map_leaves
from tests.support import short

CPU = torch.device("cpu")


def settings_with(length=1, **replay):
    return compile_config(short("dqn", learn={"sequence_length": length, "batch_size": 24}, replay=replay))


def play(rng, steps, envs, frames=False):
    """Each state is `1000 * episode + step`, and a step's reward and stored state are that number too."""
    ids, episodes = 1000 * np.arange(envs), envs
    for _ in range(steps):
        if (restarts := rng.random(envs) < 0.05).any():
            ids, episodes = np.where(restarts, 1000 * (episodes + np.arange(envs)), ids), episodes + envs
        valid, terminated, truncated = (rng.random(envs) < share for share in (0.95, 0.1, 0.05))

        def seen(state):
            obs = {"achieved_goal": np.float32(state)[:, None], "desired_goal": np.full((envs, 1), -1, np.float32)}
            return obs | (
                {"image": np.float32(state)[:, None, None] + np.zeros((24, 24), np.float32)} if frames else {}
            )

        step = {"obs": seen(ids), "next_obs": seen(ids + 1), "reward": np.float32(ids), "state": {"0": np.float32(ids)}}
        step |= {"valid": valid, "terminated": terminated, "truncated": truncated, "first": ids % 1000 == 0}
        yield step
        fresh = 1000 * (episodes + np.arange(envs))
        ids, episodes = np.where(terminated | truncated | ~valid, fresh, ids + 1), episodes + envs


def fill(buffer, steps, rollout, drop=()):
    steps = [{name: it for name, it in step.items() if name not in drop} for step in steps]
    for start in range(0, len(steps), rollout):
        buffer.push(torch.utils._pytree.tree_map(lambda *it: torch.from_numpy(np.stack(it)), *steps[start:][:rollout]))
    numbers = np.array(buffer.held)
    return dict(zip(states(buffer.read("obs", numbers)).tolist(), buffer.read("terminated", numbers), strict=True))


def states(obs):
    return np.asarray(obs["achieved_goal"])[..., 0].astype(int)


def run_from(state, held, most):
    """The states of up to `most` steps from `state` on that the replay holds."""
    return list(range(state, state + next((it for it in range(most) if state + it not in held), most)))


SIZES = st.tuples(st.integers(0, 2**32), st.integers(1, 3), st.integers(1, 7), st.integers(9, 90))


@pytest.mark.slow
@given(SIZES, st.integers(1, 6), st.integers(0, 8), st.integers(1, 4), st.booleans())
def test_sequences(sizes, length, burn_in, nstep, frames):
    seed, envs, rollout, size = sizes
    rng, buffer = np.random.default_rng(seed), ReplayBuffer(size)
    sampler = EpisodeSampler(settings_with(length, burn_in=burn_in, nstep=nstep), buffer, sequences=True)
    held = fill(buffer, play(rng, 40, envs, frames), rollout)
    for batch in sampler.batches(24, 2, rng, CPU):
        sequence, count = batch["sequence"], 24 // length
        now, later = (states(batch[name]).reshape(count, length) for name in ("obs", "next_obs"))
        rewards = batch["nstep_reward" if nstep > 1 else "reward"].reshape(count, length, nstep)
        for row, (lead_in, following) in enumerate(
            zip(states(sequence["obs"]), states(sequence["next_obs"]), strict=True)
        ):
            start = lead_in[-1]
            assert start % 1000 % length == 0 or start - 1 not in held
            assert sorted(set(now[row])) == run_from(start, held, length - start % 1000 % length)
            stream = np.r_[start, following]
            assert stream[sequence["at"][row].numpy()].tolist() == now[row].tolist()
            assert stream[sequence["next_at"][row].numpy()].tolist() == later[row].tolist()
            assert stream[: int(sequence["next_at"][row].max()) + 1].tolist() == [*range(start, later[row].max() + 1)]
            for place, state in enumerate(now[row]):
                steps = run_from(state, held, nstep)
                assert rewards[row, place].tolist() == steps + [0] * (nstep - len(steps))
                assert (later[row, place], batch["terminated"][row * length + place]) == (
                    steps[-1] + 1,
                    held[steps[-1]],
                )
            wanted = np.maximum(np.arange(start - burn_in, start + 1), start // 1000 * 1000)
            assert sequence["has_burn_in"][row] == (wanted[0] in held)
            assert sequence["state"]["0"][row] == (wanted[0] if wanted[0] in held else start)
            assert wanted[0] not in held or lead_in.tolist() == wanted.tolist()
            assert sequence["first"][row].tolist() == (wanted % 1000 == 0).tolist()
        if frames:
            assert sequence["next_obs"]["image"][..., 3, 3].equal(sequence["next_obs"]["achieved_goal"][..., 0])


def test_every_step_weighs_the_same_whatever_the_length_of_its_sequence():
    rng, buffer = np.random.default_rng(0), ReplayBuffer(50)
    sampler = EpisodeSampler(settings_with(8), buffer, sequences=True)
    held = fill(buffer, play(rng, 40, 2), 3)
    drawn = np.concatenate([states(it["obs"]) for it in sampler.batches(80_000, 2, rng, CPU)])
    assert np.unique(drawn, return_counts=True)[1] / len(drawn) == pytest.approx([1 / len(held)] * 50, rel=0.15)


class Reaching:
    """Pays 0.5 and ends at the goal. Under the real goal, a step gives what `play` has stored."""

    def rewards(self, achieved, desired, info):
        return np.where(desired < 0, achieved - 1, 0.5 * (achieved == desired))[:, 0]

    def terminations(self, achieved, desired, info):
        return (achieved == desired)[:, 0]


@given(SIZES, st.integers(1, 4), st.booleans(), st.sampled_from([(), ("first",)]))
def test_hindsight(sizes, nstep, sequences, drop):
    seed, envs, rollout, size = sizes
    rng, buffer = np.random.default_rng(seed), ReplayBuffer(size)
    sampler = EpisodeSampler(settings_with(3, nstep=nstep, hindsight=0.7), buffer, sequences, Reaching())
    steps = list(play(rng, 42, envs))
    for part in (steps[:21], steps[21:]):
        # Without `first`, a restart shows only between two rollouts.
        held = fill(buffer, part, 1 if drop else rollout, drop)
        (batch,) = sampler.batches(24, 1, rng, CPU)
        goals, rewards = (
            batch["obs"]["desired_goal"][:, 0],
            batch["nstep_reward" if nstep > 1 else "reward"].view(24, -1),
        )
        assert batch["next_obs"]["desired_goal"][:, 0].equal(goals)
        for row, (state, goal) in enumerate(zip(states(batch["obs"]), goals.int().tolist(), strict=True)):
            run = run_from(state, held, nstep)
            if goal >= 0:
                drawn = states(batch["obs"])[row // 3 * 3] if sequences else state
                assert goal - 1 in run_from(drawn, held, 99)
                run = run[: goal - state] if goal > state else run
            wanted = run if goal < 0 else [0.5 * (it + 1 == goal) for it in run]
            assert rewards[row].tolist() == wanted + [0] * (nstep - len(run))
            assert states(batch["next_obs"])[row] == run[-1] + 1
            assert batch["terminated"][row] == (held[run[-1]] or run[-1] + 1 == goal)
        if sequences:
            for name in ("obs", "next_obs"):
                assert (batch["sequence"][name]["desired_goal"] == goals[::3, None, None]).all()


def test_a_new_goal_is_any_later_state_with_equal_chance():
    buffer = ReplayBuffer(4)
    sampler = EpisodeSampler(settings_with(hindsight=True), buffer, rewards=Reaching())

    class Never:
        random = staticmethod(lambda count: np.full(count, 0.5))

    fill(buffer, play(Never, 4, 1), 4)
    rows = sampler.arrange(np.ones(9000, int), np.random.default_rng(0))
    goals, counts = np.unique(rows["obs"]["desired_goal"], return_counts=True)
    assert (goals.tolist(), counts / 9000) == ([-1, 2, 3, 4], pytest.approx([0.2, *[0.8 / 3] * 3], abs=0.02))


def test_a_sequences_steps_share_one_priority():
    rng, buffer = np.random.default_rng(1), ReplayBuffer(60)
    sampler = EpisodeSampler(settings_with(4, prioritized=True, alpha=1), buffer, sequences=True)
    held, wanted = fill(buffer, play(rng, 30, 2), 5), {}

    def train(batches):
        (batch,) = batches
        errors = np.float32(states(batch["obs"]) % 1000)
        for own, seen in zip(errors.reshape(-1, 4), states(batch["obs"]).reshape(-1, 4), strict=True):
            wanted.update(dict.fromkeys(seen, 0.9 * own.max() + 0.1 * own.mean()))
        return {"td_error": torch.from_numpy(errors)[None]}

    sampler.train_by_priority(train, 24, 1, rng, CPU, 1.0)
    assert sampler.state_dict()["priorities"] == pytest.approx([wanted.get(it, 1) for it in held], abs=1e-4)


@pytest.mark.parametrize("on_device", [True, False])
def test_another_device_gets_the_same_leaves(on_device):
    buffer, cfg = ReplayBuffer(60), settings_with(3, hindsight=True, nstep=2, on_device=on_device)
    sampler = EpisodeSampler(cfg, buffer, True, Reaching())
    fill(buffer, play(np.random.default_rng(0), 40, 2, frames=True), 5)
    here, there = (next(sampler.batches(24, 2, np.random.default_rng(0), torch.device(it))) for it in ("cpu", "meta"))
    assert {leaf.device.type for _, leaf in leaves(there)} == {"meta"}
    assert map_leaves(lambda it: (it.shape, it.dtype), here) == map_leaves(lambda it: (it.shape, it.dtype), there)


class Recent(Sampler):
    """A user's sampler: the latest ten rows, each with the observation before it."""

    def __init__(self, cfg, buffer):
        super().__init__(cfg, buffer)
        self.timeline = Timeline(buffer)

    def draw(self, count, rng):
        return rng.choice(self.buffer.held[-10:], count)

    def arrange(self, numbers, rng):
        before, _ = self.timeline.around(numbers, np.array([-1]))
        return super().arrange(numbers, rng) | {"before": Stored(("obs",), before[:, 0])}


def test_a_users_sampler():
    rng, buffer = np.random.default_rng(0), ReplayBuffer(25)
    sampler = Recent(settings_with(), buffer)
    held = fill(buffer, play(rng, 40, 2), 5)
    (batch,) = sampler.batches(200, 1, rng, CPU)
    assert set(states(batch["obs"])) == set(list(held)[-10:])
    assert states(batch["before"]).tolist() == [it - (it - 1 in held) for it in states(batch["obs"])]
    sampler.draw = lambda count, rng: np.zeros(count, int)
    with pytest.raises(PipelineError, match=r"numbers in buffer\.held"):
        sampler.batches(5, 1, rng, CPU)
    with pytest.raises(PipelineError, match="takes `rewards` if"):
        EpisodeSampler(settings_with(hindsight=True), buffer)
    with pytest.raises(PipelineError, match="own draw"):
        Recent(settings_with(prioritized=True), buffer)
