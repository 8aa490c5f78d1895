"""A whole recipe for one surrogate: its edits, one view per step and the step size."""

from dataclasses import asdict, dataclass

from spillover.core.errors import require_in
from spillover.core.rules import Binding, Rule
from spillover.core.sites import Site, SiteMap
from spillover.parts.fpr import DiversifyAttention, ForeignTokenMomentum, TokenMomentum
from spillover.parts.path import check_weights
from spillover.parts.path_rules import RECIPE_RULES, SIGNED_RULES, Knob, Weighted, joined, knobs
from spillover.parts.reframing import Reframe
from spillover.store.searches import EditsRecord, ModelRecord, RecipeFile

EVERY_SITE = "*"


@dataclass(frozen=True, kw_only=True)
class Edits(EditsRecord):
    def __post_init__(self) -> None:
        check_weights(self.weights, RECIPE_RULES)

    def weight(self, knob: Knob) -> float:
        return self.weights.get(knob.site.name, self.weights.get(EVERY_SITE, {})).get(knob.rule, 0.0)

    def forward_rules(self, sites: SiteMap) -> list[tuple[Site, Rule]]:
        amd = (
            DiversifyAttention(blocks=self.blocks, diversity=self.diversity).bind(sites).rules
            if self.blocks
            else ()
        )
        has_history = (self.scale, self.decay) != (1, 0)
        mte = ForeignTokenMomentum if self.foreign else TokenMomentum
        return [*amd, *(mte(scale=self.scale, decay=self.decay).bind(sites).rules if has_history else ())]

    def rules(self, sites: SiteMap) -> list[tuple[Site, Rule]]:
        used = {rule for rules in self.weights.values() for rule, weight in rules.items() if weight}
        if not used.isdisjoint(SIGNED_RULES):
            used.update(("smooth_activation", *SIGNED_RULES))
        space = knobs(sites, used, "ones")
        values = [*map(self.weight, space)]
        backward = [
            (site, Weighted(edit, values[at] if isinstance(at, int) else tuple(values[each] for each in at)))
            for site, edit, at in joined(space)
        ]
        return [*self.forward_rules(sites), *backward]


@dataclass(frozen=True, kw_only=True)
class Tuning(RecipeFile):
    view: Reframe
    edits: Edits

    def __post_init__(self) -> None:
        require_in("A recipe's step", self.step, "(0, 1]")
        require_in("A recipe's resolution", self.resolution, "[0.25, 1]")


@dataclass(frozen=True)
class TunedEdits:
    """A recipe's edits and resolution as a refinement, with where they came from."""

    edits: Edits
    recipe: str
    validators: tuple[ModelRecord, ...] = ()
    resolution: float = 1.0

    def bind(self, sites: SiteMap) -> Binding:
        settings = {"recipe": self.recipe, "validators": [asdict(model) for model in self.validators]}
        return Binding(self.edits.rules(sites), settings)
