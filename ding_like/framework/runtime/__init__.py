"""Runs a plan: the lead, the other nodes, and the tickets and replies between them."""

__all__: list[str] = []
