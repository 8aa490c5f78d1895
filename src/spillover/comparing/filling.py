"""Make and score the runs behind a table: check them all, craft by surrogate, then score by victim.

In that order each model is prepared once, and one set of surrogates or one victim is prepared at a time.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from spillover.comparing.shelf import Shelved
from spillover.core.attack import Attack
from spillover.core.errors import Problems, SpilloverError, raise_resource_error
from spillover.core.files import short_hash
from spillover.core.options import Data, RunOptions
from spillover.core.progress import Progress
from spillover.data.dataset import Dataset
from spillover.defenses.stages import Defense
from spillover.engine.crafter import release, require_fit
from spillover.engine.draws import has_own_code
from spillover.jobs.crafting import Folders, RunMaker
from spillover.jobs.inputs import Inputs, opened, with_models
from spillover.jobs.job import Job
from spillover.jobs.scoring import Scorer, is_scored, victim_key
from spillover.models.class_order import in_order_of
from spillover.reporting.page import write_page
from spillover.store.records import ModelEntry, RunSettings
from spillover.store.results import Results
from spillover.store.run_folder import RunFolder


class Source(NamedTuple):
    """Surrogates, as one ensemble, on the first `limit` images."""

    surrogates: tuple[Shelved, ...]
    limit: int | None


@dataclass(frozen=True, eq=False)
class Wanted:
    """One run. `victims` has the defences wanted for each. Without a `name`, its settings name it."""

    source: Source
    attack: Attack
    seed: int
    victims: Mapping[Shelved, Sequence[Defense]]
    at_steps: Sequence[int] = ()
    name: str = ""


class Placed(NamedTuple):
    """Where a run goes. An attack that cannot act on its surrogates has a `misfit` in place of folders."""

    wanted: Wanted
    folders: Folders
    is_crafted: bool = False
    misfit: str = ""


class _Scoring(NamedTuple):
    """A victim on runs whose images have one shape, and whose classes have one order."""

    victim: Shelved
    shape: tuple[int, ...]
    class_names: tuple[str, ...]


def grouped[Value, Key: Hashable](
    values: Iterable[Value], key: Callable[[Value], Key]
) -> dict[Key, list[Value]]:
    groups: dict[Key, list[Value]] = defaultdict(list)
    for value in values:
        groups[key(value)].append(value)
    return groups


class _Counted(Progress):
    """Says how far through the table each task is."""

    def __init__(self, listener: Progress) -> None:
        self.listener, self.place = listener, ""

    def start(self, task: str, total: int | None = None, done: int = 0) -> None:
        self.listener.start(self.place + task, total, done)

    def advance(self, amount: int = 1, detail: str = "") -> None:
        self.listener.advance(amount, detail)


@dataclass
class Filler:
    """`add` runs, which writes nothing, and then `fill` them. `data_name` is the data as it was given."""

    job: Job
    data: Data | Dataset
    data_name: str
    runs: Path
    options: RunOptions
    _placed: list[Placed] = field(default_factory=list)
    _datasets: dict[int | None, Dataset] = field(default_factory=dict)
    _makers: dict[Source, RunMaker] = field(default_factory=dict)
    # Without their models, which the shelf may have let go.
    _inputs: dict[Source, Inputs] = field(default_factory=dict)
    _described: dict[_Scoring, ModelEntry] = field(default_factory=dict)
    _unscored: dict[_Scoring, list[tuple[RunFolder, Sequence[Defense]]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._progress = _Counted(self.job.progress)
        self.job = replace(self.job, progress=self._progress)

    def add(self, wanted: Sequence[Wanted], problems: Problems) -> list[Placed]:
        """Raise every problem together, with those already in `problems`."""
        placed = []
        for limit in dict.fromkeys(each.source.limit for each in wanted):
            if limit not in self._datasets:
                with problems:
                    options = replace(self.options, limit=limit)
                    self._datasets[limit] = opened(self.job, self.data, options, problems)
        for source, runs in grouped(wanted, attrgetter("source")).items():
            with problems:
                placed += self._place(source, runs, problems)
        for victim in dict.fromkeys(victim for each in wanted for victim in each.victims):
            with problems:
                self._check(victim, [each for each in placed if victim in each.wanted.victims])
        problems.raise_any()
        self._placed += placed
        # No process may write while another is still looking.
        self.job.team.wait()
        return sorted(placed, key=lambda each: wanted.index(each.wanted))

    def fill(self, with_pages: bool) -> None:
        """A run's own page takes longer than scoring a small victim, so it is optional."""
        left = [each for each in self._placed if each.folders and not each.is_crafted]
        changed = {folder.path for each in left for folder in each.folders.values()}
        done = 0
        for source, runs in grouped(left, attrgetter("wanted.source")).items():
            maker = self._maker(source, Problems())
            assert maker
            # A mistake in the user's own method should not wait behind the baselines.
            for each in sorted(runs, key=lambda each: not has_own_code(each.wanted.attack)):
                self._progress.place = f"Run {(done := done + 1)} of {len(left)}: "
                maker.make(each.folders, each.wanted.attack, each.wanted.seed)
            release(*maker.inputs.models)
            del maker
        while self._makers:
            release(*self._makers.popitem()[1].inputs.models)
        for number, (scoring, unscored) in enumerate(self._unscored.items(), 1):
            self._progress.place = f"Victim {number} of {len(self._unscored)}: "
            self._score(scoring, unscored)
            changed |= {folder.path for folder, _ in unscored}
        self._progress.place = ""
        for folder in map(RunFolder, sorted(changed) if self.job.team.leads else ()):
            if with_pages or folder.report.exists():
                write_page([Results.open(folder.path)], folder.report)

    def _maker(self, source: Source, problems: Problems) -> RunMaker | None:
        if source in self._makers:
            return self._makers[source]
        models = [each.load() for each in source.surrogates]
        inputs = with_models(self.job, self._datasets.get(source.limit), models, (), self.options, problems)
        if inputs is None:
            return None
        self._inputs[source] = replace(inputs, models=[])
        maker = RunMaker(self.job, inputs, self.options, self.data_name)
        if all(each.kept is not None for each in source.surrogates):
            self._makers[source] = maker
        return maker

    def _place(self, source: Source, runs: Sequence[Wanted], problems: Problems) -> list[Placed]:
        if (maker := self._maker(source, problems)) is None:
            return []
        placed, misfits = [], dict[int, str]()
        for each in runs:
            settings = maker.settings(each.attack, each.seed)
            folder = RunFolder(self.runs / (each.name or _name_of(settings)))
            folders = folder.by_step(each.at_steps, each.attack.steps)
            is_crafted = not maker.unfinished(folders, settings)
            if not is_crafted and id(each.attack) not in misfits:
                misfits[id(each.attack)] = self._misfit(each.attack, maker.inputs)
            misfit = misfits.get(id(each.attack), "")
            placed.append(Placed(each, {} if misfit else folders, is_crafted, misfit))
        if source not in self._makers:
            release(*maker.inputs.models)
        return placed

    def _misfit(self, attack: Attack, inputs: Inputs) -> str:
        try:
            require_fit(attack, inputs.models, inputs.framing.shape, self.job.device)
        except SpilloverError as error:
            raise_resource_error(error)
            return str(error)
        return ""

    def _check(self, victim: Shelved, placed: Sequence[Placed]) -> None:
        loaded = victim.load()
        for each in placed:
            inputs, defenses = self._inputs[each.wanted.source], each.wanted.victims[victim]
            scoring = _Scoring(victim, inputs.framing.shape, tuple(inputs.class_names or ()))
            if scoring not in self._described:
                model = in_order_of(inputs.class_names, loaded)
                inputs.check(self.job, model)
                self._described[scoring] = model.describe(scoring.shape, self.job.device)
            keys = [victim_key(self._described[scoring], defense) for defense in (None, *defenses)]
            for folder in each.folders.values():
                summary = folder.read_summary() if folder.has("summary.json") else None
                held = [bool(summary and is_scored(folder, summary, key)) for key in keys]
                # Only its answers show that an opaque model is still the same.
                if not all(held) or loaded.is_opaque:
                    self._unscored.setdefault(scoring, []).append((folder, defenses))

    def _score(self, scoring: _Scoring, unscored: Sequence[tuple[RunFolder, Sequence[Defense]]]) -> None:
        job, model = self.job, in_order_of(scoring.class_names, scoring.victim.load())
        count = sum(folder.read_record()["data"]["images"] * (1 + len(each)) for folder, each in unscored)
        # A surrogate has been captured already. As a victim it runs as it is, which spares a second capture.
        if any(
            scoring.victim in each.wanted.source.surrogates for each in self._placed if not each.is_crafted
        ):
            count = 0
        twins = [RunFolder(file.parent) for file in sorted(self.runs.glob("*/predictions.csv"))]
        scorer = Scorer(job, model, self._described[scoring], scoring.shape, count, twins)
        for folder, defenses in unscored:
            with folder.locked(job.team.leads):
                scorer.add_to(folder, defenses)


def _name_of(settings: RunSettings) -> str:
    """The hash covers all that decides the images, so an edited method gets a new run beside the old."""
    names = settings["surrogates"][0]["name"], settings["attack"]["name"], f"seed{settings['seed']}"
    words = (re.sub(r"[^A-Za-z0-9]+", "_", name)[:40].strip("_") for name in names)
    return "-".join([*words, short_hash(json.dumps(settings, sort_keys=True))])
