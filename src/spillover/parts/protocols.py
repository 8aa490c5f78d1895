"""What a part of your own is written with, gathered so that `spillover.parts` offers it."""

from spillover.core.attack import Batch, Estimator, FeatureLoss, Gradient, Loss, Probe, Transform, Update
from spillover.core.rules import BackwardRule, Binding, Flow, ForwardRule, Pass, Refinement, Role, Stateless
from spillover.core.sites import Kind, Site, SiteMap
from spillover.core.streams import Streams

__all__ = [
    "BackwardRule",
    "Batch",
    "Binding",
    "Estimator",
    "FeatureLoss",
    "Flow",
    "ForwardRule",
    "Gradient",
    "Kind",
    "Loss",
    "Pass",
    "Probe",
    "Refinement",
    "Role",
    "Site",
    "SiteMap",
    "Stateless",
    "Streams",
    "Transform",
    "Update",
]
