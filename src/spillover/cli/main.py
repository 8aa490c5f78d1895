"""The `spillover` command. Heavy libraries load inside each command, so that help is instant."""

import atexit
import gc
import json
import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import spillover
from spillover.cli import auditing, reproducing, searching
from spillover.cli import options as o
from spillover.cli.display import IS_DISTRIBUTED, errors, print_run, print_table, progress, say, show_options
from spillover.core.errors import SpilloverError

app = typer.Typer(
    help="Measure how well image classifiers stand up to adversarial examples made on other models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
def demo(out: o.RunOut = Path("spillover-demo")) -> None:
    """Attack a small pretrained model on four bundled photographs, and write a report."""
    with progress() as listener:
        spillover.demo(out, progress=listener)
    print_run(out)


app.command()(auditing.audit)


def _run(
    context: typer.Context,
    data: o.Data,
    out: o.RunOut,
    surrogate: o.Surrogates = [],  # noqa: B006
    attack: o.Spec = "auto",
    victim: o.Victims = [],  # noqa: B006
    defense: o.Defenses = [],  # noqa: B006
    eps: o.Eps = None,
    steps: o.Steps = None,
    step_size: o.StepSize = None,
    norm: o.Norm = "linf",
    targeted: o.Targeted = False,
    seed: o.Seed = 0,
    limit: o.Limit = None,
    size: o.Size = None,
    resize: o.Resize = "squash",
    label_base: o.LabelBase = None,
    ignore_labels: o.IgnoreLabels = False,
    skip_bad: o.SkipBad = False,
    batch_size: o.BatchSize = None,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    compile: o.Compile = None,
) -> None:
    if context.info_name == "run" and not victim:
        raise SpilloverError("run needs at least one --victim. To make the images alone, use craft.")
    built = spillover.attack(attack, eps=eps, steps=steps, step_size=step_size, norm=norm, targeted=targeted)
    with progress() as listener:
        spillover.run(
            data,
            surrogate,
            built,
            victim,
            out=out,
            defense=defense,
            limit=limit,
            size=size,
            resize=resize,
            label_base=label_base,
            ignore_labels=ignore_labels,
            skip_bad=skip_bad,
            seed=seed,
            batch_size=batch_size,
            device=device,
            precision=precision,
            compile=compile,
            distributed=IS_DISTRIBUTED,
            progress=listener,
        )
    print_run(out)


app.command("run", help="Make adversarial images on a surrogate, and score victims on them.")(_run)
app.command("craft", help="Make adversarial images on a surrogate, to score later.")(_run)


@app.command()
def evaluate(
    run: Annotated[Path, Argument(metavar="RUN", help="A finished run folder.")],
    victim: o.Victims,
    defense: o.Defenses = [],  # noqa: B006
    batch_size: o.BatchSize = None,
    device: o.Device = "auto",
) -> None:
    """Score more victims on a run's images."""
    options = dict(locals())
    with progress() as listener:
        spillover.evaluate_run(**options, distributed=IS_DISTRIBUTED, progress=listener)
    print_run(run)


@app.command()
def report(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Finished runs or audits.")],
    out: Annotated[Path, Option(metavar="FILE", help="Ends in .html, .md, .csv or .tex.")],
) -> None:
    """Compare runs or audits, with paired differences from the first."""
    spillover.report(runs, out=out)
    say(f"Report: {out}")


app.command()(searching.search)
app.command()(searching.tune)
app.command()(reproducing.reproduce)


@app.command()
def explain(
    image: Annotated[Path, Argument(metavar="IMAGE")],
    surrogate: o.Surrogate,
    out: Annotated[Path, Option(metavar="FILE.png", help="The figure to write.")],
    path: Annotated[Path | None, Option(metavar="PATH.json", help="A searched path to compare.")] = None,
    size: o.Size = None,
    resize: o.Resize = "squash",
    device: o.Device = "auto",
) -> None:
    """Draw what a surrogate's gradient looks at, with and without a searched path."""
    spillover.explain(image, surrogate, path, out=out, size=size, resize=resize, device=device)
    say(f"Figure: {out}")


@app.command()
def methods(as_json: Annotated[bool, Option("--json", help="Print a JSON list.")] = False) -> None:
    """List the methods that an attack spec can name."""
    listed = spillover.list_methods()
    if as_json:
        say(json.dumps(listed, indent=1))
        return
    rows = [
        (
            each["name"],
            f"{each['summary']} ({each['paper']})",
            ", ".join(show_options(each["options"])),
            str(each["gradients"]),
            each["needs"],
        )
        for each in listed
    ]
    print_table(("Name", "What it does", "Options", "Gradients", "Needs"), rows)


@app.command()
def sites(
    model: Annotated[str, Argument(metavar="MODEL")],
    every: Annotated[bool, Option("--all", help="List each site, and each module output.")] = False,
    size: o.Size = None,
) -> None:
    """Count the places in a model where a method can act."""
    found = spillover.sites(model, size=size)
    if every:
        rows = [(site.name, site.module, "x".join(map(str, site.shape))) for site in found.sites]
        print_table(("Site", "Module", "Shape for one image"), rows)
    spans = [
        (kind, str(count), found.of(kind)[0].module, found.of(kind)[-1].module)
        for kind, count in found.counts().items()
    ]
    print_table(("Kind", "Sites", "First in", "Last in"), spans)
    say("Not classified: " + (", ".join(found.unclassified) or "nothing"))


def main() -> None:
    # The hub's own bars and advice would break up ours.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # A user's model may hold operators that MPS lacks. Torch reads this when it is imported.
    os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")
    # `package.module:factory` finds the working directory's modules, as it does under `python -m`.
    sys.path.append("")
    # Importing torch and tracing a model make millions of lasting objects. Scanning them for cycles over
    # and over, and once more on exit, would take a third of a short job's time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        app(prog_name="spillover")
    except (SpilloverError, OSError) as error:
        errors.print(f"Error: {error}", soft_wrap=True)
        sys.exit(2)
