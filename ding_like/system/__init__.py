"""The runtime's use of the operating system: signals, threads, clocks, the console and other processes."""

__all__: list[str] = []
