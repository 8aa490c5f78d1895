"""How visible a perturbation is, one value per image."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor

_WINDOW = 7


def psnr(clean: Tensor, adversarial: Tensor) -> Tensor:
    """In decibels."""
    return -10 * (adversarial - clean).square().flatten(1).mean(1).log10()


def ssim(clean: Tensor, adversarial: Tensor) -> Tensor:
    """Wang et al.'s structural similarity, with a uniform 7x7 window and the sample covariance."""
    side = min(_WINDOW, *clean.shape[2:])
    mean, unbias = partial(F.avg_pool2d, kernel_size=side, stride=1), side**2 / max(side**2 - 1, 1)
    first, second = mean(clean), mean(adversarial)
    product, squares = first * second, first**2 + second**2
    covariance = unbias * (mean(clean * adversarial) - product)
    variances = unbias * (mean(clean**2 + adversarial**2) - squares)
    brightness = (2 * product + 0.01**2) / (squares + 0.01**2)
    return (brightness * (2 * covariance + 0.03**2) / (variances + 0.03**2)).flatten(1).mean(1)
