"""Starts, watches and ends the node processes of one host."""

__all__: list[str] = []
