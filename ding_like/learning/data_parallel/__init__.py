"""Several learners. Each takes the gradient of its share of a minibatch, and all make the same step with the sum."""

__all__: list[str] = []
