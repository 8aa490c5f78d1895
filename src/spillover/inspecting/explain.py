"""Show what a backward path does: attributions (PAS, Fig. 1) and weights against depth (Fig. 5)."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.polynomial.legendre import leggauss
from torch import Tensor

from spillover.core.errors import require
from spillover.core.files import replacing, require_exists, require_replaceable
from spillover.core.keywords import with_keywords
from spillover.core.options import CraftOptions, ExplainOptions, ModelLike
from spillover.core.rules import Refinement
from spillover.core.sites import DERIVED, SiteMap
from spillover.core.streams import Streams
from spillover.core.tensors import beside
from spillover.engine.fitting import bind
from spillover.engine.network import Network, surrogates_device
from spillover.engine.plan import Workload
from spillover.engine.surrogate import prepare
from spillover.jobs.inputs import framing_for
from spillover.jobs.job import started
from spillover.models.loaders import load_model
from spillover.parts.path import BackwardPath
from spillover.parts.path_rules import RULES, knobs

_POINTS, _BATCH = 32, 4
_MAKER = "spillover explain"


@with_keywords
def explain(
    image: str | Path,
    surrogate: ModelLike,
    path: str | Path | BackwardPath | None = None,
    *,
    out: str | Path,
    options: ExplainOptions,
) -> dict[str, Tensor]:
    """Draw Integrated Gradients for the predicted class, and return them by their titles.

    Args:
        image: An image file.
        surrogate: The model whose gradient is drawn.
        path: A searched path, to draw beside the plain gradient.
        out: The PNG file to write.

    Example:
        >>> list(spillover.explain("images/a/0.png", "cnn.py:build", out="figure.png"))
        ['Plain surrogate']
    """
    source, file = Path(image), Path(out)
    require_exists(source)
    require(
        file.suffix.lower() == ".png", f"The figure is a PNG file, so its name must end in .png; got {file}."
    )
    require(
        not (file.exists() and file.samefile(source)), f"{file} is the image itself. Choose another file."
    )
    require_replaceable(file, lambda content: _MAKER.encode() in content)
    searched = BackwardPath.load(path) if isinstance(path, str | Path) else path
    forms: dict[str, Sequence[Refinement]] = {"Plain surrogate": ()}
    forms |= {"Searched path": (searched,)} if searched else {}
    with started(options) as job:
        classifier = load_model(surrogate)
        framing = framing_for(classifier, options, job.device, [source])
        picture = framing.read(source)
        network = Network(classifier, framing.shape, surrogates_device([classifier], job.device))
        images = picture[None].to(network.device, network.dtype)
        label = int(network.classifier(images).argmax())
        attributions = {title: _attribute(network, form, images, label) for title, form in forms.items()}

    figure = Figure(figsize=(3.4 * (1 + len(forms)), 7 if searched else 3.7), layout="constrained")
    layout: list[Any] = [["image", *forms], ["weights"] * 3] if searched else [["image", *forms]]
    axes = figure.subplot_mosaic(layout)
    axes["image"].imshow(picture.permute(1, 2, 0).squeeze(2).numpy(), cmap="gray")
    axes["image"].set_title(f"Predicted class {label}")
    for title, attribution in attributions.items():
        heat = attribution.abs().sum(0).numpy()
        axes[title].imshow(heat, cmap="inferno", vmin=0, vmax=np.percentile(heat, 99.5))
        axes[title].set_title(title)
    for title in ("image", *forms):
        axes[title].set_axis_off()
    if searched:
        _plot_weights(axes["weights"], searched, network.sites)
    with replacing(file) as scratch:
        figure.savefig(scratch, format="png", dpi=110, metadata={"Software": _MAKER})
    return attributions


def _attribute(network: Network, refinements: Sequence[Refinement], images: Tensor, label: int) -> Tensor:
    """Integrated Gradients from black, by Gauss-Legendre quadrature."""
    work, bindings = (
        Workload(network.device, _POINTS, network.profile.flops),
        [bind(each, network) for each in refinements],
    )
    surrogate = prepare(
        network, bindings, work, CraftOptions(precision="fp32", compile=False, batch_size=_BATCH)
    )
    places, weights = (beside(images, each / 2).view(-1, _BATCH, 1, 1, 1) for each in leggauss(_POINTS))
    total = torch.zeros_like(images[0])
    for place, weight in zip(places + 0.5, weights, strict=True):
        points = (place * images).requires_grad_()
        logits = surrogate(points, Streams((), (), network.device), [])
        total += (weight * torch.autograd.grad(logits[:, label].sum(), points)[0]).sum(0)
    return (images[0] * total).cpu()


def _plot_weights(axes: Axes, path: BackwardPath, sites: SiteMap) -> None:
    ordered = [site for site in sites.sites if site.kind not in DERIVED]
    depth = {site: index / max(len(ordered) - 1, 1) for index, site in enumerate(ordered)}
    for rule in RULES:
        places = [knob.site for knob in knobs(sites, [rule], path.skip_kernel)]
        weights = [path.weights.get(site.name, {}).get(rule, 0) for site in places]
        if any(weights):
            axes.plot([depth[site] for site in places], weights, ".-", linewidth=0.8, label=rule)
    axes.set(xlabel="Depth", ylabel="Weight (0 is the true gradient)", ylim=(-0.03, 1.03))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
