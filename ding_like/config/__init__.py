"""The typed config."""

from ding_like.config.resolve import compile_config

__all__ = ["compile_config"]
