"""A first run: small pretrained models on the bundled photographs."""

from pathlib import Path

from spillover.core.progress import SILENT, Progress
from spillover.data.images import PHOTOS
from spillover.methods.compose import attack
from spillover.workflows.run import run
from spillover.workflows.scoring import Summary


def demo(out: str | Path = "spillover-demo", *, progress: Progress = SILENT) -> Summary:
    """FPR on DeiT-T, scored on two CNNs that it never saw. The weights are about 90 MB."""
    victims = ["resnet18.a1_in1k", "efficientnet_b0.ra_in1k"]
    return run(PHOTOS, "deit_tiny_patch16_224.fb_in1k", attack("fpr"), victims, out=out, progress=progress)
