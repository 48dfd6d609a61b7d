"""Envs, stepped in batches."""

from ding_like.envs.batch import make_envs

__all__ = ["make_envs"]
