"""How visible a perturbation is. Images are arrays in [0, 1], shaped (height, width, channel)."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from spillover.store.results import Results

_WINDOW, _MOST_MEASURED = 7, 64


def visibility(results: Results) -> tuple[float, float, int] | None:
    """Mean PSNR and SSIM, and how many of the changed images they were taken on."""
    measured = []
    for sample in results.samples[:: -(-len(results.samples) // _MOST_MEASURED)]:
        pictures = map(results.folder.picture, (sample.clean, sample.adversarial))
        clean, changed = (np.atleast_3d(np.asarray(picture, np.float32)) / 255 for picture in pictures)
        if not np.array_equal(clean, changed):
            measured.append((psnr(clean, changed), ssim(clean, changed)))
    if not measured:
        return None
    decibels, similarity = np.mean(measured, 0).tolist()
    return decibels, similarity, len(measured)


def psnr(clean: np.ndarray, adversarial: np.ndarray) -> float:
    """In decibels."""
    return float(-10 * np.log10(np.square(adversarial - clean).mean()))


def ssim(clean: np.ndarray, adversarial: np.ndarray) -> float:
    """Wang et al.'s structural similarity, with a uniform 7x7 window and the sample covariance."""
    side = min(_WINDOW, *clean.shape[:2])

    def mean(values: np.ndarray) -> np.ndarray:
        for axis in (0, 1):
            values = sliding_window_view(values, side, axis) @ np.full(side, 1 / side, values.dtype)
        return values

    first, second, unbias = mean(clean), mean(adversarial), side**2 / max(side**2 - 1, 1)
    product, squares = first * second, first**2 + second**2
    covariance = unbias * (mean(clean * adversarial) - product)
    variances = unbias * (mean(clean**2 + adversarial**2) - squares)
    brightness = (2 * product + 0.01**2) / (squares + 0.01**2)
    return float((brightness * (2 * covariance + 0.03**2) / (variances + 0.03**2)).mean())
