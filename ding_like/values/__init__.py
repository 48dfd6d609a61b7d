"""Nested values, tensors, and their form for the wire and the disk."""

__all__: list[str] = []
