"""The stock networks."""

__all__: list[str] = []
