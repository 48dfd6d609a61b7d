"""The launch flags, checked."""

from dataclasses import dataclass, field

from ding_like.errors import UsageError
from ding_like.framework.roles import MAX_NODES, parse_roles
from ding_like.run.options import RunOptions

TOPOLOGIES = ("mesh", "star")
START_TIMEOUT_S = 120.0


@dataclass
class Launch:
    workers: int
    topology: str = "mesh"
    roles: str | None = None
    start_timeout: float = START_TIMEOUT_S
    options: RunOptions = field(default_factory=RunOptions)
    preload: tuple[str, ...] = ()
    """Modules that are imported once and shared by all nodes."""
    script: bool = False
    """Whether each node imports the caller's `__main__` again."""

    def __post_init__(self) -> None:
        if type(self.workers) is not int or not 1 <= self.workers <= MAX_NODES:
            raise UsageError(
                f"the number of workers must be a whole number from 1 to {MAX_NODES}, not {self.workers!r}"
            )
        if self.topology not in TOPOLOGIES:
            raise UsageError(f"there is no topology {self.topology!r}. Choose {' or '.join(TOPOLOGIES)}.")
        if not 0 < self.start_timeout <= 1e6:
            raise UsageError(f"the start time-out must be above 0 and at most 1e6 seconds, not {self.start_timeout!r}")
        if self.roles is not None:
            self.options.roles = parse_roles(self.roles)
            if len(self.options.roles) != self.workers:
                raise UsageError(
                    f"the roles {self.roles!r} are for {len(self.options.roles)} workers, but there are {self.workers}"
                )
