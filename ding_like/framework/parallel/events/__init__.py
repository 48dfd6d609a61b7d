"""Events, by which the nodes of an untagged pipeline talk."""

__all__: list[str] = []
