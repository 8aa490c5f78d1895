"""A row's attacks, under the grid's protocol."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from spillover.core.attack import Attack
from spillover.core.options import ReproduceOptions
from spillover.core.rules import Binding, Flow, State, Stateless
from spillover.core.sites import Kind, SiteMap
from spillover.jobs.in_memory import craft
from spillover.methods import compose
from spillover.models.classifier import Classifier
from spillover.parts.path import BackwardPath
from spillover.reproducing.grid import Grid, Row

_BARE_PAS = re.compile(r"(?:^|\+)\s*pas\s*(?=\+|$)")


def needs_search(row: Row) -> bool:
    return any(map(_BARE_PAS.search, row.attacks))


def attack_of(grid: Grid, row: Row, spec: str, path: BackwardPath | None = None) -> Attack:
    """A bare `pas` takes `path`. A search that found nothing leaves the model unchanged."""
    protocol = {key: getattr(row, key) or getattr(grid, key) for key in ("eps", "steps", "step_size")}
    built = compose.attack(_BARE_PAS.sub("", spec).strip("+ ") or "mi", **protocol)
    searched = (path,) if path and path.weights and _BARE_PAS.search(spec) else ()
    return replace(built, name=spec, refinements=(*searched, *built.refinements))


@dataclass(frozen=True, eq=False)
class _Gauge(Stateless):
    """Adds up the size of the gradient that reaches some attention maps' scores, after every other rule."""

    blocks: tuple[int, ...]
    sums: list[float] = field(default_factory=list)

    def bind(self, sites: SiteMap) -> Binding:
        return Binding(
            [(site, self) for site in sites.select("The gauge", Kind.ATTENTION_SCORES, at=self.blocks)]
        )

    def backward(self, flow: Flow, state: State) -> Tensor:
        self.sums.append(float(flow.input_gradient.abs().mean()))
        return flow.input_gradient


def attention_gradient(
    attack: Attack,
    blocks: tuple[int, ...],
    surrogates: Sequence[Classifier],
    images: Tensor,
    labels: Sequence[int],
    options: ReproduceOptions,
) -> float:
    """FPR's Table 6: the mean magnitude over the blocks, images and steps. None arriving counts as zero."""
    gauge = _Gauge(blocks)
    gauged = replace(attack, refinements=(*attack.refinements, gauge))
    craft(
        gauged,
        surrogates,
        images,
        labels,
        seed=options.seed,
        device=options.device,
        precision=options.precision,
        compile=False,
    )
    return sum(gauge.sums) / max(len(gauge.sums), 1)
