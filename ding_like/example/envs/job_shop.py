"""A job shop, drawn anew for each episode. Every job visits every machine once, in an order of its own."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary


class JobShop(gym.Env[dict[str, Any], Any]):
    """An action books a job's next operation after its machine's last. The return is minus a tenth of the makespan."""

    def __init__(self, jobs: int = 6, machines: int = 4) -> None:
        self.jobs, self.machines = jobs, machines
        self.action_space = Discrete(jobs)
        self.observation_space = Dict(jobs=Box(-np.inf, np.inf, (jobs, 5)), action_mask=MultiBinary(jobs))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        self.route = self.np_random.random((self.jobs, self.machines)).argsort(1)
        self.work = self.np_random.integers(1, 10, (self.jobs, self.machines))  # by job and machine; 0 once booked
        self.booked, self.job_free = np.zeros((2, self.jobs), int)
        self.machine_free = np.zeros(self.machines, int)
        return self._observe(), {}

    def step(self, action: int) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        if self.booked[action] == self.machines:
            raise ValueError(f"job {action} has no operation left")
        machine, before = self.route[action, self.booked[action]], self.job_free.max()
        end = max(self.job_free[action], self.machine_free[machine]) + self.work[action, machine]
        self.job_free[action] = self.machine_free[machine] = end
        self.work[action, machine] = 0
        self.booked[action] += 1
        makespan = int(max(before, end))
        return self._observe(), float(before - makespan) / 10, not self.work.any(), False, {"makespan": makespan}

    def _observe(self) -> dict[str, Any]:
        rows, unfinished = np.arange(self.jobs), self.booked < self.machines
        machine = self.route[rows, np.minimum(self.booked, self.machines - 1)]
        start = np.maximum(self.job_free, self.machine_free[machine])
        delay = start - start.min(where=unfinished, initial=start.max())
        slack = self.job_free.max() - start
        features = [self.work[rows, machine], delay, slack, self.work.sum(1), self.work.sum(0)[machine]]
        jobs = np.array(features, np.float32).T * unfinished[:, None] / 10
        return {"jobs": jobs, "action_mask": unfinished.astype(np.int8)}
