"""The built-in methods, with their published settings. By default a method feeds the MI step."""

# Parts act in the order in which their methods are registered, whatever their order in a spec.
from spillover.methods.catalog import (  # noqa: I001
    steps,
    transformers,
    backward_flow,
    cnns,
    views,
    losses,
    targeted,
    automatic,
)

__all__ = ["automatic", "backward_flow", "cnns", "losses", "steps", "targeted", "transformers", "views"]
