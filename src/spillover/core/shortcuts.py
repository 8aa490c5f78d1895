"""What a rule promises about itself, so that a graph can leave work out. A rule need promise nothing."""

from typing import NamedTuple


class Shortcuts(NamedTuple):
    """A rule's class states these as `shortcuts`."""

    # No gradient passes the rule.
    cuts_gradient: bool = False
    # It never reads the gradient that its operator computes.
    replaces_gradient: bool = False
    # Where only the first tokens have a gradient, the rule gives the others none, for up to this many.
    keeps_to_tokens: float = 0
    # What it does to one token depends on the values of the others.
    reads_all_tokens: bool = True


def shortcuts_of(rule: object) -> Shortcuts:
    """A subclass may compute anything, so it inherits no promise."""
    return rule.shortcuts if "shortcuts" in vars(type(rule)) else Shortcuts()  # type: ignore[attr-defined]
