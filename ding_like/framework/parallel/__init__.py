"""Runs a function on several nodes that can reach one another."""

from ding_like.framework.parallel.runner import Parallel

__all__ = ["Parallel"]
