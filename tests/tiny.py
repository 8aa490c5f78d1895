"""Tiny models with seeded random weights. They also serve the command line, as `tiny:NAME`."""

import functools

import torch
from timm.models.vision_transformer import Block, VisionTransformer
from torch import nn

SIZE, CLASSES = 32, 10


def seeded(build):
    @functools.wraps(build)
    def factory(*args, seed=0, **kwargs):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            return randomised(build(*args, **kwargs)).eval()

    return factory


@torch.no_grad()
def randomised(model):
    """Fresh networks start with zero gains and heads, or unit statistics, which would hide faults."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.weight.uniform_(0.5, 1)
            module.bias.normal_(0, 0.1)
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(0.8, 1.5)
        elif isinstance(module, nn.Linear | nn.Conv2d):
            nn.init.normal_(module.weight, std=module.weight[0].numel() ** -0.5)
    return model


@seeded
def vit(classes=CLASSES):
    return VisionTransformer(SIZE, 8, num_classes=classes, embed_dim=32, depth=2, num_heads=2)


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.branch = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1),
            nn.BatchNorm2d(width),
            nn.ReLU(True),
            nn.Conv2d(width, width, 1),
        )

    def forward(self, values):
        result = self.branch(values)
        result += values
        return result.relu_()


@seeded
def cnn(classes=CLASSES):
    stem = nn.Conv2d(3, 16, 5, 2, 2), nn.BatchNorm2d(16), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(
        *stem, Residual(16), Residual(16), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(64, classes)
    )


class Tokens(nn.Module):
    def forward(self, maps):
        return maps.flatten(2).mT


@seeded
def hybrid():
    """Has every kind of site, so that every method fits."""
    stem = nn.Conv2d(3, 16, 5, 2, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
    attention = nn.Conv2d(16, 16, 2, 2), Tokens(), Block(16, 2, qkv_bias=True)
    return nn.Sequential(*stem, Residual(16), Residual(16), *attention, nn.Flatten(), nn.Linear(256, CLASSES))


def other_cnn():
    return cnn(seed=1)


def three_classes():
    return cnn(classes=3)


class Wrapped(nn.Module):
    def __init__(self, inner, before=lambda images: images, after=lambda logits: logits):
        super().__init__()
        self.inner, self.before, self.after = inner, before, after

    def forward(self, images):
        return self.after(self.inner(self.before(images)))


def blind():
    return Wrapped(cnn(), before=lambda images: 0 * images)


class Brightness(nn.Module):
    """A model that is really accurate: the class is the tenth of [0, 1] that the mean brightness lies in."""

    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter((torch.arange(CLASSES) + 0.5) / CLASSES)

    def forward(self, images):
        return -100 * (images.mean((1, 2, 3))[:, None] - self.centres) ** 2


def dimmer():
    """Another accurate model."""
    model = Brightness()
    model.centres.data += 0.01
    return model


def pictures(count, seed=0, size=SIZE):
    levels = torch.randint(0, 256, (count, 3, size, size), generator=torch.Generator().manual_seed(seed))
    return levels / 255


def predicted(model, images):
    with torch.no_grad():
        return model(images).argmax(1)


def labeller(images):
    return Brightness()(images).argmax(1).tolist()


def hardy():
    """Like Brightness, but it reads the class from which rows are lit, and that no small change can alter."""
    return Wrapped(nn.Identity(), after=lambda images: 50 * images[:, :, :CLASSES, 0].mean(1))


def uncapturable():
    """Accurate, but it branches on its data."""
    return Wrapped(dimmer(), before=lambda images: images if images.sum() >= 0 else -images)


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        return 0 * gradient


def masking():
    """As easy to fool as Brightness, but its gradient says nothing."""
    return Wrapped(Brightness(), before=_NoGradient.apply)
