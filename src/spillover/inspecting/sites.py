"""List a model's sites."""

import torch

from spillover.core.keywords import with_keywords
from spillover.core.options import FramingOptions, ModelLike, SizeOptions
from spillover.core.sites import SiteMap
from spillover.engine.network import Network
from spillover.jobs.inputs import framing_for
from spillover.models.loaders import load_model


@with_keywords
def sites(model: ModelLike, *, options: SizeOptions) -> SiteMap:
    """The places in a model where rules can act.

    Args:
        model: The model to look into.

    Example:
        >>> len(spillover.sites("cnn.py:build").of("branch"))
        2
    """
    classifier, device = load_model(model), torch.device("cpu")
    return Network(
        classifier, framing_for(classifier, options.into(FramingOptions), device).shape, device
    ).sites
