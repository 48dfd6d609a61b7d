"""The ways in: `ditask` and `ding_like.train`."""

__all__: list[str] = []
