"""Reads run folders for `compare`, `plot`, `board` and `sweep`."""

__all__: list[str] = []
