"""A searched backward path: a path file as a refinement."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from spillover.core.errors import require, some, unknown
from spillover.core.rules import Binding
from spillover.core.sites import SiteMap
from spillover.parts.path_rules import RULES, SIGNED_RULES, Weighted, knobs
from spillover.parts.skip_paths import SKIP_KERNELS
from spillover.store.searches import PathFile


def check_weights(weights: dict[str, dict[str, float]], known: Sequence[str] = RULES) -> None:
    for site, rules in weights.items():
        for rule, weight in rules.items():
            if rule not in known:
                raise unknown("rule", rule, known)
            least = -1 if rule in SIGNED_RULES else 0
            require(
                least <= weight <= 1,
                f"The weight of {rule} at {site} must lie in [{least}, 1]; got {weight}.",
            )


@dataclass(frozen=True, kw_only=True)
class BackwardPath(PathFile):
    """Made by `spillover.search`, or by `BackwardPath.load(file)`. It is a refinement."""

    def __post_init__(self) -> None:
        if self.skip_kernel not in SKIP_KERNELS:
            raise unknown("skip kernel", self.skip_kernel, SKIP_KERNELS)
        check_weights(self.weights)

    def bind(self, sites: SiteMap) -> Binding:
        require(
            sites.fingerprint() == self.fingerprint,
            f"This path was searched on {self.surrogate.name}, and {sites.model} has another architecture. "
            "Search a path for it with spillover search.",
        )
        wanted = {
            (site, rule): weight
            for site, rules in self.weights.items()
            for rule, weight in rules.items()
            if weight
        }
        require(wanted, "This path changes nothing, because its search found nothing better. Use mi instead.")
        # A rule in use stays at sites where its weight is 0, so that like blocks share a compilation.
        rules = [
            (knob.site, Weighted(knob.edit, wanted.pop((knob.site.name, knob.rule), 0.0)))
            for knob in knobs(sites, {rule for _, rule in wanted}, self.skip_kernel)
        ]
        require(
            not wanted,
            f"{sites.model} has no place for {some(f'{rule} at {site}' for site, rule in wanted)}.",
        )
        return Binding(rules, {"validators": [asdict(model) for model in self.validators]})
