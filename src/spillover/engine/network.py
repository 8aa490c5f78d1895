"""A classifier as the engine holds it, with its graph and sites."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import torch
from torch import Tensor
from torch.fx import Graph, Node

from spillover.core.attack import Pool, Sighting
from spillover.core.errors import CaptureError, is_out_of_memory
from spillover.core.numerics import true_fp32
from spillover.core.rules import Rule, State
from spillover.core.sites import Site, SiteMap
from spillover.data.images import Framing, bundled_photos
from spillover.graph.capture import capture
from spillover.graph.cuda import Forward
from spillover.graph.rewrite import rewrite
from spillover.graph.sites import find_sites
from spillover.models.cache_key import cache_key
from spillover.models.classifier import CannotRunError, Classifier
from spillover.models.outputs import to_scores
from spillover.store.records import ModelEntry


def surrogates_device(surrogates: Sequence[Classifier], device: torch.device) -> torch.device:
    """An ONNX or .pt2 file computes on the CPU, so the states of the rules on its layers must lie there."""
    return torch.device("cpu") if any(each.foreign for each in surrogates) else device


class Network:
    """A frozen copy of a classifier on its device, for images of one shape. It is captured on first need."""

    def __init__(self, classifier: Classifier, shape: Sequence[int], device: torch.device) -> None:
        self.profile = classifier.profile(torch.empty(0, *shape, device=device))
        self.classifier, self.device, self.dtype = classifier.frozen(device), device, classifier.dtype
        # Checks use fixed photographs, so that no choice depends on which images a job holds.
        self._framing = Framing.of_shape(shape)
        self.photos = bundled_photos(self._framing, 2).to(device, self.dtype)
        self._pool: Pool | None = None
        self._scaled: dict[float, Network | None] = {}

    @torch.no_grad()
    def pool(self) -> Pool:
        """The bundled photographs and their mirror images. Partners from a batch would couple its images."""
        if self._pool is None:
            photos = bundled_photos(self._framing).to(self.photos)
            labels = self.classifier(photos).argmax(1)
            self._pool = Pool(torch.cat([photos, photos.flip(3)]), labels.repeat(2))
        return self._pool

    @cached_property
    def description(self) -> ModelEntry:
        return self.classifier.describe(self._framing.shape, self.device)

    @cached_property
    @true_fp32()
    def key(self) -> tuple[object, ...] | None:
        """What its results are kept under between runs. None where no key would notice every change."""
        if self.classifier.foreign:
            return None
        # On a copy, since a forward pass may leave things behind.
        inputs = self.classifier.preprocess(self.photos[:1])
        rest = cache_key(self.classifier.frozen(self.device).body, inputs)
        return (self.description["identity"], rest, self._framing.shape, str(self.device)) if rest else None

    @cached_property
    def _captured(self) -> Graph | str:
        model = self.classifier
        try:
            return capture(model.body, model.preprocess(self.photos), model.name, self.key)
        except CaptureError as error:
            return str(error)

    @property
    def capture_fault(self) -> str | None:
        """Why it has no graph."""
        return self._captured if isinstance(self._captured, str) else None

    @property
    def graph(self) -> Graph:
        if isinstance(self._captured, str):
            raise CaptureError(self._captured)
        return self._captured

    @cached_property
    def _found(self) -> tuple[SiteMap, dict[Site, Node]]:
        return find_sites(self.graph, self.classifier.name)

    @property
    def sites(self) -> SiteMap:
        return self._found[0]

    @cached_property
    def sighting(self) -> Sighting:
        sites = None if self.capture_fault else self.sites
        side = min(self.classifier.size or self._framing.size)
        model = self.description
        names = model["name"], model["weights_hash"], str(model["identity"])
        return Sighting(*names, side, min(self._framing.size), sites, lambda share: bool(self.scaled(share)))

    def scaled(self, share: float) -> "Network | None":
        """The same weights at this share of their input's side, if they run there with the same sites."""
        if share == 1:
            return self
        if share not in self._scaled:
            size = [round(share * side) for side in self.classifier.size or self._framing.size]
            self._scaled[share] = None
            with suppress(CannotRunError, CaptureError):
                smaller = Network(self.classifier.variant(size=size), self._framing.shape, self.device)
                smaller.key = self.key and (*self.key, share)
                if smaller.sites.fingerprint() == self.sites.fingerprint():
                    self._scaled[share] = smaller
        return self._scaled[share]

    def with_rules(self, rules: Sequence[tuple[Site, Rule]]) -> Graph:
        return rewrite(self.graph, self._found[1] if rules else {}, rules)

    def logits(
        self, forward: Forward, images: Tensor, dtype: torch.dtype, states: Sequence[State] = ()
    ) -> tuple[Tensor, list[Tensor | None]]:
        """Run one of this network's faster forms, between its own preprocessing and its own logits."""
        outputs, carried = forward(self._inputs(images, dtype), states)
        return self.classifier.to_logits(outputs.to(self.dtype), self.profile), carried

    def scores(self, forward: Forward, images: Tensor) -> Tensor:
        """As `logits`, but with any background class, which is an answer too."""
        return to_scores(forward(self._inputs(images, self.dtype), ())[0].to(self.dtype), self.profile)

    def _inputs(self, images: Tensor, dtype: torch.dtype) -> Tensor:
        return self.classifier.preprocess(images).to(dtype, memory_format=torch.channels_last)

    def uncaptured(self, dtype: torch.dtype) -> Forward:
        """The module itself. It takes channels-last memory, which is faster, unless it calls `view` on it."""
        body = self.classifier.body
        body = body if dtype == self.dtype else copy.deepcopy(body).to(dtype)
        layout = torch.channels_last

        def forward(images: Tensor, states: Sequence[Tensor]) -> tuple[Tensor, list[Tensor | None]]:
            nonlocal layout
            try:
                # On one image in this layout, torch's batch norm can give a wrong gradient.
                is_alone = len(images) == 1 and images.requires_grad and layout == torch.contiguous_format
                inputs = images.repeat(2, 1, 1, 1) if is_alone else images
                return body(inputs.contiguous(memory_format=layout))[: len(images)], []
            except RuntimeError as error:
                if layout == torch.contiguous_format or is_out_of_memory(error):
                    raise
                layout = torch.contiguous_format
                return forward(images, states)

        return forward
