"""What a run leaves on disk."""

from ding_like.run.checkpoint import write_checkpoint
from ding_like.run.read_weights import read_checkpoint

__all__ = ["read_checkpoint", "write_checkpoint"]
