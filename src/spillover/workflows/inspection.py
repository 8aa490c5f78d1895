"""Look inside a model."""

import torch

from spillover.core.sites import SiteMap
from spillover.data.images import Size
from spillover.engine.network import Network
from spillover.models.loaders import ModelLike, load_model
from spillover.workflows.inputs import framing_for


def sites(model: ModelLike, *, size: Size | None = None) -> SiteMap:
    """The places in a model where rules can act."""
    classifier, device = load_model(model), torch.device("cpu")
    return Network(classifier, framing_for(classifier, size, "squash", device).shape, device).sites
