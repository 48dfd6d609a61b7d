"""Recorded episodes: reading them for training, and writing them."""

__all__: list[str] = []
