"""The `native` manager: one Gymnasium vector env, in any autoreset mode."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from numpy.typing import NDArray

from ding_like.envs import contract
from ding_like.envs.actions import batch_adapter
from ding_like.envs.adapters.env_pool import SeededPool
from ding_like.envs.adapters.tensor_env import TensorStep
from ding_like.envs.attributes import call_attribute, get_attribute, has_attribute, set_attribute
from ding_like.envs.buffers import Buffers
from ding_like.envs.global_generators import OwnGenerators, seed_globals
from ding_like.envs.managers.protocol import ENV_FAILURES, Event, Fault, Job, Phase
from ding_like.envs.scores import Episode, chosen_info, info_row, recorded_score
from ding_like.envs.sharing import claim, give_own_spaces, release, seed_own_generators
from ding_like.envs.spaces import MASK
from ding_like.errors import ConfigError, DingLikeError, RunError

_ALL = slice(None)


class VectorManager:
    """Steps a vector env.

    In NEXT_STEP mode the step after an episode's end only resets that env, so its row is filler and not `valid`.
    """

    def __init__(self, job: Job) -> None:
        count = len(job.indices)
        self.buffers, self._job = Buffers(job.spaces, count), job
        self._env: Any = None
        job.recipe.import_modules()
        self._generators = OwnGenerators(count + 1)
        """A generator state for each plain env in the vector env, and a last one for the vector env itself."""
        self._adapt = batch_adapter(job.spaces.action)
        self._scores, self._lengths = np.zeros(count), np.zeros(count, np.int64)
        self._rewards, self._filler = np.zeros(count), np.zeros(count, bool)
        self._steps = 0
        self._cap: int | None = None

    def start(self, seeds: Mapping[int, int], steps: int, cap: int | None) -> list[Event]:
        self._steps, self._cap, phase = steps, cap, Phase.BUILD
        for counts in (self._scores, self._lengths, self._filler):
            counts.fill(0)
        own = [seeds[index] for index in self._job.indices]
        try:
            with self._own_generators():
                if self._env is None:
                    seed_globals(own[0] + 1)
                    self._build()
                phase = Phase.RESET
                self._write(self.buffers.now, *contract.reset_result(self._env.reset(seed=self._seed(own))))
        except ENV_FAILURES as error:
            return self._lose(phase, error)
        return []

    def step(self) -> list[Event]:
        self._steps += 1
        try:
            with self._own_generators():
                return self._step()
        except ENV_FAILURES as error:
            return self._lose(Phase.STEP, error)

    def obs_on_device(self) -> Any:
        """This and the next are for an env of tensors, and leave the buffers as they are."""
        return self._env.obs

    def step_on_device(self, action: Any) -> TensorStep | list[Event]:
        self._steps += 1
        try:
            with self._own_generators():
                step: TensorStep = self._env.advance(action)
        except ENV_FAILURES as error:
            return self._lose(Phase.STEP, error)
        return step

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Call a method of each env. A vector env without separate env objects gives a single result."""
        with self._own_generators():
            if has_attribute(self._env, "call"):
                return list(call_attribute(self._env, "call", (name, *args), kwargs))
            return [call_attribute(self._env, name, args, kwargs)]

    def read(self, fn: Callable[[Any], Any]) -> list[Any]:
        return [fn(env) for env in [*vars(self._env.unwrapped).get("envs", ()), self._env]]

    def set_attr(self, name: str, value: Any) -> list[bool]:
        if not has_attribute(self._env, "set_attr"):
            return [set_attribute(self._env, name, value)]
        call_attribute(self._env, "set_attr", (name, [value] * len(self._job.indices)), {})
        return [True]

    def close(self) -> None:
        env, self._env = self._env, None
        if env is not None:
            release(env)
            env.close()

    @contextmanager
    def _own_generators(self) -> Iterator[None]:
        with self._generators:
            self._generators.switch(len(self._job.indices))
            yield

    def _seed(self, seeds: list[int]) -> int | list[int]:
        """Seed the envs as any other manager would, and return the `seed` argument for `reset`."""
        inner = self._env.unwrapped
        if isinstance(inner, SyncVectorEnv):
            for row, seed in enumerate(seeds):
                self._generators.seed(row, seed)
                seed_own_generators(inner.envs[row], seed)
        elif isinstance(inner, AsyncVectorEnv):  # its processes are forks, which would all draw the same numbers
            inner.set_attr("_seeded_globals", list(map(_SeedsOnArrival, seeds)))
        self._generators.seed(len(seeds), seeds[0] + 2)
        return seeds if isinstance(inner, SyncVectorEnv | AsyncVectorEnv | SeededPool) else seeds[0]

    def _build(self) -> None:
        job = self._job
        claim(env := job.recipe.make_vector(len(job.indices)))
        self._env = env
        job.recipe.take_over_wrappers(env)
        if self._env.num_envs != len(job.indices):
            raise ConfigError(
                f"the vector env holds {self._env.num_envs} envs, but this {job.name} steps {len(job.indices)}. "
                "Give its function a parameter `num_envs`, which then gets each node's share."
            )
        contract.check_spaces(self._env, job.spaces, job.name)
        # Read the mode now: SyncVectorEnv writes it into its envs' class, where the next vector env may overwrite it.
        self._mode = AutoresetMode(self._env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        if isinstance(inner := env.unwrapped, SyncVectorEnv):
            for plain in inner.envs:
                give_own_spaces(plain)
            inner.envs = [_WithOwnGenerators(it, self._generators, row) for row, it in enumerate(inner.envs)]
        if type(self._env) is SyncVectorEnv:
            # DISABLED needs no filler rows, and SAME_STEP loses the final observation of an env that reuses its arrays.
            self._env.autoreset_mode = self._mode = AutoresetMode.DISABLED
        for name, value in job.attributes.items():
            self.set_attr(name, value)

    def _step(self) -> list[Event]:
        buffers, filler = self.buffers, self._filler
        obs, reward, terminated, truncated, info = contract.step_result(self._env.step(self._adapt(buffers.action)))
        contract.write(self._rewards, reward, "reward")
        contract.write(buffers.terminated, terminated, "terminated")
        contract.write(buffers.truncated, truncated, "truncated")
        self._write(buffers.next, obs, info)
        for now, following in zip(buffers.now, buffers.next, strict=True):
            now[:] = following
        done = (buffers.terminated | buffers.truncated) & ~filler
        self._rewards[filler] = 0
        buffers.reward[:], buffers.valid[:] = self._rewards, ~filler
        buffers.terminated[filler], buffers.truncated[filler] = False, True
        self._scores += self._rewards
        self._lengths += buffers.valid

        self._keep_info(info, range(len(done)))
        ended = np.flatnonzero(done if self._cap is None else done | (self._lengths == self._cap))
        if self._mode is AutoresetMode.NEXT_STEP:
            self._filler = done
            if self._job.spaces.mask:
                buffers.now[-1][done] = True
        elif self._mode is AutoresetMode.SAME_STEP:
            for row in np.flatnonzero(done).tolist():
                self._write_final(row, info)
                self._keep_info(info.get("final_info", info), [row])
            info = {key: info[key] for key in ("episode", "_episode") if key in info} | info.get("final_info", info)
        events: list[Event] = list(self._episodes(ended.tolist(), info))
        if self._mode is AutoresetMode.DISABLED and done.any():
            self._reset_only(done)
        return events

    def _keep_info(self, info: Mapping[str, Any], rows: Iterable[int]) -> None:
        for row in rows if (keys := self._job.spaces.step_info) else ():
            self.buffers.info[row] = info_row(_part_of(info, keys, row), keys)

    def _episodes(self, rows: list[int], info: Mapping[str, Any]) -> Iterator[Episode]:
        keys = self._job.info_keys
        for row in rows:
            own = _part_of(info, ("episode", *keys), row)
            score = float(self._scores[row]) if (recorded := recorded_score(own)) is None else recorded
            yield Episode(self._job.indices[row], score, int(self._lengths[row]), chosen_info(own, keys))
        self._scores[rows], self._lengths[rows] = 0, 0

    def _reset_only(self, done: NDArray[np.bool_]) -> None:
        obs, info = contract.reset_result(self._env.reset(options={"reset_mask": done.copy()}))
        fresh = [np.empty_like(array) for array in self.buffers.now]
        self._write(fresh, obs, info)
        for now, new in zip(self.buffers.now, fresh[: len(self._job.spaces.leaves)], strict=False):
            if not np.array_equal(now[~done], new[~done], equal_nan=True):
                raise contract.Breach("its autoreset mode is DISABLED, but reset() changed envs outside `reset_mask`")
        for now, new in zip(self.buffers.now, fresh, strict=True):
            now[done] = new[done]

    def _write(self, arrays: list[NDArray[Any]], obs: Any, info: Mapping[str, Any]) -> None:
        spaces = self._job.spaces
        contract.write_observation(arrays, _ALL, spaces, obs)
        if spaces.mask:
            masks = _ask_masks(self._env) if spaces.mask == "method" else contract.find_mask(spaces, obs, info)
            if isinstance(masks, np.ndarray) and masks.dtype != object:
                contract.write_mask(arrays[-1], masks, spaces)
                return
            if isinstance(masks, Mapping) or (spaces.mask == "obs" and isinstance(masks, tuple)):  # batched by leaf
                has_one = info.get(f"_{MASK}", [True] * len(arrays[-1]))
                masks = [_row(masks, row) if given else None for row, given in enumerate(has_one)]
            for target, mask in zip(arrays[-1], masks, strict=True):
                contract.write_mask(target, np.zeros_like(target) if mask is None else mask, spaces)
        else:
            contract.refuse_late_mask(spaces, info)

    def _write_final(self, row: int, info: Mapping[str, Any]) -> None:
        spaces, arrays = self._job.spaces, self.buffers.next
        if (final := _of_row(info, "final_obs", row)) is None:
            raise contract.Breach("its autoreset mode is SAME_STEP, but its info lacks the key 'final_obs'")
        contract.write_observation(arrays, row, spaces, final)
        if spaces.mask:
            # After the reset, action_masks() no longer knows the final mask.
            mask = final.get(MASK) if spaces.mask == "obs" else _of_row(info.get("final_info", {}), MASK, row)
            contract.write_mask(arrays[-1][row], np.zeros_like(arrays[-1][row]) if mask is None else mask, spaces)

    def _lose(self, phase: Phase, error: BaseException) -> list[Event]:
        first, *others = indices = self._job.indices
        if isinstance(error, contract.Breach):
            where = f"the vector env of {self._job.name} envs {first} to {indices[-1]}, at its step {self._steps}"
            raise RunError(f"{where}: {error}") from None
        if isinstance(error, DingLikeError):
            raise error
        fault = Fault.of(first, phase, error, self._job.timeouts)
        with suppress(*ENV_FAILURES):
            self.close()
        return [fault._replace(reason=f"is in a vector env that {fault.reason}"), *(Fault(env, None) for env in others)]


class _WithOwnGenerators(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gym.Env[Any, Any], generators: OwnGenerators, row: int) -> None:
        super().__init__(env)
        self._switch = partial(generators.switch, row)

    def reset(self, **kwargs: Any) -> Any:
        self._switch()
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        self._switch()
        return self.env.step(action)


class _SeedsOnArrival(int):
    """Seeds the global generators of the process that unpickles it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return seed_globals, (int(self),)


def _ask_masks(env: Any) -> Any:
    """`action_masks()` of the vector env itself, or of each env in it."""
    if has_attribute(env, "action_masks"):
        return get_attribute(env, "action_masks")()
    return get_attribute(env, "call")("action_masks")


def _part_of(info: Mapping[str, Any], keys: Iterable[str], row: int) -> dict[str, Any]:
    """One env's values, for the names in a vector env's `info` with which one of the dotted `keys` begins."""
    return {name: _of_row(info, name, row) for name in info if any(f"{key}.".startswith(f"{name}.") for key in keys)}


def _of_row(info: Mapping[str, Any], key: str, row: int) -> Any:
    """Return one env's value for `key`, or None.

    The info has an array for `key`, and `_key` says which envs gave it.
    """
    if key not in info or (f"_{key}" in info and not info[f"_{key}"][row]):
        return None
    return _row(info[key], row)


def _row(batch: Any, row: int) -> Any:
    if isinstance(batch, Mapping):
        return {key: _of_row(batch, key, row) for key in batch if not (str(key)[:1] == "_" and key[1:] in batch)}
    if isinstance(batch, tuple):
        return tuple(_row(part, row) for part in batch)
    return batch if np.isscalar(batch) or getattr(batch, "ndim", 1) == 0 else batch[row]  # one may serve them all
