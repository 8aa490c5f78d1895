"""The built-in methods, with their published settings. By default a method feeds the MI step."""

# Parts act in the order in which their methods are registered, whatever their order in a spec.
from spillover.methods.catalog import steps, transformers, cnns, views, losses, automatic  # noqa: I001

__all__ = ["automatic", "cnns", "losses", "steps", "transformers", "views"]
