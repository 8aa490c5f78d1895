"""Surrogates for classes that no public model knows: a new head on a backbone, or a small network."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spillover.core.errors import SpilloverError, raise_resource_error, require
from spillover.models.classifier import Body, Classifier

FITTED = " with a fitted head"
# Backbones lose too much below this side, and gain little above the images' own.
_LEAST_SIDE, _SIDE_STEP = 96, 32
# A firm penalty keeps a head's weights near the class means, which other models rely on too.
_PENALTY = 0.03
# Any sharper, and the loss would be flat at an image that the head was fitted on.
_SHARPNESS = 10
_SMALL_STEPS, _SMALL_BATCH = 400, 64


def suited_to(backbone: Classifier, like: Tensor) -> Classifier:
    """A copy that does not enlarge small images further than it needs to."""
    side = max(_LEAST_SIDE, -(-max(like.shape[2:]) // _SIDE_STEP) * _SIDE_STEP)
    if backbone.size and side < min(backbone.size):
        smaller = backbone.frozen(torch.device("cpu")).variant(size=side)
        if hasattr(smaller.body.network, "set_input_size"):
            smaller.body.network.set_input_size(img_size=(side, side))  # type: ignore[operator]
        try:
            smaller.profile(like)
        except SpilloverError as error:
            raise_resource_error(error)
        else:
            return smaller
    return backbone


def headless(backbone: Classifier, device: torch.device) -> Classifier:
    """A copy whose body gives the features that its head took."""
    copy = backbone.frozen(device)
    network = copy.body.network
    if hasattr(network, "reset_classifier"):
        network.reset_classifier(0)  # type: ignore[operator]
        return copy
    linear = [name for name, module in network.named_modules() if name and isinstance(module, nn.Linear)]
    require(linear, f"{backbone.name} ends in no linear layer, so it cannot take a new head.")
    network.set_submodule(linear[-1], nn.Identity())
    return copy


def with_head(trunk: Classifier, head: nn.Module) -> Classifier:
    network = nn.Sequential(Body(trunk.body.network).cpu(), head)
    return trunk.cpu().variant(network=network, name=trunk.name + FITTED, class_names=None).eval()


@torch.enable_grad()
def fitted_head(features: Tensor, labels: Tensor, classes: int) -> nn.Linear:
    mean, std = features.mean(0), features.std(0)
    # Features that barely vary on these images would otherwise get huge weights.
    scale = std + 0.2 * std.mean() + 1e-8
    standard = (features - mean) / scale
    weight, bias = (torch.zeros(shape, requires_grad=True) for shape in ((classes, len(mean)), (classes,)))
    solver = torch.optim.LBFGS([weight, bias], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        solver.zero_grad()
        penalty = _PENALTY * (weight.square().sum() + 0.01 * bias.square().sum())
        value = F.cross_entropy(F.linear(standard, weight, bias), labels) + penalty
        value.backward()
        return value

    solver.step(loss)
    head = nn.utils.skip_init(nn.Linear, len(mean), classes).requires_grad_(False)
    head.weight.copy_((weight / scale).detach())
    head.bias.copy_(bias.detach() - head.weight @ mean)
    return head


class NearestMean(nn.Module):
    """A head for a few images of each of many classes: the cosine with each class's mean features."""

    centre: Tensor

    def __init__(self, features: Tensor, labels: Tensor, classes: int) -> None:
        super().__init__()
        self.register_buffer("centre", features.mean(0))
        sums = features.new_zeros(classes, features.shape[1])
        sums.index_add_(0, labels, F.normalize(features - self.centre))
        self.means = nn.Parameter(_SHARPNESS * F.normalize(sums), requires_grad=False)

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(F.normalize(features - self.centre), self.means)


@torch.no_grad()
def features_of(trunk: Classifier, images: Tensor) -> Tensor:
    return trunk.body(trunk.preprocess(images.to(trunk.mean.device))).float().cpu()


def _pooling(channels: int, classes: int) -> nn.Module:
    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.AvgPool2d(2, ceil_mode=True)]

    head = nn.Flatten(), nn.Dropout(0.25), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, classes)
    return nn.Sequential(*stage(channels, 16), *stage(16, 32), nn.AdaptiveAvgPool2d(7), *head)


def _strided(channels: int, classes: int) -> nn.Module:
    def stage(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()]

    head = nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Linear(48 * 3 * 3, classes)
    return nn.Sequential(*stage(channels, 16, 1), *stage(16, 32, 2), *stage(32, 48, 2), *head)


# The first leans on shapes and the second on textures, so they fool different models.
SMALL_NETWORKS = {"pooling": _pooling, "strided": _strided}


def small_network(kind: str, images: Tensor, classes: int) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        return SMALL_NETWORKS[kind](images.shape[1], classes).to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _statistics(images: Tensor) -> tuple[float, float]:
    return float(images.mean()), float(images.std()) + 1e-6


def as_small_surrogate(kind: str, network: nn.Module, images: Tensor) -> Classifier:
    mean, std = _statistics(images)
    return Classifier(
        network, name=f"a small {kind} CNN", mean=mean, std=std, channels=images.shape[1]
    ).eval()


@torch.enable_grad()
def trained_small_network(kind: str, images: Tensor, labels: Tensor, classes: int, seed: int) -> nn.Module:
    """Trained from scratch, as models of small images mostly are: it resembles them as no backbone does."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = SMALL_NETWORKS[kind](images.shape[1], classes)
        network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        mean, std = _statistics(images)
        solver = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
        schedule = torch.optim.lr_scheduler.OneCycleLR(solver, 4e-3, total_steps=_SMALL_STEPS)
        for rows in torch.randint(len(images), (_SMALL_STEPS, _SMALL_BATCH)):
            solver.zero_grad()
            F.cross_entropy(network((images[rows] - mean) / std), labels[rows]).backward()
            solver.step()
            schedule.step()
    return network
