"""Capture one small member of every family of classifiers, check its sites, and attack it.

Usage: families.py [FAMILY...], such as timm:xcit. It fails if fewer than 95% are fully handled.
"""

import gc
import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterator

import torch
from common import row
from family_counts import expected_sites
from family_members import families
from torch import nn

import spillover
from spillover.core.errors import WeakerAttackWarning, first_line
from spillover.core.sites import Kind, SiteMap
from spillover.data.images import Framing, bundled_photos

LEAST_SHARE = 0.95
# Rounding differs with the batch's size, and flips the signs of a few faint gradients.
LEAST_AGREEMENT = 0.9


@torch.no_grad()
def randomise(model: nn.Module) -> None:
    """Fresh networks start with faint gains and zero heads, which would hide a fault in most of the graph."""
    for name, values in model.named_parameters():
        if not name.endswith("bias") and values.abs().max() <= 0.1 and values.min() == values.max():
            values.uniform_(0.1, 0.3)
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            nn.init.normal_(module.weight, std=module.weight[0].numel() ** -0.5)
        elif isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            # Some libraries draw these gains around zero, and the gradient then underflows.
            if module.affine and module.weight.min() < 0:
                module.weight.uniform_(0.5, 1)
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(0.8, 1.5)


def site_counts(model: nn.Module, side: int, sites: SiteMap) -> Iterator[tuple[str, str]]:
    """For attention and then residual sums: how many were found and expected, and where any are missing."""
    expected = expected_sites(model, side)
    names = {module: re.sub(r"\.\d+", ".N", name) for name, module in model.named_modules()}
    sums = [site for site in sites.of(Kind.BRANCH) if site.operator == "add"]
    for what, wanted, found in (
        ("attention", expected.attention, sites.of(Kind.ATTENTION_MAP)),
        ("residual sums", expected.residual, sums),
    ):
        missing = wanted - Counter(model.get_submodule(site.module) for site in found)
        places = ", ".join(sorted({names[module] for module in missing}))
        yield f"{len(found)}/{wanted.total()}", places and f"{missing.total()} {what} missed in {places}"


def attack_faults(model: nn.Module, side: int, sites: SiteMap) -> Iterator[str]:
    """One step must move each image, and move it the same way alone as in a batch of three."""
    classifier, photos = spillover.load_model(model), bundled_photos(Framing((side, side)), 3)
    for method in ("sgm", "auto") if sites.of(Kind.BRANCH) else ("auto",):
        attack = spillover.attack(method, steps=1)
        three, one = (
            spillover.craft(attack, classifier, images, [0] * len(images), device="cpu", precision="fp32")
            for images in (photos, photos[:1])
        )
        if not all((moved - photos[: len(moved)]).flatten(1).any(1).all() for moved in (three, one)):
            yield f"{method} left an image as it was"
        if (same := float((three[:1] == one).float().mean())) < LEAST_AGREEMENT:
            yield f"{method} gives {same:.0%} of the same pixels alone as in a batch"


def examine(model: nn.Module, side: int) -> tuple[list[str], list[str]]:
    """Cells for the table, and faults. It is captured with its initial weights, then with random ones."""
    cells, faults = ["", "", ""], []
    try:
        with warnings.catch_warnings(action="error", category=WeakerAttackWarning):
            sites = spillover.sites(model, size=side)
            counts, missed = zip(*site_counts(model, side, sites), strict=True)
            cells, faults = [*counts, sites.fingerprint()], list(filter(None, missed))
            randomise(model)
            faults += attack_faults(model, side, sites)
    except Exception as error:
        faults.append(first_line(error))
    return cells, faults


def main(*chosen: str) -> None:
    builders = dict(families())
    if unknown := set(chosen) - builders.keys():
        sys.exit(f"No such family: {', '.join(sorted(unknown))}. There are: {', '.join(builders)}.")
    # Export makes many objects, and each collection would walk all that the libraries hold.
    gc.freeze()
    row("Family", "Member", "Attention found/expected", "Residual found/expected", "Fingerprint", "Faults")
    row(*["---"] * 6)
    handled, swept = 0, chosen or tuple(builders)
    for family in swept:
        torch.manual_seed(0)
        name, model, side = builders[family]()
        cells, faults = examine(model, side)
        handled += not faults
        row(family, name, *cells, "; ".join(faults))
    print(f"\n{handled} of {len(swept)} are fully handled ({handled / len(swept):.1%}).")
    sys.exit(handled < LEAST_SHARE * len(swept))


if __name__ == "__main__":
    main(*sys.argv[1:])
