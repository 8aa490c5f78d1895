"""ATT (NeurIPS 2024): damp a transformer's extreme gradients, and drop the patches that matter least."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from spillover.core.attack import Attack, Batch, FeatureLoss, Gradient, Probe
from spillover.core.errors import require, require_in
from spillover.core.rules import Binding, Flow, KeepsNotes, Pass, Rule
from spillover.core.sites import Kind, Site, SiteMap
from spillover.core.tensors import beside, divide, image_axes
from spillover.parts.feature_losses import Tap
from spillover.parts.transformer_rules import Blocks, as_tokens, between_extremes, extreme_places, from_tokens

_GRID, _PATCH = 14, 16
_FIRST_CHANCE, _DAMPING = 0.99, 0.5


class Settings(NamedTuple):
    """The first `depth` attention maps pass a gradient. A patch's last chance is `floor` + up to `span`."""

    source: str
    depth: int
    scales: tuple[float, float, float]
    floor: float
    span: float


_VIT_B = Settings("ViT-B", 10, (0.45, 0.7, 0.65), 0.4, 0.4)
# Keyed by architecture: attention maps, then the first one's shape.
PUBLISHED: dict[tuple[int, ...], Settings] = {
    (12, 12, 197, 197): _VIT_B,
    (13, 4, 962, 962): Settings("PiT-B", 9, (0.25, 0.6, 0.65), 0.45, 0.3),
    (26, 8, 196, 196): Settings("CaiT-S", 4, (0.3, 1.0, 0.6), 0.4, 0.35),
    (8, 6, 196, 196): Settings("Visformer-S", 8, (0.4, 0.8, 0.3), 0.25, 0.15),
}


@dataclass(frozen=True, kw_only=True)
class TuneTokens:
    """Scale TGR's three gradients, and about halve what TGR would zero. None means the published value.

    That factor falls by `response` times the growth of the gradient's deviation since the block above.
    """

    depth: int | None = None
    attention: float | None = None
    qkv: float | None = None
    mlp: float | None = None
    response: float = 0.01

    def __post_init__(self) -> None:
        require_in("ATT's depth", self.depth, "[0, inf)")
        require_in("ATT's response", self.response, "[0, 1]")
        for scale in (self.attention, self.qkv, self.mlp):
            require_in("ATT's scales", scale, "[0, 1]")

    def check(self, attack: Attack) -> None:
        require(
            not isinstance(attack.loss, FeatureLoss),
            "ATT reads the features of its own layer, so it does not combine with a feature loss.",
        )

    def bind(self, sites: SiteMap) -> Binding:
        maps = sites.select("ATT", Kind.ATTENTION_SCORES)
        general = _VIT_B._replace(source="ViT-B, scaled to the depth", depth=round(len(maps) * 10 / 12))
        usual = PUBLISHED.get((len(maps), *maps[0].shape), general)
        depth = usual.depth if self.depth is None else self.depth
        require(
            depth <= len(maps), f"ATT's depth is {depth}, but {sites.model} has {len(maps)} attention maps."
        )
        given = zip((self.attention, self.qkv, self.mlp), usual.scales, strict=True)
        scales = [published if scale is None else scale for scale, published in given]
        rules: list[tuple[Site, Rule]] = []
        for kind, scale in zip((Kind.ATTENTION_SCORES, Kind.QKV, Kind.MLP_OUTPUT), scales, strict=True):
            for site in Blocks().select(sites, "ATT", kind):
                is_cut = kind is Kind.ATTENTION_SCORES and site.index >= depth
                rules.append((site, _Damp(kind, 0 if is_cut else scale, self.response, site.channels_first)))
        layer = _last_patches(sites, maps[-1])
        rules.append((layer, _Importance(1 if layer.channels_first else -1, usual.floor, usual.span)))
        settings = {"depth": depth, "scales": scales, "layer": layer.module, "defaults_from": usual.source}
        note = "ATT's paper has no settings for this architecture, so they follow ViT-B's."
        return Binding(rules, settings, note if usual is general else "")


def _last_patches(sites: SiteMap, last_map: Site) -> Site:
    """What enters the last block that reads the patches. After it, only a class token may matter."""
    earlier = sites.sites[: sites.sites.index(last_map)]
    found = [site for site in earlier if site.kind is Kind.TRUNK and site.shape != site.per_channel]
    require(found, f"ATT needs patch features before the last attention, and {sites.model} has none.")
    return found[-1]


