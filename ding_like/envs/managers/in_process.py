"""Several plain envs in this process: the `base` manager, and what each worker of `subprocess` runs."""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ding_like.envs import contract
from ding_like.envs.actions import action_adapter
from ding_like.envs.adapters.atari import GAME_GOES_ON
from ding_like.envs.adapters.wrappers import find_recorder, recorded_steps
from ding_like.envs.attributes import call_attribute, get_attribute, layers, own_attribute, set_attribute
from ding_like.envs.buffers import Buffers, fingerprint
from ding_like.envs.generator_states import dump_globals, dump_own, load_globals, load_own
from ding_like.envs.global_generators import OwnGenerators
from ding_like.envs.managers.protocol import ENV_FAILURES, Event, Fault, Job, Phase, Start
from ding_like.envs.managers.watchdog import Announce
from ding_like.envs.own_state import dump_state, load_state, offers_state
from ding_like.envs.reachable import can_reach_global_generators
from ding_like.envs.scores import Episode, chosen_info, info_row, recorded_score
from ding_like.envs.sharing import claim, release, seed_own_generators
from ding_like.envs.spaces import MASK
from ding_like.errors import DingLikeError, RunError

_NUMBER = (float, int)
_STEPS_BETWEEN_STARTS, _SECONDS_BETWEEN_STARTS = 4096, 0.1
"""A `Start` costs some twenty steps of CartPole, so an env reports one only after so many steps, or seconds an env."""


class _Ending(NamedTuple):
    info: dict[str, float]
    score: float | None = None
    """What the env has recorded."""
    goes_on: bool | None = False
    """Whether only a life has ended, and the score goes on. None if the next reset will show that."""


_PLAIN_ENDING = _Ending({})


