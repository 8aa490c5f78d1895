"""Every option, with its default and its help. Nothing here imports torch, so `--help` is instant."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spillover.core.keywords import Options, option
from spillover.core.progress import SILENT, Progress

if TYPE_CHECKING:
    import torch

    from spillover.core.attack import Attack
    from spillover.defenses.stages import Defense

ModelLike = str | Path | Callable[..., Any]
Models = ModelLike | Sequence[ModelLike]
Data = str | Path | Iterable[Any]
Budgets = float | str | Sequence[float | str]
# One side, or the height and the width.
Size = int | tuple[int, int]
MAX_SIDE = 4096
DEFAULT_SURROGATE = "resnet50.a1_in1k"
PUBLIC_SURROGATES = ("resnet18.a1_in1k", "deit_tiny_patch16_224.fb_in1k")


@dataclass(frozen=True, kw_only=True)
class BudgetOptions(Options):
    eps: float | str | None = option(None, "The budget.", shown="16/255")


@dataclass(frozen=True, kw_only=True)
class NormOptions(BudgetOptions):
    norm: str = option("linf", "How the budget is measured.", metavar="linf|l2")


@dataclass(frozen=True, kw_only=True)
class GoalOptions(NormOptions):
    targeted: bool = option(False, "Aim at the label file's targets, or at seeded random ones.", bool)


@dataclass(frozen=True, kw_only=True)
class AttackOptions(GoalOptions):
    steps: int | None = option(None, "Steps of the attack.", int, shown="10")
    step_size: float | str | None = option(None, "Such as 2/255.", shown="by attack")


@dataclass(frozen=True, kw_only=True)
class SeedOptions(Options):
    seed: int = option(0, "Seeds every random draw.", int)


@dataclass(frozen=True, kw_only=True)
class SizeOptions(Options):
    size: Size | None = option(None, "The images' size.", Size, "SIDE|HxW", "the model's")


@dataclass(frozen=True, kw_only=True)
class FramingOptions(SizeOptions):
    resize: str = option("squash", "How images reach that size.", metavar="squash|crop")


@dataclass(frozen=True, kw_only=True)
class LabelOptions(Options):
    limit: int | None = option(None, "Use at most this many images.", int, "N")
    label_base: int | None = option(None, "The first class's number.", int, "0|1", "by layout")
    ignore_labels: bool = option(False, "Use the model's own predictions as labels.", bool)
    skip_bad: bool = option(False, "Go on without unreadable images.", bool)


@dataclass(frozen=True, kw_only=True)
class DataOptions(LabelOptions, FramingOptions):
    pass


@dataclass(frozen=True, kw_only=True)
class DeviceOptions(Options):
    device: str | torch.device = option("auto", "auto, cpu, cuda, cuda:N or mps.")


@dataclass(frozen=True, kw_only=True)
class BatchOptions(DeviceOptions):
    batch_size: int | None = option(None, "Images per pass.", int, shown="automatic")


@dataclass(frozen=True, kw_only=True)
class GradientOptions(BatchOptions, SeedOptions):
    precision: str = option("auto", "For gradients; victims run in fp32.", metavar="auto|fp32|bf16|int8")


@dataclass(frozen=True, kw_only=True)
class CraftOptions(GradientOptions):
    compile: bool | None = option(None, "Compile the surrogate.", bool | None, shown="if it pays")


@dataclass(frozen=True, kw_only=True)
class RandomOptions(Options):
    random: bool = option(False, "The model is random on purpose, as a defence.", bool)


@dataclass(frozen=True, kw_only=True)
class AccessOptions(GradientOptions, RandomOptions):
    access: str | None = option(
        None, "The strongest attacker to run.", str, "transfer|queries|weights", "the strongest possible"
    )
    queries: int | None = option(
        None, "The most for each image and budget.", int, "N", "1000; 100 for a server"
    )


@dataclass(frozen=True, kw_only=True)
class DirectOptions(AccessOptions, NormOptions):
    pass


@dataclass(frozen=True, kw_only=True)
class ProgressOptions(Options):
    progress: Progress = option(SILENT, "Told of each task as it advances.", None)


@dataclass(frozen=True, kw_only=True)
class TeamOptions(ProgressOptions):
    distributed: bool = option(False, "Every process of a torchrun job makes this call.", None)


@dataclass(frozen=True, kw_only=True)
class ImportOptions(Options):
    imports: str | Path | Sequence[str | Path] = option(
        (), "Python files to run first, which register methods of your own.", list[Path], "FILE.py"
    )


@dataclass(frozen=True, kw_only=True)
class RunOptions(TeamOptions, CraftOptions, DataOptions, ImportOptions, AttackOptions):
    at_step: int | Sequence[int] = option(
        (), "Also keep and score the images after these steps.", list[int], "N"
    )


@dataclass(frozen=True, kw_only=True)
class CompareOptions(RunOptions):
    eps: Budgets = option((), "The budgets, each with a table of its own.", list[str], shown="16/255")  # type: ignore[assignment]
    seed: int = option(0, "The first seed.", int)
    seeds: int = option(1, "How many seeds to run, for a mean and a deviation.", int, "N")
    sweep: str | Sequence[str] | Mapping[str, Sequence[object]] = option(
        (), "A row for each value, as in mi.momentum=0,0.5,1 or steps=5,10.", list[str], "NAME=VALUES"
    )
    all_images: bool = option(
        False, "Count over all images, as most papers do, not only those that a victim gets right.", bool
    )


@dataclass(frozen=True, kw_only=True)
class PrepareOptions(SeedOptions, ImportOptions):
    precision: str = option("fp32", "For the attack's gradients.", metavar="fp32|bf16")
    strict: bool = option(True, "Raise, not warn, if no image of a batch has a gradient.", bool)


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(BatchOptions, SeedOptions):
    pass


@dataclass(frozen=True, kw_only=True)
class EvaluateRunOptions(TeamOptions, BatchOptions):
    pass


@dataclass(frozen=True, kw_only=True)
class EvaluateImagesOptions(EvaluateRunOptions, LabelOptions, GoalOptions):
    eps: float | str | None = option(None, "The budget that the images claim.", shown="16/255")
    targeted: bool = option(False, "Only the label file's targets count as fooled.", bool)
    surrogate: Models = option(
        (), "What the images were made on, to mark it as white-box.", list[str], "MODEL"
    )
    clip: bool = option(False, "Bring images that lie outside the budget into it.", bool)
    subset: bool = option(False, "Go on without the clean images that have no adversarial one.", bool)


@dataclass(frozen=True, kw_only=True)
class ExplainOptions(DeviceOptions, FramingOptions):
    pass


@dataclass(frozen=True, kw_only=True)
class GateOptions(Options):
    max_success: float | str | None = option(None, "Pass only if success is surely no higher.", str, "RATE")
    min_accuracy: float | str | None = option(
        None, "Pass only if robust accuracy is surely no lower.", str, "RATE"
    )
    baseline: str | Path | None = option(None, "Pass only if no worse than this earlier audit.", Path, "DIR")


@dataclass(frozen=True, kw_only=True)
class CheckOptions(ProgressOptions, DataOptions, BatchOptions, SeedOptions, RandomOptions):
    classes: str | Path | Sequence[str] | None = option(None, "The model's classes in order.", Path, "FILE")
    defense: str | Defense | Sequence[str | Defense] = option(
        (), "Put these in front of the model.", list[str], "SPEC"
    )


@dataclass(frozen=True, kw_only=True)
class AuditOptions(CheckOptions, CraftOptions, AccessOptions, ImportOptions, GoalOptions, GateOptions):
    eps: float | str | None = option(None, "The largest budget, at which the gate judges.", shown="16/255")
    thorough: bool = option(False, "More images, larger surrogates and more attacks.", bool)
    backbone: Models = option((), "Add the model that yours was fine-tuned from.", list[str], "MODEL")
    surrogate: Models = option((), "Your own, in place of the public ones.", list[str], "MODEL")
    fit: Data | None = option(None, "Other labelled images to fit surrogates on.", Path, "DATA")
    attack: str | Attack | Sequence[str | Attack] = option((), "Transfer attacks.", list[str], "SPEC", "auto")
    steps: int | None = option(None, "Steps of each transfer attack.", int, shown="10")


@dataclass(frozen=True, kw_only=True)
class BackboneOptions(Options):
    backbone: Models = option((), "A further validator, given a head fitted on DATA.", list[str], "MODEL")


@dataclass(frozen=True, kw_only=True)
class SearchOptions(BackboneOptions, TeamOptions, GradientOptions, DataOptions, BudgetOptions):
    algorithm: str = option("gradient", "How to search.", metavar="gradient|tpe|random")
    space: str = option("full", "The rules to weight, or their names joined by +.", metavar="paper|full")
    skip_kernel: str = option("ones", "SkipConv's kernel.", metavar="ones|printed|summed|centre")
    evaluations: int | None = option(None, "Image evaluations to spend.", int, shown="by algorithm")
    seconds: float | None = option(
        None, "Stop after this long. The result then varies with the machine.", float
    )
    memory_gb: float = option(2.0, "Memory for the forward passes that tpe and random replay.", float)


@dataclass(frozen=True, kw_only=True)
class TuneOptions(BackboneOptions, ProgressOptions, DeviceOptions, DataOptions, SeedOptions):
    images: int = option(32, "Images that recipes race on.", int)
    evaluations: int = option(360, "Image evaluations for the backward path.", int)
    eps: float | str | None = option(None, "The budget to search at.", shown="8/255")
    targeted: bool = option(False, "Search a recipe for targeted attacks.", bool)
    resolution: float = option(1.0, "Run a CNN at this share of its side, which is faster.", float)


@dataclass(frozen=True, kw_only=True)
class ReproduceOptions(TeamOptions, BatchOptions, DataOptions, ImportOptions, SeedOptions):
    precision: str = option("fp32", "For gradients, as the papers'.", metavar="auto|fp32|bf16|int8")
    dry_run: bool = option(False, "Only estimate the cost.", bool)
    only: str | Sequence[str] = option((), "Rows to run, such as 'ViT-B *'.", list[str], "PATTERN")
    stand_ins: bool = option(False, "Use similar weights where the exact ones do not load.", bool)
    search_data: Data | None = option(None, "Images to search paths on.", Path, "DATA", "the last of DATA")
    search_algorithm: str | None = option(None, "In place of the grid's.", metavar="gradient|tpe|random")
    search_evaluations: int | None = option(None, "In place of the grid's.", int)
