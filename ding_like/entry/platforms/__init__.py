"""`--platform`: what a cluster's engine says of this launcher's place, or does for it."""

__all__: list[str] = []
