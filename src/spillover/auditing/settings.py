"""What decides an audit's result, apart from its model and images."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from spillover.core.attack import Attack
from spillover.core.budget import LInf
from spillover.core.errors import require
from spillover.core.options import AuditOptions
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


_SMALL = ("resnet18.a1_in1k", "deit_tiny_patch16_224.fb_in1k")
_LARGE = ("resnet50.a1_in1k", "vit_base_patch16_224.augreg2_in21k_ft_in1k")
QUICK = Effort(100, 1000, _SMALL, ("auto",), False)
THOROUGH = Effort(500, 4000, (*_SMALL, *_LARGE), ("auto(budget=20)", "mi+di"), True)


@dataclass(frozen=True)
class Settings:
    """Small images cost less, and transfer less, so differences take more of them to show."""

    options: AuditOptions
    has_small_images: bool = False

    def __post_init__(self) -> None:
        require(self.limit > 0, f"The limit must be at least 1; got {self.limit}.")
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
        return budget_of("linf", self.options.eps).eps

    @property
    def budgets(self) -> list[float]:
        return [*(eps for eps in BUDGETS if eps < self.eps - 1e-4), self.eps]

    def build(self, spec: str | Attack, eps: float) -> Attack:
        if not isinstance(spec, Attack):
            return attack(spec, eps=eps, steps=None if spec == NOISE else self.options.steps)
        step_size = spec.step_size and spec.step_size * eps / spec.budget.eps
        return replace(spec, budget=LInf(eps), step_size=step_size, steps=self.options.steps or spec.steps)
