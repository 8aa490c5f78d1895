"""Open and check inputs, make attempts, and score them. `run` is one attempt."""
