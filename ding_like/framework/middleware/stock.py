"""What the stock middleware have in common."""

from collections.abc import Mapping
from typing import Any, TypeVar

from ding_like.config.sources import plain
from ding_like.errors import PipelineError
from ding_like.framework.plan import Plan

_Kind = TypeVar("_Kind")


class Stock:
    """A middleware built from the run's config, which the run folder learns through it."""

    def __init__(self, cfg: Any) -> None:
        if not isinstance(cfg, Mapping) or not hasattr(cfg, "max_env_step"):
            raise PipelineError(f"{type(self).__name__}'s first argument must be what compile_config returned")
        self.cfg: Any = cfg

    def _run_config(self, plan: Plan) -> dict[str, Any]:
        config = plain(self.cfg)
        config["env"]["shards"] = count_shards(self.cfg, len(plan.nodes_of("collector")))
        return config

    def _expect(self, value: object, kind: type[_Kind], spelling: str) -> _Kind:
        if not isinstance(value, kind):
            raise PipelineError(f"{type(self).__name__} takes {spelling}, but got a {type(value).__name__}")
        return value

    def _present(self, ctx: Any, name: str) -> Any:
        """The plan trusts an untagged middleware to supply any field, and here it turns out whether one did."""
        if (value := getattr(ctx, name, None)) is None:
            raise PipelineError(f"{type(self).__name__} reads ctx.{name}, but no middleware before it has set that")
        return value


def count_shards(cfg: Any, collectors: int) -> int:
    return int(cfg.env.shards or min(max(collectors, 1), cfg.env.num))