class InProcessManager:
    """Steps plain envs in turn. A finished env is reset within the same step, so no transition joins two episodes."""

    def __init__(self, job: Job, buffers: Buffers, announce: Announce | None = None, each_step: bool = True) -> None:
        """Without `each_step`, the caller announces the steps of all the envs as one."""
        self.buffers, self._job, self._announce = buffers, job, announce
        self._announce_step = announce if each_step else None
        count = len(job.indices)
        job.recipe.import_modules()
        self._generators = OwnGenerators(count)
        self._may_draw, self._examined = False, set[Any]()
        """Whether a step may use a global generator, and the kinds of env that have been examined for that."""
        self._recorders: list[Any] = [None] * count
        self._envs: list[Any] = [None] * count
        self._playing: list[int] = []
        self._scores, self._began = [0.0] * count, [0] * count
        self._next_start = [(0, 0.0)] * count
        """The step and the time from which each env's next reset is reported."""
        self._steps = 0
        self._cap: int | None = None
        self._phase = Phase.IDLE
        self._adapt = action_adapter(job.spaces.action)
        self._pairs = list(zip(buffers.now, buffers.next, strict=True))
        leaf = job.spaces.leaves[0]
        # One array and no mask is the common case, and `step` and `_reset` have a short cut for it.
        self._plain = (None if leaf.path or job.spaces.mask else leaf.space.shape), leaf.space.dtype

    def start(self, seeds: Mapping[int, int], steps: int, cap: int | None) -> list[Event]:
        self._steps, self._cap = steps, cap
        return self._begin(seeds, self._start)

    def restore(self, saved: Mapping[int, dict[str, Any]], steps: int) -> list[Event]:
        self._steps = steps
        return self._begin(saved, self._restore)

    def pause(self, indices: Sequence[int], close: bool) -> list[Event]:
        rows = {index - self._job.indices.start for index in indices if index in self._job.indices}
        self._playing = [row for row in self._playing if row not in rows]
        for row in rows if close else ():
            with self._generators, suppress(*ENV_FAILURES):
                self._close(row)
        return []

    def dump(self) -> list[dict[str, Any] | str | None]:
        dumped: list[dict[str, Any] | str | None] = []
        for row, env in enumerate(self._envs):
            try:
                with self._generators:
                    self._enter(row, Phase.CALL)
                    state = (
                        {"state": dump_state(env), "generators": self._generators_of(row)}
                        if offers_state(env)
                        else None
                    )
                dumped.append(state and state | {"score": float(self._scores[row]), "began": self._began[row]})
            except Exception as error:
                dumped.append(f"{error!r:.200}")
        return dumped

    def step(self) -> list[Event]:
        generators = self._generators
        if self._may_draw:
            with generators:
                return self._step(generators.switch)
        before, events = generators.position(), self._step(None)
        self._may_draw = generators.position() != before  # in case the bytecode check missed a use
        return events

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        self._may_draw = self._may_draw or can_reach_global_generators((args, kwargs))
        return self._each(lambda env: call_attribute(env, name, args, kwargs), name)

    def read(self, fn: Callable[[Any], Any]) -> list[Any]:
        return self._each(fn, "its attributes")

    def set_attr(self, name: str, value: Any) -> list[bool]:
        self._job.attributes[name] = value
        self._may_draw = self._may_draw or can_reach_global_generators(value)
        return self._each(lambda env: set_attribute(env, name, value), name)

    def close(self) -> None:
        with self._generators, ExitStack() as stack:
            for row in reversed(range(len(self._envs))):
                stack.callback(self._close, row)

    def _begin(self, given: Mapping[int, Any], begin: Callable[[int, Any], Start | None]) -> list[Event]:
        events: list[Event] = []
        with self._generators:
            for index, value in given.items():
                row = index - self._job.indices.start
                try:
                    self._scores[row], self._began[row] = 0.0, self._steps
                    events += filter(None, [begin(row, value)])
                    if self._playing[(place := bisect_left(self._playing, row)) : place + 1] != [row]:
                        self._playing.insert(place, row)
                except ENV_FAILURES as error:
                    events.append(self._lose(row, self._phase, error))
        return events

    def _start(self, row: int, seed: int) -> Start | None:
        if self._envs[row] is None:
            self._generators.seed(row, seed + 1)
            self._build(row)
        self._seed(row, seed)
        generators = self._generators_of(row) if self._job.reports_starts else None
        self._reset(row, seed)
        return None if generators is None else self._report_start(row, True, generators)

    def _seed(self, row: int, seed: int) -> None:
        self._generators.seed(row, seed)  # a constructor may have given every copy the same seed
        seed_own_generators(self._envs[row], seed)

    def _restore(self, row: int, saved: dict[str, Any]) -> None:
        self._enter(row, Phase.RESET)
        if "state" in saved:
            load_state(self._envs[row], saved["state"])
            self._scores[row], self._began[row] = saved["score"], saved["began"]
        elif saved["is_seeded"]:
            self._seed(row, saved["seed"])
        load_own(self._envs[row], saved["generators"]["own"])
        load_globals(saved["generators"])
        self._generators.keep(row)
        if "state" not in saved:
            self._reset(row, saved["seed"] if saved["is_seeded"] else None)

    def _generators_of(self, row: int) -> dict[str, Any]:
        self._enter(row, Phase.RESET)
        return {"own": dump_own(self._envs[row]), **(dump_globals() if self._may_draw else {})}

    def _report_start(self, row: int, is_seeded: bool, generators: dict[str, Any]) -> Start:
        seconds = _SECONDS_BETWEEN_STARTS * len(self._envs)
        self._next_start[row] = self._steps + _STEPS_BETWEEN_STARTS, time.monotonic() + seconds
        seen = fingerprint([leaf[row : row + 1] for leaf in self.buffers.now])
        return Start(self._job.indices[row], is_seeded, generators, seen)

    def _step(self, switch_generators: Callable[[int], None] | None) -> list[Event]:
        self._steps += 1
        buffers, envs, scores, announce = self.buffers, self._envs, self._scores, self._announce_step
        first, rewards, (shape, dtype) = buffers.next[0], buffers.reward, self._plain
        offset, stepping, kept_info = self._job.indices.start, Phase.STEP, self._job.spaces.step_info
        buffers.terminated.fill(False)
        buffers.truncated.fill(False)
        actions = self._adapt(buffers.action)
        events: list[Event] = []
        ended: dict[int, _Ending] = {}
        for row in self._playing:
            try:
                if announce:
                    announce(offset + row, stepping)
                if switch_generators:
                    switch_generators(row)
                result = envs[row].step(actions[row])
                if type(result) is not tuple or len(result) != 5 or type(result[4]) is not dict:
                    result = contract.step_result(result)
                obs, reward, terminated, truncated, info = result
                if type(terminated) is not bool or type(truncated) is not bool:
                    terminated, truncated = _flag(terminated, "terminated"), _flag(truncated, "truncated")
                if type(obs) is np.ndarray and obs.shape == shape and obs.dtype is dtype and MASK not in info:
                    first[row] = obs
                else:
                    self._write(buffers.next, row, obs, info, terminated, truncated)
                if type(reward) is not float and not isinstance(reward, _NUMBER):
                    reward = contract.number(reward, "reward")
                rewards[row] = reward
                scores[row] += reward
                if kept_info:
                    buffers.info[row] = info_row(info, kept_info)
                if terminated or truncated:
                    buffers.terminated[row], buffers.truncated[row] = terminated, truncated
                    ended[row] = self._ending(row, info)  # now, since envs may share one dict
            except ENV_FAILURES as error:
                events.append(self._lose(row, Phase.STEP, error))
        for now, following in self._pairs:
            now[:] = following
        if self._cap is not None and self._steps >= self._cap:
            cut = [row for row in self._playing if self._steps - self._began[row] >= self._cap]
            ended |= {row: ended.get(row, _PLAIN_ENDING)._replace(goes_on=False) for row in cut}
        for row, ending in ended.items():
            events += self._end(row, ending)
        return events

    def _build(self, row: int) -> None:
        self._enter(row, Phase.BUILD)
        recipe = self._job.recipe.for_env(self._job.indices[row])
        claim(env := recipe.make())
        self._envs[row], self._recorders[row] = env, find_recorder(env)
        recipe.take_over_wrappers(env)
        contract.check_spaces(env, self._job.spaces, self._job.name)
        for name, value in self._job.attributes.items():
            set_attribute(env, name, value)
        if (kind := (id(recipe.source), *map(type, layers(env)))) not in self._examined:
            self._examined.add(kind)
            self._may_draw = self._may_draw or can_reach_global_generators(env)

    def _reset(self, row: int, seed: int | None = None) -> None:
        self._enter(row, Phase.RESET)
        obs, info = contract.reset_result(self._envs[row].reset(seed=seed))
        if type(obs) is np.ndarray and (obs.shape, obs.dtype) == self._plain and MASK not in info:
            self.buffers.now[0][row] = obs
        else:
            self._write(self.buffers.now, row, obs, info)

    def _ending(self, row: int, info: Mapping[str, Any]) -> _Ending:
        recorder = self._recorders[row]
        if not (info or recorder):
            return _PLAIN_ENDING
        score = recorded_score(info, own_attribute(recorder, "_stats_key", "episode") if recorder else "episode")
        goes_on = GAME_GOES_ON in info or (None if recorder and score is None else False)
        return _Ending(chosen_info(info, self._job.info_keys), score, goes_on)

    def _end(self, row: int, ending: _Ending) -> Iterator[Event]:
        goes_on, fault, generators = ending.goes_on, None, None
        if self._cap is None or goes_on is not False:
            # A wrapper may end an episode at each lost life, without a reset of the recorder inside it.
            before = recorded_steps(self._recorders[row]) if goes_on is None else 0
            step, moment = self._next_start[row]
            try:
                if self._job.reports_starts and not goes_on and (self._steps >= step or time.monotonic() >= moment):
                    generators = self._generators_of(row)
                self._reset(row)
                goes_on = recorded_steps(self._recorders[row]) >= before > 0 if goes_on is None else goes_on
            except ENV_FAILURES as error:
                fault = self._lose(row, Phase.RESET, error)._replace(stepped=True)
        if not goes_on:
            score = self._scores[row] if ending.score is None else ending.score
            yield Episode(self._job.indices[row], float(score), self._steps - self._began[row], ending.info)
            self._scores[row], self._began[row] = 0.0, self._steps
        if fault is not None:
            yield fault
        elif generators is not None and not goes_on:
            yield self._report_start(row, False, generators)
        elif self._cap is not None and not goes_on:
            self._playing.remove(row)
            if self._job.spaces.mask:  # the policy still chooses an action for this env, which is not applied
                self.buffers.now[-1][row] = self.buffers.next[-1][row] = True

    def _write(
        self,
        arrays: list[NDArray[Any]],
        row: int,
        obs: Any,
        info: Any,
        terminated: bool = False,
        truncated: bool = False,
    ) -> None:
        spaces = self._job.spaces
        contract.write_observation(arrays, row, spaces, obs)
        if (spaces.mask == "method" and terminated) or (
            spaces.mask == "info" and (terminated or truncated) and info.get(MASK) is None
        ):
            arrays[-1][row] = False
        elif spaces.mask == "method":
            contract.write_mask(arrays[-1][row], get_attribute(self._envs[row], "action_masks")(), spaces)
        elif spaces.mask:
            contract.write_mask(arrays[-1][row], contract.find_mask(spaces, obs, info), spaces)
        else:
            contract.refuse_late_mask(spaces, info)

    def _lose(self, row: int, phase: Phase, error: BaseException) -> Fault:
        index = self._job.indices[row]
        if isinstance(error, contract.Breach):
            raise RunError(f"{self._job.where(index, self._steps)}: {error}") from None
        if isinstance(error, DingLikeError):
            raise error
        fault = Fault.of(index, phase, error, self._job.timeouts)
        self._playing = [other for other in self._playing if other != row]
        with suppress(*ENV_FAILURES):
            self._close(row)
        return fault

    def _each(self, fn: Callable[[Any], Any], name: str) -> list[Any]:
        results = []
        for row, index in enumerate(self._job.indices):
            try:
                with self._generators:
                    self._enter(row, Phase.CALL)
                    results.append(fn(self._envs[row]))
            except DingLikeError:
                raise
            except ENV_FAILURES as error:
                fault = Fault.of(index, Phase.CALL, error, self._job.timeouts)
                raise RunError(
                    f"{self._job.where(index, self._steps)}, {fault.reason} for {name!r}.\n{fault.trace}"
                ) from None
        return results

    def _close(self, row: int) -> None:
        env, self._envs[row] = self._envs[row], None
        if env is not None:
            release(env)
            self._enter(row, Phase.CLOSE)
            env.close()

    def _enter(self, row: int, phase: Phase) -> None:
        self._phase = phase
        if self._generators.is_entered:
            self._generators.switch(row)
        if self._announce:
            self._announce(self._job.indices[row], phase)


def _flag(value: Any, name: str) -> bool:
    return bool(value if type(value) is np.bool_ else contract.number(value, name))
