"""Where published settings point, such as ResNet-50's `layer3.1`, worked out for any network."""

from collections.abc import Sequence
from itertools import groupby

from spillover.core.errors import require
from spillover.core.sites import Kind, Site, SiteMap

RELUS = ("relu", "relu6", "hardtanh")


def stages(branches: Sequence[Site]) -> list[list[Site]]:
    """Runs of branches with one shape."""
    return [list(run) for _, run in groupby(branches, lambda site: site.shape)]


def past_stage_starts(branches: list[Site]) -> list[Site]:
    """All but each stage's first branch, unless that would leave none."""
    return [site for stage in stages(branches) for site in stage[1:]] or branches


def is_dense(branches: Sequence[Site]) -> bool:
    return branches[0].operator != "add"


def inside(sites: SiteMap, branch: Site, *kinds: Kind) -> list[Site]:
    return [site for site in sites.of(*kinds) if site.owner == branch.index]


def relus(sites: SiteMap, user: str, kind: Kind = Kind.ACTIVATION) -> list[Site]:
    found = [site for site in sites.of(kind) if site.operator in RELUS]
    require(found, f"{user} needs ReLU activations, and {sites.model} has none.")
    return found


def late_branches(sites: SiteMap, user: str, start: int | None) -> list[Site]:
    """By default from the second block of the last stage but one, or from the middle of a single stage."""
    branches = sites.select(user, Kind.BRANCH)
    if start is None:
        runs = stages(branches)
        start = runs[-2][0].index + 1 if len(runs) > 1 else len(branches) // 2
    sites.select(user, Kind.BRANCH, at=[start])
    return branches[start:]


def late_activations(sites: SiteMap, user: str, start: int | None, choices: Sequence[Site]) -> list[Site]:
    """Those from a branch on. Without branches: the last eighth on feature maps, which is two in VGG-19."""
    if not sites.of(Kind.BRANCH) and start is None:
        maps = [site for site in choices if len(site.shape) == 3] or choices
        return list(maps[-max(len(maps) // 8, 2) :])
    branch = late_branches(sites, user, start)[0]
    # A branch that only pools holds no operator.
    first = inside(sites, branch, Kind.CONV, Kind.LINEAR, Kind.ACTIVATION) or [branch]
    later = set(sites.sites[sites.sites.index(first[0]) :])
    return [site for site in choices if site in later]


def middle_layer(sites: SiteMap) -> Site:
    """The deepest trunk value before the middle whose map is still at least a ninth of the image's side.

    In ResNet-50 that is the end of the second stage, as published.
    """
    return trunk_before(sites, 0.46, sites.input_side / 9)


def trunk_before(sites: SiteMap, share: float, least_side: float = 0) -> Site:
    """The deepest trunk value within this share of the layers."""
    trunk, room = sites.select("A feature loss", Kind.TRUNK), share * len(sites.of(Kind.CONV, Kind.LINEAR))
    chosen = trunk[0]
    for site in sites.sites:
        room -= site.kind in (Kind.CONV, Kind.LINEAR)
        is_coarse = site.channels_first and site.shape[-1] < least_side
        if site.kind is Kind.TRUNK and room >= 0 and not is_coarse:
            chosen = site
    return chosen


def named_or_middle_layer(sites: SiteMap, layer: str | None) -> Site:
    return middle_layer(sites) if layer is None else sites.modules([layer])[-1]
