"""Options that several commands share."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from spillover.core.errors import require

_ATTACK, _DATA, _SPEED = "Attack", "Data", "Speed"


def _size(text: str) -> int | tuple[int, ...]:
    require(
        re.fullmatch(r"\d{1,9}(x\d{1,9})?", text), f"Write the size as 224, or as HEIGHTxWIDTH; got '{text}'."
    )
    return int(text) if text.isdecimal() else tuple(map(int, text.split("x")))


Data = Annotated[Path, Argument(metavar="DATA", help="A folder, a label file, a Parquet file or one image.")]
Surrogates = Annotated[
    list[str],
    Option(
        metavar="MODEL",
        help="The model to attack. Several make an ensemble.",
        show_default="resnet50.a1_in1k",
    ),
]
Surrogate = Annotated[str, Option(metavar="MODEL", help="The model whose gradients are used.")]
Validators = Annotated[
    list[str], Option(metavar="MODEL", help="A model that scores what is found. May be repeated.")
]
Victims = Annotated[list[str], Option(metavar="MODEL", help="A model to score. May be repeated.")]
Defenses = Annotated[
    list[str],
    Option(
        metavar="SPEC",
        help="Also score each victim behind jpeg, bit-depth, resize-pad, nrp or hgd. May be repeated.",
    ),
]
Spec = Annotated[str, Option(metavar="SPEC", help="Methods joined by +, such as fpr or mi+di.")]
RunOut = Annotated[Path, Option(metavar="RUN", help="The run folder. The same command again resumes it.")]

Eps = Annotated[str | None, Option(help="The budget.", show_default="16/255", rich_help_panel=_ATTACK)]
Steps = Annotated[int | None, Option(help="Steps of the attack.", show_default="10", rich_help_panel=_ATTACK)]
StepSize = Annotated[
    str | None, Option(help="Such as 2/255.", show_default="by attack", rich_help_panel=_ATTACK)
]
Norm = Annotated[str, Option(metavar="linf|l2", help="How the budget is measured.", rich_help_panel=_ATTACK)]
Targeted = Annotated[
    bool,
    Option(
        "--targeted",
        help="Aim at the label file's targets, or at seeded random ones.",
        rich_help_panel=_ATTACK,
    ),
]
Seed = Annotated[int, Option(help="Seeds every random draw.", rich_help_panel=_ATTACK)]

Limit = Annotated[int | None, Option(metavar="N", help="Use only the first N images.", rich_help_panel=_DATA)]
Size = Annotated[
    Any,
    Option(
        parser=_size,
        metavar="SIDE|HxW",
        help="The images' size.",
        show_default="the surrogate's",
        rich_help_panel=_DATA,
    ),
]
Resize = Annotated[
    str, Option(metavar="squash|crop", help="How images reach that size.", rich_help_panel=_DATA)
]
LabelBase = Annotated[
    int | None,
    Option(metavar="0|1", help="The first class's number.", show_default="by layout", rich_help_panel=_DATA),
]
IgnoreLabels = Annotated[
    bool, Option("--ignore-labels", help="Use the surrogate's predictions as labels.", rich_help_panel=_DATA)
]
SkipBad = Annotated[
    bool, Option("--skip-bad", help="Go on without unreadable images.", rich_help_panel=_DATA)
]

BatchSize = Annotated[
    int | None, Option(help="Images per pass.", show_default="automatic", rich_help_panel=_SPEED)
]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.", rich_help_panel=_SPEED)]
Precision = Annotated[
    str,
    Option(
        metavar="auto|fp32|bf16|int8", help="For the surrogate; victims run in fp32.", rich_help_panel=_SPEED
    ),
]
Compile = Annotated[
    bool | None,
    Option(
        "--compile/--no-compile",
        help="Compile the surrogate.",
        show_default="if it pays",
        rich_help_panel=_SPEED,
    ),
]
