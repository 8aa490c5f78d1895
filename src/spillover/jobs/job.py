"""What every step of one command shares."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from spillover.core.errors import raise_resource_error
from spillover.core.numerics import true_fp32
from spillover.core.options import DeviceOptions, RunOptions
from spillover.core.progress import Progress
from spillover.core.team import Team, joined
from spillover.engine.memory import keep_freed_memory
from spillover.engine.predictor import Predictor
from spillover.graph.hardware import choose_device
from spillover.models.classifier import Classifier


@dataclass(frozen=True)
class Job:
    device: torch.device
    batch_size: int | None
    progress: Progress
    team: Team

    def predictor(self, model: Classifier, shape: Sequence[int], count: int = 0) -> Predictor:
        return Predictor(model, shape, count, self.device, self.batch_size)


@contextmanager
def started(options: DeviceOptions, images: torch.Tensor | None = None) -> Iterator[Job]:
    """Set aside whatever surrounds the call, such as autocast. By default, `images` decide the device."""
    keep_freed_memory()
    own = options.into(RunOptions)
    try:
        with joined(own.distributed) as team, torch.inference_mode(False), true_fp32():
            yield Job(choose_device(own.device, images, team.local_rank), own.batch_size, own.progress, team)
    except Exception as error:
        raise_resource_error(error)
        raise
