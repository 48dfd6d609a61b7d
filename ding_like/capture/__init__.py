"""Records a function of a batch and replays it without Python: from a tape on the CPU, as a CUDA graph on a GPU."""

__all__: list[str] = []
