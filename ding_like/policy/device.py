"""Which device a learner trains on."""

from typing import TYPE_CHECKING

import torch

from ding_like.errors import ConfigError

if TYPE_CHECKING:
    from ding_like.policy.base import Policy


def device_for(policy: "Policy") -> torch.device:
    return choose_device(policy.cfg.learn.device)


def device_beside_lead(policy: "Policy", kind: str, earlier: int) -> torch.device:
    """For a further learner. It needs the lead's `kind`, and a GPU that none of the `earlier` ones here has."""
    device = choose_device(policy.cfg.learn.device if kind == "cuda" else "cpu", earlier)
    if device.type != kind:
        raise ConfigError("the first learner has a GPU, and this one none. Give it one, or set learn.device to cpu.")
    return device


def choose_device(name: str, earlier: int = 0) -> torch.device:
    count = 0 if name == "cpu" or not torch.cuda.is_available() else torch.cuda.device_count()
    if name == "cpu" or (name == "auto" and not count):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index < count <= index + earlier:
        raise ConfigError(f"each learner needs a GPU of its own, but {earlier + 1} share {count - index} on this host")
    if index >= count:
        found = f"torch sees {count} GPU(s)" if torch.version.cuda else f"torch {torch.__version__} has no CUDA support"
        raise ConfigError(f"learn.device is {name!r}, but {found}. Set it to auto or cpu, or to a GPU that is there.")
    return torch.device("cuda", index + earlier)
