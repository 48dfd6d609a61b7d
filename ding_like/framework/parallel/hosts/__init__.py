"""One run on several hosts. The first launcher supervises every node, and the others act for it."""

__all__: list[str] = []
