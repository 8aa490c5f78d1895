"""What decides an audit's result, apart from its model and images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from spillover.core.attack import Attack
from spillover.core.budget import LInf
from spillover.core.errors import require
from spillover.engine.plan import check_precision
from spillover.methods.compose import attack

BUDGETS = tuple(levels / 255 for levels in (2, 4, 8, 16))


class Effort(NamedTuple):
    """`spare` is the most images that surrogates are fitted on. `together` adds their ensemble."""

    images: int
    spare: int
    backbones: tuple[str, ...]
    attacks: tuple[str, ...]
    together: bool

    def for_small_images(self) -> "Effort":
        """They cost less, and transfer less, so differences take more of them to show."""
        return self._replace(images=3 * self.images, spare=4 * self.spare)


_SMALL = ("resnet18.a1_in1k", "deit_tiny_patch16_224.fb_in1k")
_LARGE = ("resnet50.a1_in1k", "vit_base_patch16_224.augreg2_in21k_ft_in1k")
QUICK = Effort(100, 1000, _SMALL, ("auto",), False)
THOROUGH = Effort(500, 4000, (*_SMALL, *_LARGE), ("auto(budget=20)", "mi+di"), True)


@dataclass(frozen=True, kw_only=True)
class Settings:
    eps: float
    thorough: bool
    limit: int
    attack: Sequence[str]
    steps: int | None
    seed: int
    precision: str

    def __post_init__(self) -> None:
        require(self.limit > 0, f"The limit must be at least 1; got {self.limit}.")
        LInf(self.eps)
        check_precision(self.precision)
        for spec in self.attack:
            require(spec.strip() != "noise", "Noise is always run, as the control. Name an attack.")
            self.build(spec, self.eps)

    @property
    def budgets(self) -> list[float]:
        return [*(eps for eps in BUDGETS if eps < self.eps - 1e-4), self.eps]

    def build(self, spec: str, eps: float) -> Attack:
        return attack(spec, eps=eps, steps=None if spec == "noise" else self.steps)


def effort_of(thorough: bool) -> Effort:
    return THOROUGH if thorough else QUICK
