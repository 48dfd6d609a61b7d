"""Events, through which the nodes of a pipeline without role tags communicate."""

__all__: list[str] = []
