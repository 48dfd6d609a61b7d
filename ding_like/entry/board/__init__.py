"""`ditask board`: a read-only web page over a folder of runs."""

__all__: list[str] = []
