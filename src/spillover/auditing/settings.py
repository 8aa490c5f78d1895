"""What decides an audit's result, apart from its model and images."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from spillover.attackers.access import check_access
from spillover.core.attack import Attack
from spillover.core.budget import Budget
from spillover.core.errors import require, require_in
from spillover.core.keywords import spelled
from spillover.core.options import PUBLIC_SURROGATES, AuditOptions
from spillover.engine.plan import check_precision
from spillover.methods.compose import attack, budget_of
from spillover.models.loaders import as_list

BUDGETS = tuple(levels / 255 for levels in (2, 4, 8, 16))
NOISE = "noise"


class Effort(NamedTuple):
    """`spare` is the most images that surrogates are fitted on. `together` adds their ensemble."""

    images: int
    spare: int
    backbones: tuple[str, ...]
    attacks: tuple[str, ...]
    together: bool


_LARGE = ("resnet50.a1_in1k", "vit_base_patch16_224.augreg2_in21k_ft_in1k")
QUICK = Effort(100, 1000, PUBLIC_SURROGATES, ("auto",), False)
THOROUGH = Effort(500, 4000, (*PUBLIC_SURROGATES, *_LARGE), ("auto(budget=20)", "mi+di"), True)


@dataclass(frozen=True)
class Settings:
    """Small images cost less, and transfer less, so differences take more of them to show."""

    options: AuditOptions
    has_small_images: bool = False

    def __post_init__(self) -> None:
        require(self.limit > 0, f"The limit must be at least 1; got {self.limit}.")
        check_access(self.options.access)
        require_in(spelled("queries"), self.options.queries, "[1, 1000000]")
        check_precision(self.options.precision)
        for spec in self.attacks:
            require(self.build(spec, self.eps).name.strip() != NOISE, "Noise is always run. Name an attack.")

    @property
    def effort(self) -> Effort:
        usual = THOROUGH if self.options.thorough else QUICK
        return (
            usual._replace(images=3 * usual.images, spare=4 * usual.spare) if self.has_small_images else usual
        )

    @property
    def limit(self) -> int:
        return self.effort.images if self.options.limit is None else self.options.limit

    @property
    def attacks(self) -> list[str | Attack]:
        return as_list(self.options.attack or self.effort.attacks)

    @property
    def eps(self) -> float:
        return self.budget(self.options.eps).eps

    @property
    def usual_eps(self) -> float:
        """Attacks are described at one budget, whichever the audit goes up to."""
        return BUDGETS[-1] if self.options.norm == "linf" else 1.0

    @property
    def budgets(self) -> list[float]:
        """An L2 budget has no usual sizes, so it is halved."""
        smaller = BUDGETS if self.options.norm == "linf" else [self.eps / each for each in (8, 4, 2)]
        return [*(eps for eps in smaller if 1 / 255 <= eps < self.eps - 1e-4), self.eps]

    def budget(self, eps: float | str | None) -> Budget:
        return budget_of(self.options.norm, eps)

    def shown(self, eps: float) -> str:
        return f"{255 * eps:.3g}/255" if self.options.norm == "linf" else f"L2 {eps:g}"

    def build(self, spec: str | Attack, eps: float) -> Attack:
        steps, targeted = self.options.steps, self.options.targeted
        if not isinstance(spec, Attack):
            return attack(
                spec,
                eps=eps,
                steps=None if spec == NOISE else steps,
                norm=self.options.norm,
                targeted=targeted,
            )
        size = spec.step_size and spec.step_size * eps / spec.budget.eps
        return replace(
            spec, budget=self.budget(eps), step_size=size, steps=steps or spec.steps, targeted=targeted
        )
