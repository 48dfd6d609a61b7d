"""What a run leaves on disk."""

from ding_like.run.checkpoint import read_checkpoint, write_checkpoint

__all__ = ["read_checkpoint", "write_checkpoint"]
