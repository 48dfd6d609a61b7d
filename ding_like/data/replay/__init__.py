"""Experience replay: its storage, its samplers and its files."""

__all__: list[str] = []
