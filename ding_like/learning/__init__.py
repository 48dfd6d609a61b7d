"""What all algorithms share: acting, the update step, returns, losses and the export."""

__all__: list[str] = []