@dataclass(frozen=True)
class _Damp(KeepsNotes):
    """Each kind of site hands its variance down the backward pass, in the notebook."""

    kind: Kind
    scale: float
    response: float
    channels_first: bool

    def state(self, site: Site, carried: Tensor | None, this: Pass) -> Any:
        if not self.response:
            return ()
        pages = this.dial.pages if this.dial else {}
        pages[self.kind] = None
        return pages

    def backward(self, flow: Flow, pages: Any) -> Tensor:
        gradient = flow.input_gradient * self.scale
        factor = gradient.new_full((len(gradient),), _DAMPING)
        if self.response:
            require(not torch.compiler.is_compiling(), "Compiled blocks cannot share ATT's variances.")
            if (above := pages[self.kind]) is not None:
                growth = torch.where(above > 0, (_variance(gradient) / above).sqrt(), 1)
                factor = (_DAMPING + self.response * (1 - growth)).clamp(0, 1).to(gradient.dtype)
        damp = self._of_maps if self.kind is Kind.ATTENTION_SCORES else self._of_tokens
        gradient = damp(gradient, factor)
        if self.response:
            pages[self.kind] = _variance(gradient)
        return gradient

    def _of_maps(self, gradient: Tensor, factor: Tensor) -> Tensor:
        factor = factor.view(-1, *[1] * (gradient.ndim - 2))
        for axis, places in zip((-2, -1), extreme_places(gradient), strict=True):
            line = torch.arange(gradient.shape[axis], device=gradient.device)
            high, low = (torch.where(line == place[..., None], factor, 1) for place in places)
            gradient.mul_((high * low).unsqueeze(-3 - axis))
        return gradient

    def _of_tokens(self, gradient: Tensor, factor: Tensor) -> Tensor:
        tokens, factor = as_tokens(gradient, self.channels_first), factor.view(-1, 1, 1)
        factors = between_extremes(tokens).mul_(1 - factor).add_(factor)
        return from_tokens(factors.mul_(tokens), gradient, self.channels_first)


def _variance(values: Tensor) -> Tensor:
    # From two sums, which are several times faster than torch's variance. A gradient's mean is near zero.
    flat = values.flatten(1).to(torch.promote_types(values.dtype, torch.float32))
    squares = torch.linalg.vector_norm(flat, dim=1).square() - flat.sum(1).square() / flat.shape[1]
    return squares.clamp(min=0) / max(flat.shape[1] - 1, 1)


@dataclass(frozen=True)
class _Importance(Tap):
    floor: float
    span: float


@dataclass(frozen=True)
class FadePatches:
    """An estimator: show the perturbation on fewer patches at each step, favouring the important ones."""

    def __call__(
        self, gradient_at: Gradient, images: Tensor, last: Tensor | None, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        if last is None:
            chances = [last_chances(probe, batch.clean) for probe in gradient_at.probes]
            last = torch.stack(chances).mean(0) if chances else images.new_full((), _FIRST_CHANCE)
        chance = _FIRST_CHANCE + (last - _FIRST_CHANCE) * (batch.progress + 1 / batch.steps)
        kept = (beside(images, batch.streams.fractions(1, _GRID, _GRID)) < chance).to(images.dtype)
        kept = F.interpolate(kept, images.shape[2:])
        return kept * gradient_at(batch.clean.lerp(images, kept)), last


def last_chances(probe: Probe, clean: Tensor) -> Tensor:
    """Each patch's chance of being kept at the last step."""
    assert isinstance(probe.tap, _Importance)
    weights = probe.feature_gradient(clean, lambda logits: logits.sum(1), transformed=False)
    importance = _on_grid((probe.features(clean) * weights).sum(1, keepdim=True), clean)
    patches = F.avg_pool2d(F.interpolate(importance, _GRID * _PATCH, mode="bilinear"), _PATCH)
    patches = patches - patches.amin(image_axes(patches), keepdim=True)
    return probe.tap.floor + probe.tap.span * divide(patches, patches.amax(image_axes(patches), keepdim=True))


def _on_grid(values: Tensor, images: Tensor) -> Tensor:
    """Tokens as a map: square or shaped like the images, whichever leaves fewer class tokens over."""
    if values.ndim == 4:
        return values
    values, (height, width) = values.flatten(2), images.shape[2:]
    count = values.shape[2]
    like_images = math.isqrt(count * height // width), math.isqrt(count * width // height)
    grid = max(like_images, (math.isqrt(count),) * 2, key=math.prod)
    return values[..., count - math.prod(grid) :].unflatten(2, grid)
