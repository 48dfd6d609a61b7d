"""The stock networks. A network's `in_numpy()` returns its twin: a numpy version of `forward`, for acting."""

__all__: list[str] = []
