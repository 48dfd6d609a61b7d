import pytest
import torch

import ding_like
from ding_like.errors import ConfigError, RunError
from tests.envs import specimens
from tests.envs.driving import drive, opened, seeds_of, specimen
from tests.pipelines import train
from tests.support import read_metrics, short

MODES = ["NextStep", "SameStep", "Disabled"]


def test_every_autoreset_mode_gives_the_same_transitions():
    def transitions(mode, bare=False):
        with opened(3, info_keys=["level"], **specimen("vector", mode=mode, bare=bare)) as envs:
            arrays, episodes = drive(envs, 7 if mode == "NextStep" and not bare else 6)
        columns = [arrays[side][key] for side in ("obs", "next_obs") for key in ("luck", "step")]
        columns += [arrays["reward"], arrays["truncated"]]
        return [column[arrays["valid"]].ravel().tolist() for column in columns], episodes

    first, *others = (transitions(mode, bare) for mode in MODES for bare in (False, True))
    assert others == [first] * 5
    (_, steps, _, next_steps, _, truncated), episodes = first
    assert (steps[::3], next_steps[::3], truncated[::3]) == ([0, 1, 2] * 2, [1, 2, 3] * 2, [False, False, True] * 2)
    assert episodes == [(env, 3, 3, {"level": 0}, None) for env in range(3)] * 2


@pytest.mark.parametrize(("algo", "rnn"), [("ppo", None), ("ppo", "gru"), ("dqn", None)])
def test_filler_rows_are_never_trained_on(algo, rnn):
    steps_seen = set()

    def edit(steps, policy):
        def loss(batch, progress, real=policy.loss):
            steps_seen.update(batch["obs"]["step"].flatten().tolist())
            return real(batch, progress)

        policy.loss = loss

    env = specimen("vector", mode="NextStep")
    summary = train(short(algo, env=env, model={"rnn": rnn}, learn={"compile": False}), edit)
    assert steps_seen == {0, 1, 2}
    assert {row["collect/length"] for row in read_metrics(summary["run_dir"], "collect/length")} == {3}


def test_a_rollout_of_nothing_but_filler_is_skipped():
    env = {**specimen("vector", mode="NextStep"), "num": 1, "normalize": True}
    assert train(short("ppo", max_env_step=6, env=env, collect={"n_sample": 1}))["train_iter"] == 12


@pytest.mark.parametrize("source", ["obs", "info", "method"])
@pytest.mark.parametrize("mode", MODES)
def test_a_vector_envs_mask_is_obeyed(mode, source):
    env = {**specimen("vector", mode=mode, kind="Masked", source=source, truncates=True), "max_retry": 0}
    assert ding_like.train(short("dqn", max_env_step=200, env=env))["eval_return"] == 4


def test_gymnasiums_own_cartpole_with_a_cut_evaluation():
    config = short("ppo", env={"manager": "native"}, eval={"max_episode_steps": 6, "episodes": 7})
    rewards = []
    summary = train(config, lambda steps, policy: steps.append(lambda ctx: rewards.append(ctx.train_data.reward)))
    assert summary["eval_return"] == 6
    assert torch.cat(rewards).tolist() == [1] * summary["env_step"]


def test_a_vector_env_of_a_fixed_size():
    def four():
        return specimens.vector("SameStep", num_envs=4)

    assert train(short("ppo", env={"num": 4}), env_fn=four)["eval_return"] >= 3
    with pytest.raises(ConfigError, match=r"holds 4 envs, but this collector steps 8.*`num_envs`"):
        train(short("ppo"), env_fn=four)
    with pytest.raises(ConfigError, match=r"gave a vector env\. Set env\.manager"):
        train(short("ppo", env={"manager": "base"}), env_fn=four)


def test_a_vector_env_that_raises_is_rebuilt_whole(caplog):
    env = specimen("vector", mode="SameStep", kind="Failing", how="raise", at=2, seeds=seeds_of(0))
    with opened(2, **env) as envs:
        assert drive(envs, 3)[0]["valid"].tolist() == [[True, True], [False, False], [True, True]]
    assert "is in a vector env that raised ValueError" in caplog.text


def test_a_vector_env_that_hides_its_final_observation_is_refused():
    def hiding(num_envs):
        env = specimens.vector("SameStep", num_envs=num_envs)
        env.step = lambda actions, real=env.step: (*real(actions)[:4], {})
        return env

    with pytest.raises(RunError, match=r"at its step 3: .* lacks the key 'final_obs'"), opened(env_fn=hiding) as envs:
        drive(envs, 3)
