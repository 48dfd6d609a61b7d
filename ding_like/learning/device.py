"""Which device a learner trains on, and a collector acts on."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from ding_like.errors import ConfigError
from ding_like.learning.algorithm import Algorithm
from ding_like.learning.arithmetic import estimate_arithmetic

logger = logging.getLogger("ding_like")

WORTH_A_GPU = 200_000_000
"""The multiplications per minibatch forward pass from which a GPU is used.

Both limits are estimates, and were not measured on a GPU.
"""
WORTH_A_GPU_WITH_CONVOLUTIONS = 20_000_000
"""Lower, because such a model also has much to do in each pixel beside its multiplications."""


def device_for(policy: Algorithm) -> torch.device:
    """The device of the only learner, or of the lead."""
    name = policy.cfg.learn.device
    if name == "auto":
        device, reason = _choose(policy)
        logger.info("The learner trains on %s, because %s (learn.device: auto).", device, reason)
        return device
    return torch.device("cpu") if name == "cpu" else checked_gpu(name, _first_index(name))


def acting_device(name: str) -> torch.device:
    """The device that `collect.device` names."""
    return torch.device("cpu") if name == "cpu" else checked_gpu(name, _first_index(name), "collect.device")


def generators_for(device: torch.device) -> list[torch.Generator]:
    """torch's global ones, for the CPU and for `device`."""
    if device.type != "cuda":
        return [torch.default_generator]
    torch.cuda.init()
    return [torch.default_generator, torch.cuda.default_generators[device.index]]


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Have torch draw from this seed for a while, on the CPU and on `device`, and then go on where it was."""
    generators = generators_for(device)
    states = [it.get_state() for it in generators]
    try:
        for generator in generators:
            generator.manual_seed(seed)
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def checked_gpu(name: str, index: int, key: str = "learn.device") -> torch.device:
    """Return GPU `index`, or raise if it does not work. `name` is the config's value for `key`."""
    device = torch.device("cuda", index)
    if problem := _problem_with(device):
        others = "auto or cpu" if name != "auto" and key == "learn.device" else "cpu"
        raise ConfigError(f"{key} is {name!r}, but {problem}. Set it to {others}, or to a GPU that works.")
    return device


def allowed_gpus(name: str) -> list[tuple[int, str]]:
    """The number and UUID of each GPU that a learner in this process may take, counting up from `learn.device`."""
    return [(index, gpu_uuid(index)) for index in range(_first_index(name), _count_gpus())]


def gpu_uuid(index: int) -> str:
    """Return the GPU's UUID.

    Unlike its index, that is the same in every process, even under Slurm or in a container.
    """
    return str(torch.cuda.get_device_properties(index).uuid)


def assign_gpus(leads: str, allowed: Sequence[Sequence[tuple[int, str]]]) -> list[int]:
    """For each further learner, the number of a GPU that no other learner has. `leads` is the UUID of the lead's."""
    taken, numbers = {leads}, {}
    for place, gpus in sorted(enumerate(allowed), key=lambda entry: len(entry[1])):  # those with no choice first
        if not (free := [(index, uuid) for index, uuid in gpus if uuid not in taken]):
            found = f"the {len(gpus)} that it sees are taken by other learners" if gpus else "it sees none"
            raise ConfigError(
                f"the first learner has a GPU, so learner {place + 1} needs one of its own, but {found}. "
                "Give it one, use fewer learners, or set learn.device to cpu."
            )
        numbers[place], uuid = free[0]
        taken.add(uuid)
    return [numbers[place] for place in range(len(allowed))]


def _choose(policy: Algorithm) -> tuple[torch.device, str]:
    """Return the device for `auto`, and the reason.

    No timing is used, so a run repeats. The model's size is checked first, since even counting the GPUs starts CUDA's
    driver.
    """
    if policy.spaces.device not in (None, "cpu"):
        return torch.device(policy.spaces.device), "the env is there"
    work, gpu = estimate_arithmetic(policy), torch.device("cuda", 0)
    limit = WORTH_A_GPU_WITH_CONVOLUTIONS if work.has_convolutions else WORTH_A_GPU
    size = f"a minibatch takes {work.multiplications / 1e6:,.1f} million multiplications"
    if work.multiplications < limit:
        return torch.device("cpu"), f"{size}, too few for a GPU"
    if problem := _problem_with(gpu):
        return torch.device("cpu"), problem
    return gpu, size


def _problem_with(gpu: torch.device) -> str | None:
    # torch warns at length of an old driver or an unsupported GPU. The first line of that goes into the answer.
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        if gpu.index >= (count := _count_gpus()):
            if not torch.backends.cuda.is_built():
                return f"torch {torch.__version__} has no CUDA support"
            return f"torch sees {count} GPU(s)" + (f" ({_first_line(warned[0].message)})" if warned else "")
        try:
            _multiply_on(gpu)
        except Exception as error:  # torch's errors from starting CUDA have no narrower common class
            return f"a trial operation on {gpu} failed ({_first_line(error)})"
    return None


def _multiply_on(gpu: torch.device) -> None:
    """Try an operation on the GPU. torch also lists GPUs that it has no kernels for, or that another process holds."""
    ones = torch.ones(2, 2, device=gpu)
    (ones @ ones).sum().item()  # CUDA may report an error only when the result is read


def _count_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _first_index(name: str) -> int:
    return int(name.partition(":")[2] or 0)


def _first_line(message: object) -> str:
    return str(message).strip().partition("\n")[0]
