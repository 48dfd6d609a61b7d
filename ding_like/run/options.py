"""The run flags, on their way from the launcher to `compile_config` and the task in each node."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from ding_like.run.folder import RunFolder
from ding_like.run.rows import Row

STORED = "--resume"
"""The source name of the override layer that holds a resumed run's stored config."""


@dataclass
class RunOptions:
    run_dir: str | None = None
    overrides: list[tuple[str, Mapping[str, Any]]] = field(default_factory=list)
    """Layers over the script's config, each with the name of its source. Later ones win."""
    plan_workers: int | None = None
    """If set, `task.run()` shows the plan for so many workers instead of running."""
    roles: list[list[str]] | None = None
    """Each node's roles. None deals them out by default."""
    nodes: int = 1
    spread: bool = False
    """Whether the nodes come from several launchers."""
    home: str | None = None
    """What a relative run folder is under, if the node is not in the launcher's folder."""
    timeouts: bool = True
    """False under a debugger."""
    labels: frozenset[str] = frozenset()
    retries: float = 0
    """How many lost nodes `--auto-recover` recovers from."""
    restarts: int = 0
    """How often this node has been lost, or has run `main` again."""
    calls: int = 0
    """How often this node has called `task.run()`, on any task."""
    tagged: bool = False
    """True if the pipeline is known to have role tags. The launcher then recovers, and the node does not retry."""
    stock: bool = False
    """Whether it is a stock pipeline."""
    resume: bool = False
    """Whether the next `task.run()` goes on with the run in `run_dir`."""
    drop_damaged_replay: bool = False
    elastic: bool = False
    party_size: int = 0
    """On a guest, the number of nodes that have joined together. On any other node it is 0."""
    isolate_envs: bool = False
    """True once an env has crashed or frozen its process. The manager `auto` then keeps envs in worker processes."""
    profile: bool = False
    cores: int | None = None
    """The most cores that the run may use, if it shares them with the other runs of a sweep."""
    asks_to_prune: Callable[[Row], bool] | None = None
    """Gets each row of the metrics on the lead. If it returns True, the run ends early, as `pruned`."""
    folder: RunFolder | None = None
    """The run folder, once this node has made it."""
    speaks: bool = True
    """Whether this node prints notices about the config. Every node compiles the same config, so only one does."""
    compiled: list[Mapping[str, Any]] = field(default_factory=list)
    """The configs that were compiled under these options."""

    @property
    def has_checkpoint(self) -> bool:
        """Whether the run goes on from a checkpoint."""
        return bool(self.resume and self.run_dir and RunFolder.find(self.run_dir).checkpoint("latest").exists())

    @property
    def layers(self) -> list[Mapping[str, Any]]:
        return [layer for _, layer in self.overrides]

    def under(self, first: "RunOptions") -> "RunOptions":
        """Return the options for a launcher that has joined the `first` launcher.

        The first launcher's options apply, but this launcher keeps its own config overrides, so that they are compared.
        """
        if first.party_size:
            return replace(first, labels=self.labels)
        stored = [layer for layer in first.overrides if layer[0] == STORED]
        overrides = stored + [layer for layer in self.overrides if layer[0] != STORED]
        run_dir = first.run_dir or self.run_dir
        return replace(first, overrides=overrides, run_dir=run_dir, labels=self.labels, timeouts=self.timeouts)


_installed: list[RunOptions] = []


def current_options() -> RunOptions:
    return _installed[-1] if _installed else RunOptions()


@contextmanager
def using_options(options: RunOptions) -> Iterator[None]:
    _installed.append(options)
    try:
        yield
    finally:
        _installed.pop()
