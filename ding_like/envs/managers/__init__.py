"""The ways to step a batch of envs: in this process, in workers, or as a vector env."""

__all__: list[str] = []
