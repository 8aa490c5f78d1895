"""From surrogates, attacks and victims to the table that a paper prints."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

from spillover.comparing.filling import Filler, Placed, Source, Wanted, grouped
from spillover.comparing.rates import outcomes_of, ranked
from spillover.comparing.shelf import Shelf, Shelved
from spillover.comparing.sweeps import attacks_of
from spillover.core.attack import Attack
from spillover.core.errors import Problems, require, some
from spillover.core.files import exclusively, write_text
from spillover.core.keywords import with_keywords
from spillover.core.options import CompareOptions, Data, Models, RunOptions
from spillover.data.sources import shown_as
from spillover.defenses.stages import Defenses
from spillover.engine.plan import check_precision
from spillover.jobs.crafting import chosen_steps
from spillover.jobs.job import started
from spillover.jobs.scoring import load_defenses
from spillover.methods.loose import import_methods
from spillover.models.loaders import as_list
from spillover.reporting import findings
from spillover.reporting.paper_files import write_tables
from spillover.store.comparisons import COMPARISON, COMPARISON_MARKER, Column, Comparison, require_ours
from spillover.store.results import Results


@with_keywords
def compare(
    data: Data,
    surrogate: Models,
    attack: str | Attack | Sequence[str | Attack],
    victim: Models,
    *,
    out: str | Path,
    defense: Defenses = (),
    options: CompareOptions,
) -> Comparison:
    """Run each attack from each surrogate, score each victim, and write the table. Returns comparison.json.

    The same call again resumes. With more rows, seeds, budgets or victims, it does only what is new.

    Args:
        data: A folder or file of images, a Dataset, a DataLoader or a pair of tensors.
        surrogate: Each is a block of rows, not a member of an ensemble.
        attack: Specs or Attacks, a row for each.
        victim: A column for each.
        out: The folder, which gets `table.html`, `.md`, `.csv` and `.tex`, and `cost.png`.
        defense: Each victim also gets a column behind each of these.

    Example:
        >>> table = spillover.compare(
        ...     "images", "model.py:build", ["noise", "mi"], "other.py:build", out="table", seeds=2, limit=8
        ... )
        >>> [(row["attack"], row["best"]) for row in table["rows"]]
        [('noise', False), ('mi', True)]
    """
    folder, shelf, problems = Path(out), Shelf(), Problems()
    for what, given in (("surrogate", surrogate), ("attack", attack), ("victim", victim)):
        require(as_list(given), f"Give at least one {what}.")
    require(options.seeds > 0, f"Give at least one seed; got {options.seeds}.")
    require_ours(folder, COMPARISON_MARKER, "comparison")
    check_precision(options.precision)
    import_methods(options.imports)
    surrogates, victims = (
        list(dict.fromkeys(shelf[each] for each in as_list(models))) for models in (surrogate, victim)
    )
    attacks = attacks_of(as_list(attack), options, len(surrogates) * options.seeds)
    steps = chosen_steps(options.at_step, max(each.steps for each in attacks))
    seeds = range(options.seed, options.seed + options.seeds)
    with started(options) as job:
        defenses = list({each.name: each for each in load_defenses(defense, victim, problems)}.values())
        wanted = [
            Wanted(Source((model,), options.limit), each, seed, dict.fromkeys(victims, defenses), steps)
            for model in surrogates
            for each in attacks
            for seed in seeds
        ]
        filler = Filler(job, data, shown_as(data), folder / "runs", options.into(RunOptions))
        placed = filler.add(wanted, problems)
        _require_a_table(placed, surrogates, victims)
        with exclusively(folder / ".lock", folder) if job.team.leads else nullcontext():
            if job.team.leads:
                write_text(folder / COMPARISON_MARKER, "")
            filler.fill(with_pages=False)
            result = None
            if job.team.leads:
                job.progress.start("Writing the table")
                names = (None, *(each.name for each in defenses))
                columns: list[Column] = [
                    {"victim": each.name, "defense": name} for name in names for each in victims
                ]
                result = COMPARISON.write(
                    folder / "comparison.json", _comparison(placed, columns, folder, options)
                )
                write_tables(result, folder)
        return job.team.of_leader(result)  # type: ignore[return-value]


def _require_a_table(
    placed: Sequence[Placed], surrogates: Sequence[Shelved], victims: Sequence[Shelved]
) -> None:
    problems = Problems()
    for what, models in (("surrogates", surrogates), ("victims", victims)):
        with problems:
            twice = [name for name, count in Counter(each.name for each in models).items() if count > 1]
            require(not twice, f"Two {what} are named {some(twice)}. Name them with load_model(name=...).")
    for runs in grouped(placed, lambda each: each.wanted.attack.name).values():
        with problems:
            require(any(each.folders for each in runs), runs[0].misfit)
    problems.raise_any()


def _comparison(
    placed: Sequence[Placed], columns: list[Column], folder: Path, options: CompareOptions
) -> Comparison:
    first = placed[0].wanted
    result: Comparison = {
        "targeted": first.attack.targeted,
        "all_images": options.all_images,
        "images": 0,
        "seeds": list(dict.fromkeys(each.wanted.seed for each in placed)),
        "columns": columns,
        "rows": [],
        "notes": [],
    }
    notes = [
        f"{each.wanted.attack.name} has no row for {each.wanted.source.surrogates[0].name}: {each.misfit}"
        for each in placed
        if each.misfit
    ]
    for step, block in _blocks([each for each in placed if each.folders], first.at_steps):
        rows = []
        for seeds in grouped(block, lambda each: id(each.wanted.attack)).values():
            runs = [Results.open(each.folders[step or each.wanted.attack.steps].path) for each in seeds]
            rows.append(outcomes_of(runs, columns, step, options.all_images))
            rows[-1].row["runs"] = [each.folder.path.relative_to(folder).as_posix() for each in runs]
            result["images"] = len(runs[0].samples) - len(runs[0].repeats)
            names = {column["victim"] for column in columns}
            notes += [*findings.warnings(runs[0]), *findings.notes(runs[0], names)]
        result["rows"] += ranked(rows, columns)
    return result | {"notes": list(dict.fromkeys(notes))}


def _blocks(placed: Sequence[Placed], steps: Sequence[int]) -> Iterator[tuple[int | None, list[Placed]]]:
    """By budget, then step, then surrogate. None is each attack's own last step."""
    for runs in grouped(placed, lambda each: repr(each.wanted.attack.budget)).values():
        for step in (*steps, None):
            if step and all(each.wanted.attack.steps == step for each in runs):
                continue
            reaching = [each for each in runs if step is None or step in each.folders]
            for block in grouped(reaching, lambda each: each.wanted.source).values():
                yield step, block
