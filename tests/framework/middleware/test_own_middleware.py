"""A user's collector, trainer, saver and replay get what the stock ones do."""

import pytest

import ding_like
from ding_like.config import compile_config
from ding_like.data import ReplayBuffer
from ding_like.envs import make_envs
from ding_like.errors import PipelineError
from ding_like.framework import OnlineRLContext, Role, tag, task
from ding_like.framework import middleware as stock
from ding_like.policy import PPOPolicy
from ding_like.run import read_checkpoint, write_checkpoint
from tests.pipelines import resume, train
from tests.quizzes import quiz
from tests.support import EXAMPLES, ditask, read_json, read_metrics, short, write_config


class Halves(stock.Trainer):
    def batches(self, ctx):
        order = self.rng.permutation(len(ctx.train_data.adv))
        return [{name: leaf[rows] for name, leaf in ctx.train_data.items()} for rows in order.reshape(2, -1)]


@tag(Role.LEARNER, reads=["env_step"])
class Saver:
    def __init__(self, learner):
        self.learner = learner

    def __call__(self, ctx):
        pass

    def on_run_end(self, ctx):
        state = {"learner": self.learner.state_dict(), "task": task.lead.state()}
        write_checkpoint(task.lead.folder.checkpoint("mine"), state)
        return {"saved_at": ctx.env_step}

    def restore_run(self, ctx):
        saved = read_checkpoint(task.lead.folder.checkpoint("mine"))
        self.learner.load_state_dict(saved["learner"])
        ctx.weights = self.learner.snapshot()
        return saved["task"]


def main():
    cfg = compile_config(short("ppo", env=quiz("Guess", unit=50), learn={"learning_rate": 3e-3}, log={"every": 1}))
    with task.start(ctx=OnlineRLContext()):
        envs = make_envs(cfg)[0]
        policy = PPOPolicy(cfg, envs.spaces)
        task.use(stock.StepCollector(cfg, policy.collect_mode, envs)).use(stock.gae_estimator(cfg, policy.learn_mode))
        task.use(Halves(cfg, policy.learn_mode, ["train_data", "trajectories"])).use(Saver(policy.learn_mode))
        task.use(stock.termination_checker(cfg)).run()


@pytest.mark.slow
def test_a_trainer_of_ones_own_resumes_through_ones_own_saver_on_two_learners():
    flags = "--main", f"{__name__}.main", "--run-dir=run"
    ditask(*flags)
    ditask(*flags, "--resume", "--set=max_env_step=2560", "--roles=learner*2,collector")
    summary = read_json("run/summary.json")
    assert (summary["saved_at"], summary["train_iter"]) == (2560, 40)
    assert len(read_metrics("run", "learn/loss")) == 20
    assert sum(row["collect/return"] for row in read_metrics("run", "collect/return")[-20:]) >= 20 * 4.5


@pytest.mark.slow
def test_the_example_collector_resumes_on_another_worker_count_with_the_result_of_one_process():
    eps = {"start": 0.5, "end": 0.5}
    config = short("dqn", env={"id": "MountainCar-v0"}, eval={"every": None, "episodes": 1}, collect={"eps": eps})
    config["learn"]["learning_rate"] = 1e-3  # no schedule, since the first part has a lower max_env_step
    flags = "--main", "ding_like.example.repeating.main", "--config", write_config(config)
    ditask(*flags, "--run-dir=whole")
    ditask(*flags, "--run-dir=run", "--parallel-workers=4", "--set=max_env_step=320")
    ditask(*flags, "--run-dir=run", "--resume")
    whole, resumed = (read_json(f"{name}/summary.json") for name in ("whole", "run"))
    assert (whole["weights_sha256"], whole["train_iter"]) == (resumed["weights_sha256"], 27)


class Counting(ReplayBuffer):
    pushes = 0

    def push(self, trajectories):
        self.pushes += 1
        super().push(trajectories)

    def state_dict(self):
        return self.pushes

    def load_state_dict(self, state):
        self.pushes = state


def test_a_held_object_is_saved_once_with_what_it_keeps():
    def edit(steps, policy):
        buffers.append(buffer := Counting(1000))
        steps[2:4] = (
            stock.data_pusher(policy.cfg, buffer),
            stock.OffPolicyLearner(policy.cfg, policy.learn_mode, buffer),
        )

    buffers, config = [], short("dqn", run_dir="run", max_env_step=128)
    train(config, edit)
    resume(config | {"max_env_step": 320}, edit)
    assert (buffers[1].pushes, len(buffers[1])) == (5, 320)
    states = read_checkpoint("run/ckpt/latest.safetensors")["task"]["middleware"]["learner"][0]
    assert [name for name in states if "Counting" in name] == ["Counting"]


def test_what_is_held_only_from_setup_on_is_refused():
    class Late:
        def setup(self, ctx):
            self.holds = [Counting(1)]

        def __call__(self, ctx):
            pass

    with pytest.raises(PipelineError, match="Late changes `holds` in its setup"):
        train(short("ppo"), lambda steps, _: steps.append(Late()))


@pytest.mark.parametrize("replay", [{}, {"nstep": 3, "prioritized": True}])
def test_the_distributional_example_is_short_and_learns(replay):
    assert len((EXAMPLES / "c51.py").read_text().splitlines()) < 80
    learn = {"atoms": 11, "updates": 32, "learning_rate": 3e-3, "discount": 0.1}
    config = short("dqn", env=quiz("Guess"), learn=learn, replay=replay, eval={"every": None, "episodes": 10})
    assert ding_like.train(config | {"algo": "ding_like.example.c51:C51"})["eval_return"] == 5
