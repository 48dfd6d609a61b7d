"""Authenticated, ordered messages between nodes."""

__all__: list[str] = []
