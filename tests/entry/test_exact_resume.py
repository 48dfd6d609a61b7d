"""After any stop, a resumed run ends with the weights and the metrics of one that never stopped."""

import os
import random
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ding_like
from ding_like.config import compile_config
from ding_like.envs import episode_log, make_envs
from ding_like.envs.managers import in_process
from ding_like.errors import NodeError, UsageError
from ding_like.framework import OnlineRLContext, Parallel, Role, tag, task
from ding_like.framework import middleware as stock
from ding_like.policy import PPOPolicy
from ding_like.run import read_checkpoint
from ding_like.run.options import RunOptions, using_options
from tests.nets import NormedNet
from tests.pipelines import Crash, crash_at, outcome, resume, train
from tests.support import read_json, read_metrics, short

pytestmark = pytest.mark.slow

EACH_ITERATION = {"every": None, "every_s": 1e-9}
"""A timed save takes no reply, so it holds the open tickets."""
SLOW_EVALUATION = {"every": 192, "lag": 1, "max_episode_steps": 20}
CAPTURED = {"compile": True}
CONFIGS = {
    "ppo": short("ppo", env={"normalize": True}, collect={"max_policy_lag": 2}, learn=CAPTURED),
    "lstm": short("ppo", model={"rnn": "lstm"}, collect={"max_policy_lag": 1}),
    "a2c": short("a2c", env={"id": "Pendulum-v1", "normalize": True}),
    "impala": short("impala", learn=CAPTURED),
    "dqn": short("dqn", replay={"nstep": 3, "prioritized": True, "size": 300}, learn=CAPTURED, log={"every": 50}),
    "sac": short("sac", replay={"nstep": 3}, learn=CAPTURED),
    "td3": short("td3", collect={"max_policy_lag": 1}, learn=CAPTURED, log={"every": 1}),
}


def stored(config, run_dir, checkpoint=EACH_ITERATION):
    return config | {"run_dir": run_dir, "checkpoint": checkpoint, "eval": config["eval"] | SLOW_EVALUATION}


def crashing_at(step):
    return lambda steps, policy: steps.append(tag(Role.LEARNER, ["env_step"])(crash_at(step)))


def broken_twice(config, run_dir="run", steps=(256, 448), **parts):
    for start, step in zip((train, resume), steps, strict=True):
        with pytest.raises(Crash):
            start(stored(config, run_dir), crashing_at(step), **parts)
    return outcome(resume(stored(config, run_dir), crashing_at(10**9), **parts))


@pytest.mark.parametrize("name", CONFIGS)
def test_each_algorithm(name):
    assert broken_twice(CONFIGS[name]) == outcome(train(stored(CONFIGS[name], "whole")))
    assert Path("run/metrics-undone.jsonl").exists() or name != "td3"


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [("ppo", 2, 5), ("lstm", 5, 4), ("a2c", 4, 1), ("impala", 5, 2), ("dqn", 2, 4), ("sac", 4, 1), ("td3", 4, 5)],
)
def test_each_algorithm_after_a_kill_on_another_worker_count(name, before, after):
    def killing_at(step):
        def kill(ctx):
            if ctx.env_step == step:
                os.kill(os.getpid(), signal.SIGKILL)

        return lambda steps, policy: steps.append(tag(Role.LEARNER, ["env_step"])(kill))

    config = stored(CONFIGS[name], "run")
    with pytest.raises(NodeError, match="SIGKILL"):
        Parallel.runner(before)(train, config, killing_at(384))
    resumed = Parallel.runner(after)(resume, config, killing_at(-1))[0]
    assert outcome(resumed) == outcome(train(stored(CONFIGS[name], "whole")))


