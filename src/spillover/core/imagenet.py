"""ImageNet's classes. timm knows them too, but importing it would double the time of a report."""

from functools import cache
from pathlib import Path

IMAGENET_CLASSES = 1000


@cache
def imagenet_names() -> dict[str, str]:
    """Each WordNet id's comma-separated names, in the order of the classes."""
    _credit, *lines = Path(__file__).with_suffix(".txt").read_text("utf-8").splitlines()
    return dict(line.split(" ", 1) for line in lines)
