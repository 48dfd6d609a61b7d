"""Envs and wrappers of other libraries, as the managers need them."""

__all__: list[str] = []
