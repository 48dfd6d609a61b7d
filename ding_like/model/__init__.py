"""The stock networks. Each has a numpy twin for acting, beside its `forward`."""

__all__: list[str] = []
