"""Implements `--platform`: reads this launcher's rank from Slurm or Kubernetes, or starts the nodes on Ray."""

__all__: list[str] = []
