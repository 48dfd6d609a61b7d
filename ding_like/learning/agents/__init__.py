"""Several agents: who plays which, and each policy's part of the joint steps."""

__all__: list[str] = []
