"""Runs a function of a batch again without its Python: from a tape on the CPU, and as a CUDA graph on a GPU."""

__all__: list[str] = []
