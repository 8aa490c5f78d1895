"""Show what a backward path does: attributions (PAS, Fig. 1) and weights against depth (Fig. 5)."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from captum.attr import IntegratedGradients
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from spillover.core.errors import require
from spillover.core.files import replacing, require_exists, require_writable
from spillover.core.rules import Refinement
from spillover.core.sites import DERIVED, SiteMap
from spillover.core.streams import Streams
from spillover.data.images import Size
from spillover.engine.fitting import bind
from spillover.engine.network import Network
from spillover.engine.plan import Job
from spillover.engine.surrogate import prepare
from spillover.graph.hardware import choose_device
from spillover.models.loaders import ModelLike, load_model
from spillover.parts.path import BackwardPath
from spillover.parts.path_rules import RULES, knobs
from spillover.workflows.inputs import framing_for

_POINTS, _BATCH = 32, 4


def explain(
    image: str | Path,
    surrogate: ModelLike,
    path: str | Path | BackwardPath | None = None,
    *,
    out: str | Path,
    size: Size | None = None,
    resize: str = "squash",
    device: str | torch.device = "auto",
) -> dict[str, Tensor]:
    """Draw Integrated Gradients for the predicted class into the PNG file `out`, and return them."""
    source, file = Path(image), Path(out)
    require_exists(source)
    require(
        file.suffix.lower() == ".png", f"The figure is a PNG file, so its name must end in .png; got {file}."
    )
    require(
        not (file.exists() and file.samefile(source)), f"{file} is the image itself. Choose another file."
    )
    require_writable(file)
    searched = BackwardPath.load(path) if isinstance(path, str | Path) else path
    classifier, where = load_model(surrogate), choose_device(device)
    framing = framing_for(classifier, size, resize, where, [source])
    picture = framing.read(source)
    network = Network(classifier, framing.shape, where)
    images = picture[None].to(network.device, network.dtype)
    label = int(network.classifier(images).argmax())
    forms: dict[str, Sequence[Refinement]] = {"Plain surrogate": ()} | (
        {"Searched path": (searched,)} if searched else {}
    )
    attributions = {
        title: _attribute(network, refinements, images, label) for title, refinements in forms.items()
    }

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
        figure.savefig(scratch, format="png", dpi=110)
    return attributions


def _attribute(network: Network, refinements: Sequence[Refinement], images: Tensor, label: int) -> Tensor:
    job = Job(network.device, _POINTS, network.profile.flops)
    bindings = [bind(refinement, network) for refinement in refinements]
    surrogate = prepare(network, bindings, job, precision="fp32", compile=False, batch_size=_BATCH)
    method = IntegratedGradients(lambda points: surrogate(points, Streams((), (), network.device), []))
    return (
        method.attribute(images, target=label, n_steps=_POINTS, internal_batch_size=_BATCH)[0].detach().cpu()
    )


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
