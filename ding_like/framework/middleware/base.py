"""What the stock middleware have in common."""

from collections.abc import Mapping
from typing import Any, TypeVar

from ding_like.config.resuming import before_script
from ding_like.config.sources import plain
from ding_like.data.batches import as_float32_tensor
from ding_like.envs.batch import EnvBatch
from ding_like.errors import PipelineError
from ding_like.framework.context import USUAL_WRITERS
from ding_like.values.tensors import to_dict
from ding_like.values.tree import Tree, map_leaves

_Kind = TypeVar("_Kind")


class SetUpFirst:
    """Stands in for an attribute until `setup` assigns it."""

    def __get__(self, middleware: object, kind: type) -> Any:
        if middleware is None:
            return self
        raise PipelineError(
            f"{kind.__name__} was called without its setup(). Pass it to task.use itself, not inside a function, "
            "so that the task sees its role and hooks."
        )


class Stock:
    """Base class of the stock middleware. It holds the run's config, and describes it for the run folder."""

    def __init__(self, cfg: Any) -> None:
        if not isinstance(cfg, Mapping) or not hasattr(cfg, "max_env_step"):
            raise PipelineError(f"{type(self).__name__}'s first argument must be what compile_config returned")
        self.cfg: Any = cfg

    def describe_config(self, collectors: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """The config to store, and the first values of the keys that the script has changed since it was compiled."""
        config = plain(self.cfg)
        config["env"]["shards"] = count_shards(self.cfg, collectors)
        return config, before_script(self.cfg)

    def _expect(self, value: object, kind: type[_Kind], spelling: str) -> _Kind:
        if not isinstance(value, kind):
            raise PipelineError(f"{type(self).__name__} takes {spelling}, but got a {type(value).__name__}")
        return value

    def _expect_envs(self, envs: EnvBatch, name: str) -> EnvBatch:
        if self._expect(envs, EnvBatch, f"the {name}'s envs from make_envs").name != name:
            raise PipelineError(
                f"{type(self).__name__} got the {envs.name}'s envs. make_envs returns (collector_env, evaluator_env)."
            )
        return envs

    def _tensors(self, ctx: Any, name: str) -> Tree:
        """A field that holds a tree, as a dict of tensors."""
        return map_leaves(as_float32_tensor, to_dict(self._supplied(ctx, name)))

    def _supplied(self, ctx: Any, name: str, key: str | None = None) -> Any:
        """Return a field, or raise if it is unset. The plan cannot check what untagged middleware supply."""
        value = getattr(ctx, name, None)
        if value is None or (key not in value if key else type(value) is dict and not value):
            place = f"{name}[{key!r}]" if key else name
            raise PipelineError(
                f"{type(self).__name__} reads ctx.{place}, but no middleware before it has set that. "
                f"Put one there, such as {USUAL_WRITERS[name]}."
            )
        return value


def count_shards(cfg: Any, collectors: int) -> int:
    return int(cfg.env.shards or min(max(collectors, 1), cfg.env.num))
