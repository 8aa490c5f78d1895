"""Decide which of an attack's refinements go on which surrogate."""

from collections.abc import Sequence

from spillover.core.attack import Attack, FeatureLoss, Scaled
from spillover.core.errors import CaptureError, SpilloverError, raise_resource_error, require
from spillover.core.rules import Binding, OnMembers, Refinement
from spillover.engine.network import Network


def bind(refinement: Refinement, network: Network) -> Binding:
    try:
        binding = refinement.bind(network.sites)
    except CaptureError as error:
        raise CaptureError(
            f"{error} Attacks that edit the model need the graph; others, such as mi, do not."
        ) from error
    require(binding.rules, f"{type(refinement).__name__} would change nothing in {network.classifier.name}.")
    return binding


def at_resolution(attack: Attack, networks: Sequence[Network]) -> list[Network]:
    shares = {
        member: each.refinement.resolution
        for each in attack.refinements
        if isinstance(each, OnMembers) and isinstance(each.refinement, Scaled)
        for member in each.members
    }
    return [network.scaled(shares.get(member, 1)) or network for member, network in enumerate(networks)]


def fit(attack: Attack, networks: Sequence[Network]) -> list[list[Binding]]:
    """Each member's bindings. A refinement goes on the members that it names, or else on all that it fits."""
    fitted: list[list[Binding]] = [[] for _ in networks]
    for refinement in attack.refinements:
        members = refinement.members if isinstance(refinement, OnMembers) else range(len(networks))
        require(
            members and all(0 <= member < len(networks) for member in members),
            f"on={list(members)} must name surrogates from 0 to {len(networks) - 1}.",
        )
        misfits = []
        for member in members:
            try:
                fitted[member].append(bind(refinement, networks[member]))
            except SpilloverError as error:
                raise_resource_error(error)
                misfits.append(error)
                if isinstance(refinement, OnMembers) or len(misfits) == len(members):
                    raise misfits[0] from None
                name = networks[member].classifier.name
                fitted[member].append(Binding((), note=f"{name} ran without one refinement: {error}"))
    if isinstance(attack.loss, FeatureLoss):
        for bindings, network in zip(fitted, networks, strict=True):
            bindings.append(bind(attack.loss, network))
    return fitted


def lost_edits(attack: Attack, networks: Sequence[Network]) -> list[str]:
    """A sentence for each surrogate that must go without the attack's edits, for want of a graph."""
    is_for_all = any(not isinstance(refinement, OnMembers) for refinement in attack.refinements)
    return [
        f"The attack is weaker than {attack.name}, because it could not edit {network.classifier.name}. "
        + network.capture_fault
        for network in networks
        if is_for_all and network.capture_fault
    ]
