"""Look inside a model."""

import torch

from spillover.core.sites import SiteMap
from spillover.engine.network import Network
from spillover.models.loaders import ModelLike, load_model
from spillover.workflows.inputs import framing_for


def sites(model: ModelLike, *, size: int | None = None) -> SiteMap:
    """The places in a model where rules can act."""
    classifier = load_model(model)
    return Network(classifier, framing_for(classifier, size).shape, torch.device("cpu")).sites
