"""A collector of your own: DQN explores by repeating a random action (Dabney et al., 2021)."""

from typing import Any

import numpy as np

from ding_like.config import compile_config, generator
from ding_like.data import ReplayBuffer, Rollout
from ding_like.envs import EnvBatch, make_envs
from ding_like.framework import OnlineRLContext, Role, tag, task
from ding_like.framework import middleware as stock
from ding_like.policy import DQNPolicy


@tag(Role.COLLECTOR, reads=["weights", "collect_kwargs"], writes=["trajectories", "env_step"])
class RepeatingCollector:
    def __init__(self, cfg: Any, policy: DQNPolicy, envs: EnvBatch) -> None:
        self.cfg, self.policy, self.envs, self.holds = cfg, policy, envs, [envs]

    def setup(self, ctx: Any) -> None:
        self.indices = task.seat.share(self.cfg.env.num)
        self.envs.open(self.indices)
        self.envs.reset(self.envs.next_run)
        self.action, self.repeats_left = np.zeros((2, len(self.indices)), np.int64)

    def state_dict(self) -> dict[str, Any]:
        pairs = zip(self.action.tolist(), self.repeats_left.tolist(), strict=True)
        return {"by_env": dict(zip(self.indices, pairs, strict=True))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for row, index in enumerate(self.indices):
            self.action[row], self.repeats_left[row] = state["by_env"].get(index, (0, 0))

    def close(self) -> None:
        self.envs.close()

    def __call__(self, ctx: Any) -> None:
        actor, rollout = self.policy.collect_mode, Rollout(self.cfg.collect.n_sample // self.cfg.env.num)
        actor.load(ctx.weights)
        # A generator for each env, so that the result does not depend on the number of collectors.
        rngs = [generator(self.cfg.seed, "repeats", index, ctx.total_step) for index in self.indices]
        for step in range(rollout.steps):
            greedy = self.policy.exploit(actor.forward(self.envs.seen))
            for row in np.flatnonzero(self.repeats_left == 0):
                rng = rngs[row]
                explores = rng.random() < ctx.collect_kwargs["eps"]
                self.action[row] = rng.integers(self.policy.outputs["q"][0]) if explores else greedy[row]
                self.repeats_left[row] = min(rng.zipf(2), 100) if explores else 1
            rollout.put(step, {**self.envs.seen, "action": self.action})
            for episode in self.envs.step(self.action):
                task.log({"collect/return": episode.score})
            rollout.put(step, outcome := self.envs.outcome)
            self.repeats_left = np.where(outcome["terminated"] | outcome["truncated"], 0, self.repeats_left - 1)
            ctx.env_step += int(outcome["valid"].sum())
        ctx.trajectories = rollout.tree()


def main() -> None:
    cfg = compile_config({"algo": "dqn", "env": {"id": "MountainCar-v0"}, "replay": {"nstep": 1}})
    with task.start(ctx=OnlineRLContext()):
        collector_env, evaluator_env = make_envs(cfg)
        policy, buffer = DQNPolicy(cfg, collector_env.spaces), ReplayBuffer(cfg.replay.size)
        task.use(stock.eps_greedy_handler(cfg))
        task.use(RepeatingCollector(cfg, policy, collector_env))
        task.use(stock.data_pusher(cfg, buffer))
        task.use(stock.OffPolicyLearner(cfg, policy.learn_mode, buffer))
        task.use(stock.interaction_evaluator(cfg, policy.eval_mode, evaluator_env))
        task.use(stock.CkptSaver(cfg, policy))
        task.use(stock.online_logger(cfg))
        task.use(stock.termination_checker(cfg))
        task.run()


if __name__ == "__main__":
    main()
