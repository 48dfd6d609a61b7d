"""Runs a middleware that is written for one agent on one of several policies."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from ding_like.config.layers import merged
from ding_like.errors import PipelineError
from ding_like.framework import Role, tag, task
from ding_like.framework.call_chain import CallChain
from ding_like.framework.compose import as_step
from ding_like.framework.middleware.base import BaseMiddleware
from ding_like.framework.scope import running_scope
from ding_like.framework.tags import Middleware, held_by
from ding_like.learning import Learner
from ding_like.learning.agents.assignment import check_names
from ding_like.policy import Policies, Policy
from ding_like.system.activity import label
from ding_like.values.tensors import is_tensor_tree, to_dict, to_tree

BY_POLICY = frozenset({"trajectories", "train_data", "train_output", "weights", "collect_kwargs"})
"""With several agents, these fields have an entry for each policy."""
_WITH_CTX = ("due", "due_at_end", "on_iteration_end", "on_run_end")
_AS_THEY_ARE = ("close", "assist_learner", "on_section_reply", "on_metrics_row")


class for_policy:
    """`middleware` sees the policy's own entry of each field in `BY_POLICY`.

    If there are several policies, it logs `learn/loss` as `learn/NAME/loss`.
    """

    def __init__(self, name: str, middleware: Middleware) -> None:
        self._name, self._step = name, as_step(middleware)
        self.middleware, self.__name__ = self._step.fn, f"{self._step.name}[{name}]"
        if self._step.role != Role.LEARNER:
            raise PipelineError(
                f"for_policy takes a middleware with the role 'learner', but {self._step.name} has "
                f"{self._step.role!r}. Tag it, or let it read ctx.trajectories[{name!r}] itself."
            )
        for hook in (*_WITH_CTX, *_AS_THEY_ARE):
            if own := self._step.hook(hook):
                setattr(self, hook, partial(self._call_hook, own) if hook in _WITH_CTX else own)
        self._step.label = label(f"the middleware {self.__name__} ({Role.LEARNER})")  # one line in a profile
        tag(Role.LEARNER, self._step.reads, self._step.writes)(self)

    @property
    def holds(self) -> list[Any]:
        return [*held_by(self.middleware), self.middleware]

    def setup(self, ctx: Any) -> None:
        for policies in task.lead.held(Policies):
            check_names([self._name], list(policies.trained), "for_policy")
            self._check_parts(policies.trained[self._name])
        if hook := self._step.hook("setup"):
            self._call_hook(hook, ctx)

    def __call__(self, ctx: Any) -> Iterator[None]:
        with ExitStack() as after_yield, CallChain() as chain:
            with self._naming_logs(ctx):
                chain.start(self._step, _PolicyContext(ctx, self._name))
            try:
                yield
            finally:
                after_yield.enter_context(self._naming_logs(ctx))

    def on_run_resume(self, ctx: Any) -> None:
        if hook := self._step.hook("on_run_resume"):
            lead, run_config = task.lead, task.lead.earlier_config
            lead.earlier_config = run_config and merged(
                run_config, run_config["agents"]["settings"].get(self._name, {})
            )
            try:
                self._call_hook(hook, ctx)
            finally:
                lead.earlier_config = run_config

    def _check_parts(self, policy: Policy) -> None:
        parts = getattr(self.middleware, "__dict__", {}).values()
        is_others = any(isinstance(it, Learner) and it is not policy.learn_mode for it in parts)
        if is_others or (isinstance(self.middleware, BaseMiddleware) and self.middleware.cfg is not policy.cfg):
            raise PipelineError(
                f"{self.__name__} has another {'learn_mode' if is_others else 'cfg'} than its policy. "
                f"Give it that of policies.by_name[{self._name!r}]."
            )

    def _call_hook(self, hook: Callable[[Any], Any], ctx: Any) -> Any:
        return hook(_PolicyContext(ctx, self._name))

    @contextmanager
    def _naming_logs(self, ctx: Any) -> Iterator[None]:
        scope = running_scope.get()
        log = scope.log
        if len(ctx.weights or ()) > 1:
            scope.log = lambda row: log({self._named(key): value for key, value in row.items()})
        try:
            yield
        finally:
            scope.log = log

    def _named(self, key: str) -> str:
        top, slash, rest = key.partition("/")
        return f"{top}/{self._name}/{rest}" if slash else f"{self._name}/{key}"


class _PolicyContext:
    _ctx: Any
    policy_name: str

    def __init__(self, ctx: Any, name: str) -> None:
        vars(self).update(_ctx=ctx, policy_name=name)

    def __getattr__(self, field: str) -> Any:
        if field not in BY_POLICY:
            return getattr(self._ctx, field)
        if field == "collect_kwargs":
            return self._ctx.collect_kwargs.setdefault(self.policy_name, {})
        return self._entries(field).get(self.policy_name)

    def __setattr__(self, field: str, value: Any) -> None:
        # A new dict, since a ticket may hold the old one.
        setattr(self._ctx, field, self._entries(field) | {self.policy_name: value} if field in BY_POLICY else value)

    def _entries(self, field: str) -> dict[str, Any]:
        value = getattr(self._ctx, field)
        return {name: to_tree(own) for name, own in to_dict(value).items()} if is_tensor_tree(value) else value or {}
