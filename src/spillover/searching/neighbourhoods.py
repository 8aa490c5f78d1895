"""Where a sampling search looks: from published paths, with weights tied together and then set free."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from spillover.core.sites import Kind, SiteMap
from spillover.parts import depth
from spillover.parts.cnn_backward import DampBranches
from spillover.parts.path_rules import Knob

_STAGES = 4
# A little of these skip paths, at every site, adds up to a ruined gradient.
FRAGILE_RULES = ("skip_conv",)
_FRAGILE_REACH = 0.2

Tie = Callable[[Knob, int], str]


def _by_rule(knob: Knob, stage: int) -> str:
    return knob.rule


def _by_stage(knob: Knob, stage: int) -> str:
    return f"{knob.rule}/{stage}"


def _by_site(knob: Knob, stage: int) -> str:
    return f"{knob.rule}/{knob.site.name}"


class Round(NamedTuple):
    """Until the share `until` of the budget is spent, weights that `tie` names alike move as one."""

    until: float
    tie: Tie
    reach: float


WIDENING = (
    Round(0.22, _by_rule, 0.6),
    Round(0.38, _by_rule, 0.2),
    Round(0.6, _by_stage, 0.25),
    Round(0.82, _by_stage, 0.15),
    Round(1.0, _by_site, 0.15),
)
EVERYWHERE = (Round(1.0, _by_site, float("inf")),)


class Neighbourhood:
    """The paths within a round's reach of `centre`. A point in it is one offset for each tied group."""

    def __init__(self, sites: SiteMap, knobs: Sequence[Knob], centre: Sequence[float], this: Round) -> None:
        self.centre, stage = centre, _stages(sites)
        self._groups = [this.tie(knob, stage[knob.site.name]) for knob in knobs]
        self.bounds: dict[str, tuple[float, float]] = {}
        for group, knob, weight in zip(self._groups, knobs, centre, strict=True):
            is_fragile = knob.rule in FRAGILE_RULES and len({each.rule for each in knobs}) > 1
            reach, (low, high) = (
                this.reach * (_FRAGILE_REACH if is_fragile else 1),
                self.bounds.get(group, (0, 0)),
            )
            self.bounds[group] = min(low, max(-reach, -weight)), max(high, min(reach, 1 - weight))

    def path(self, offsets: Mapping[str, float]) -> list[float]:
        return [
            min(max(weight + offsets[group], 0.0), 1.0)
            for weight, group in zip(self.centre, self._groups, strict=True)
        ]


def _stages(sites: SiteMap) -> dict[str, int]:
    """Each site's stage: a run of branches of one shape or, in a network without such, a quarter of it."""
    runs = depth.stages(sites.of(Kind.BRANCH))
    if not 1 < len(runs) <= 2 * _STAGES:
        return {site.name: place * _STAGES // len(sites.sites) for place, site in enumerate(sites.sites)}
    ends = [sites.sites.index(run[-1]) for run in runs[:-1]]
    return {site.name: sum(place > end for end in ends) for place, site in enumerate(sites.sites)}


def published_paths(sites: SiteMap, knobs: Sequence[Knob]) -> list[list[float]]:
    """The unchanged model, and the paths nearest to SGM's and LinBP's that the knobs allow."""
    paths = [[0.0] * len(knobs)]
    if sites.of(Kind.BRANCH):
        sgm = DampBranches().bind(sites)
        damped, weight = {site for site, _ in sgm.rules}, 1 - float(str(sgm.settings["decay"]))
        late = {branch.index for branch in depth.late_branches(sites, "LinBP", None)}
        paths.append([weight * (knob.rule == "skip_grad" and knob.site in damped) for knob in knobs])
        paths.append([float(knob.rule == "linear_relu" and knob.site.owner in late) for knob in knobs])
    return [list(path) for path in dict.fromkeys(map(tuple, paths))]