class Drawing(gym.Env):
    """It draws from every kind of generator, in `reset` and in `step`."""

    observation_space, action_space = gym.spaces.Box(-9, 9, (4,)), gym.spaces.Discrete(2)
    level = 0

    def __init__(self):
        self.table = np.random.rand(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.helpers = [{"python": random.Random(seed)}, np.random.RandomState(seed)]
            self.torch = torch.Generator().manual_seed(seed)
        self.position = self.draw()
        return self.position, {}

    def step(self, action):
        self.position = (self.position / 2 + self.draw() * action).clip(-9, 9)
        return self.position, float(self.position[0]), random.random() < 0.1, False, {}

    def draw(self):
        own = self.helpers[0]["python"].gauss(0, 1) + self.helpers[1].randn() + torch.rand((), generator=self.torch)
        shared = random.gauss(0, 1) + np.random.randn() + torch.randn(())
        return np.float32(self.table * [own, shared, self.np_random.random(), self.action_space.sample() + self.level])


@pytest.mark.parametrize("manager", ["base", "subprocess"])
def test_envs_that_use_any_generator_and_a_curriculum(manager, monkeypatch):
    def edit(steps, policy):
        def level(ctx):
            steps[0]._envs.set_attr("level", ctx.env_step // 200)

        steps.insert(1, tag(Role.COLLECTOR, ["env_step"])(level))

    def broken(start, step):
        return start(stored(config, "run"), lambda *it: [edit(*it), crashing_at(step)(*it)], env_fn=Drawing)

    monkeypatch.setattr(in_process, "_STEPS_BETWEEN_STARTS", 20)
    monkeypatch.setattr(episode_log, "_MOST_ENTRIES", 2)
    config = short("ppo", max_env_step=1024, env={"manager": manager, "per_worker": 8 if manager != "base" else None})
    for start, step in ((train, 512), (resume, 896))[: 2 if manager == "base" else 1]:  # each worker imports torch
        with pytest.raises(Crash):
            broken(start, step)
    assert outcome(broken(resume, 10**9)) == outcome(train(stored(config, "whole"), edit, env_fn=Drawing))


class Cursor(gym.Env):
    """It reads on through a data set from one episode to the next, which no generator's state can repeat."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Discrete(2)
    row = 0

    def reset(self, *, seed=None, options=None):
        return self.step(0)[0], {}

    def step(self, action):
        self.row += 1 + action
        return np.float32([np.sin(self.row)]), float(action), False, False, {}


class SavedCursor(Cursor):
    def state_dict(self):
        return {"row": self.row}

    def load_state_dict(self, state):
        self.row = state["row"]


def test_an_env_may_save_its_own_state_under_wrappers_that_keep_some_too(caplog):
    def make():
        return gym.wrappers.FrameStackObservation(gym.wrappers.TimeLimit(SavedCursor(), 11), 3)

    config = short("ppo")
    assert broken_twice(config, env_fn=make) == outcome(train(stored(config, "whole"), env_fn=make))
    assert "start afresh" not in caplog.text


def test_a_live_system_gets_no_old_action_and_one_line_says_so(caplog):
    class Live(Cursor):
        def reset(self, *, seed=None, options=None):
            return np.float32([os.urandom(1)[0] / 256 + os.urandom(1)[0] / 65536]), {}

        def step(self, action):
            steps.append(action)
            return super().step(action)

    steps, config = [], short("ppo", run_dir="run", max_env_step=256, env={"manager": "base"}, eval={"every": None})
    config["eval"] |= {"episodes": 1, "max_episode_steps": 1}
    train(config, env_fn=Live)
    steps.clear()
    resume(config | {"max_env_step": 384}, env_fn=Live)
    assert len(steps) == 128 + 1
    assert caplog.text.count("start afresh") == 1
    assert "envs 0, 1, 2, 3, 4, 5, 6, 7 gave another first observation" in caplog.text


@pytest.mark.parametrize(("timeout", "reason"), [(120, "after the same actions"), (1e-9, "env.restore_timeout")])
def test_an_env_that_strays_or_takes_too_long_restarts(timeout, reason, caplog):
    class Straying(Cursor):
        def reset(self, *, seed=None, options=None):
            return np.zeros(1, np.float32), {}

        def step(self, action):
            return np.frombuffer(os.urandom(2), np.uint16).astype(np.float32) / 2**16, 0.0, False, False, {}

    config = short("ppo", run_dir="run", max_env_step=256, env={"restore_timeout": timeout})
    config["eval"] |= SLOW_EVALUATION
    train(config, env_fn=Straying)
    assert resume(config | {"max_env_step": 384}, env_fn=Straying)["env_step"] == 384
    assert reason in caplog.text


class Fragile(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))
        self.offset = np.float32(np.random.rand() / 100)

    def step(self, action):
        obs, *rest = super().step(action)
        if self.np_random.random() < 0.02:
            raise OSError
        return obs + self.offset, *rest


def test_envs_that_have_been_rebuilt():
    config = short("dqn", env={"max_retry": 100}, replay={"nstep": 3})
    assert broken_twice(config, env_fn=Fragile) == outcome(train(stored(config, "whole"), env_fn=Fragile))


class Counter:
    """A user's state on the collectors, for each env."""

    def __init__(self):
        tag(Role.COLLECTOR, ["trajectories"], ["trajectories"])(self)

    def setup(self, ctx):
        self.totals = dict.fromkeys(task.seat.share(8), 0.0)

    def __call__(self, ctx):
        for column, env in enumerate(self.totals):
            self.totals[env] += float(ctx.trajectories.action[:, column].sum())
            ctx.trajectories.reward[:, column] += self.totals[env] / 100

    def state_dict(self):
        return {"by_env": self.totals}

    def load_state_dict(self, state):
        self.totals = {env: state["by_env"][env] for env in self.totals}


def test_a_users_state_by_env_suits_another_worker_count():
    def run_to(start, total, run_dir):
        return start(short("ppo", run_dir=run_dir, max_env_step=total, learn=constant), edit)

    def edit(steps, policy):
        steps.insert(1, Counter())

    constant = {"learning_rate": 1e-3, "clip_ratio": 0.2}
    Parallel.runner(5)(run_to, train, 256, "run")
    assert run_to(resume, 640, "run")["weights_sha256"] == run_to(train, 640, "whole")["weights_sha256"]


@settings(max_examples=16, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(["collector", "shaper", "evaluator"]), st.integers(0, 4), st.booleans(), st.booleans())
def test_an_interrupt_in_any_section_loses_nothing(tmp_path_factory, role, iteration, is_awaited, yields):
    def run(start, name, interrupts):
        def edit(steps, policy):
            def stop(ctx):
                if interrupts and ctx.total_step == iteration:
                    signal.raise_signal(signal.SIGINT)

            def shape(ctx):
                ctx.trajectories.reward *= 2

            def early(ctx):
                ctx.seen = [*ctx.seen, ctx.total_step]
                task.log({"early": ctx.total_step})

            def late(ctx):
                task.log({"late": len(ctx.seen)})

            task.field("seen", default=[], keep=True)
            steps.insert(1, tag("shaper", ["trajectories"], ["trajectories"])(shape))
            steps.insert({"collector": 1, "shaper": 2, "evaluator": 5}[role], tag(role)(stop))
            steps.insert(0, tag(Role.LEARNER, ["seen"], ["seen"])(early))
            steps.append(late if is_awaited else tag(Role.LEARNER, ["seen"])(late))
            if yields:
                steps.insert(0, steps.pop(-2))

        config = short("ppo", run_dir=str(folder / name), eval={"every": 256, "max_episode_steps": 9})
        return start(config, edit, NormedNet)

    folder = tmp_path_factory.mktemp("runs")
    with pytest.raises(KeyboardInterrupt):
        run(train, "run", True)
    assert outcome(run(resume, "run", False)) == outcome(run(train, "whole", False))


def test_a_scripts_later_call_of_run_resumes_and_sees_what_the_earlier_one_left():
    def script(run_dir, resumes, crash):
        with using_options(RunOptions(run_dir, resume=resumes)), task.start(ctx=OnlineRLContext()):
            cfg = compile_config(short("ppo", max_env_step=10**6, checkpoint={"every": 128}))
            envs = make_envs(cfg)[0]
            policy = PPOPolicy(cfg, envs.spaces)
            task.use(stock.StepCollector(cfg, policy.collect_mode, envs)).use(
                stock.gae_estimator(cfg, policy.learn_mode)
            )
            task.use(stock.multistep_trainer(cfg, policy.learn_mode)).use(stock.CkptSaver(cfg, policy))
            first = task.use(crash_at(crash)).run(2)
            between = first["env_step"], first["weights_sha256"], task.ctx.total_step
            with torch.no_grad():
                next(policy.model.parameters()).mul_(0.5)
            return between, outcome(task.run(4)), task.ctx.total_step

    whole = script("whole", False, 10**9)
    for crash in (256, 384, 640):
        with pytest.raises(Crash):
            script(f"run-{crash}", False, crash)
        assert script(f"run-{crash}", True, 10**9) == whole
        assert len(read_metrics(f"run-{crash}", "resumed")) == 1


@pytest.mark.parametrize("env", ["Hopper-v5", "LunarLander-v3", "ALE/Breakout-v5", "Taxi-v3"])
def test_third_party_envs(env, monkeypatch, caplog):
    monkeypatch.setattr(in_process, "_STEPS_BETWEEN_STARTS", 20)
    env = "Taxi-v4" if env == "Taxi-v3" and "Taxi-v4" in gym.registry else env
    config = short("a2c", max_env_step=1024, env={"id": env, "num": 2, "manager": "base"}, collect={"n_sample": 128})
    config["eval"] |= {"episodes": 1}
    assert broken_twice(config, steps=(512, 896)) == outcome(train(stored(config, "whole")))
    assert "start afresh" not in caplog.text


def test_a_damaged_part_of_the_replay_names_a_flag_that_goes_on_without_it(monkeypatch, caplog):
    monkeypatch.setattr("ding_like.data.replay.files.PART_BYTES", 4000)
    ding_like.train(short("dqn", run_dir="run", max_env_step=320, replay={"prioritized": True}))
    parts = read_checkpoint("run/ckpt/latest.safetensors")["replays"][0]["parts"]
    Path("run/ckpt/replay-0/{}-{}.safetensors".format(*parts[1])).write_bytes(b"damaged")
    with pytest.raises(UsageError, match="--drop-damaged-replay"):
        ding_like.train({"run_dir": "run"}, resume=True)
    ding_like.train({"run_dir": "run", "max_env_step": 384}, resume=True, drop_damaged_replay=True)
    assert f"without {parts[1][1] - parts[1][0]} transitions" in caplog.text
    kept = read_checkpoint("run/ckpt/latest.safetensors")["replays"][0]["parts"]
    assert kept[-1][1] - kept[0][0] == 384 - (parts[1][1] - parts[1][0])
    assert ding_like.train({"run_dir": "run", "max_env_step": 448}, resume=True)["env_step"] == 448


def test_an_evaluator_before_the_collector_and_a_row_from_setup():
    class Announcing:
        def setup(self, ctx):
            task.log({"set_up": 1})

        def __call__(self, ctx):
            pass

    def run(start, run_dir, crash):
        def edit(steps, policy):
            steps[:] = [steps[3], *steps[:1], tag(Role.COLLECTOR)(Announcing()), *steps[1:3], *steps[4:]]
            steps.append(tag(Role.LEARNER)(Announcing()))
            crashing_at(crash)(steps, policy)

        return start(short("ppo", run_dir=run_dir, checkpoint=EACH_ITERATION), edit)

    with pytest.raises(Crash):
        run(train, "run", 384)
    assert outcome(run(resume, "run", 10**9)) == outcome(run(train, "whole", 10**9))


class Paying(gym.Wrapper):
    """Its calls change the rewards, which no observation shows."""

    def __init__(self, env):
        super().__init__(env)
        self.bonus = 0.0

    def add(self, amount=1.0):
        self.bonus += amount

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + self.bonus, *rest


@pytest.mark.parametrize("inner", [lambda: gym.make("CartPole-v1"), lambda: gym.wrappers.TimeLimit(SavedCursor(), 9)])
def test_each_call_of_the_envs_counts_once(inner, monkeypatch):
    def run(start, run_dir, crash):
        def edit(steps, policy):
            class Calling:
                def setup(self, ctx):
                    steps[0]._envs.call("add", 0.5)

                def __call__(self, ctx):
                    steps[0]._envs.call("add")
                    steps[0]._envs.call("add", ctx.total_step)

            steps.insert(1, tag(Role.COLLECTOR)(Calling()))
            crashing_at(crash)(steps, policy)

        return start(stored(short("ppo", max_env_step=1024), run_dir), edit, env_fn=lambda: Paying(inner()))

    monkeypatch.setattr(in_process, "_STEPS_BETWEEN_STARTS", 1)
    with pytest.raises(Crash):
        run(train, "run", 896)
    assert outcome(run(resume, "run", 10**9)) == outcome(run(train, "whole", 10**9))


class Evaluations:
    count = 0

    def due(self, ctx):
        return ctx.total_step % 4 == 1

    def __call__(self, ctx):
        self.count += 1
        task.log({"evaluations": self.count})

    def state_dict(self):
        return self.count

    def load_state_dict(self, state):
        self.count = state


def two_calls(run_dir=None, trouble=lambda ctx: None):
    cfg = compile_config(short("ppo", max_env_step=10**6, run_dir=run_dir, checkpoint=EACH_ITERATION))
    with task.start(ctx=OnlineRLContext()):
        envs = make_envs(cfg)[0]
        policy = PPOPolicy(cfg, envs.spaces)
        task.use(stock.StepCollector(cfg, policy.collect_mode, envs)).use(stock.gae_estimator(cfg, policy.learn_mode))
        task.use(stock.multistep_trainer(cfg, policy.learn_mode)).use(tag(Role.EVALUATOR)(Evaluations()))
        task.use(stock.CkptSaver(cfg, policy)).use(trouble)
        task.use(lambda ctx: ctx.total_step in (2, 6) and setattr(task, "finish", True)).run()
        task.finish = False
        return task.run()


@pytest.mark.parametrize("crash", [512, 640])
def test_a_later_call_keeps_the_finish_of_the_first_and_the_state_of_a_section_that_is_seldom_due(crash):
    with pytest.raises(Crash):
        two_calls("run", crash_at(crash))
    with using_options(RunOptions("run", resume=True)):
        resumed = outcome(two_calls())
    assert resumed == outcome(two_calls("whole"))


def test_auto_recover_replaces_a_node_in_the_first_call_and_resumes_in_the_second():
    def kill_collector(ctx):
        if ctx.total_step in (1, 4) and not (mark := Path(f"killed-{ctx.total_step}")).exists():
            mark.touch()
            os.kill(read_json("run/nodes.json")[1]["pid"], signal.SIGKILL)

    summary = Parallel.runner(2, auto_recover=True)(two_calls, "run", kill_collector)[0]
    assert [row["env_step"] for row in read_metrics("run", "resumed")] == [640]
    assert outcome(summary) == outcome(two_calls("whole"))
