"""Handles nested values and tensors, and packs them for messages and files."""

__all__: list[str] = []
