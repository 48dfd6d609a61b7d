"""Spreads a run over several hosts. The first launcher supervises every node, and the others follow its orders."""

__all__: list[str] = []
