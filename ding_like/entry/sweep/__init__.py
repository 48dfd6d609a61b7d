"""`ditask sweep`: many runs of one pipeline, over seeds and settings."""

__all__: list[str] = []
