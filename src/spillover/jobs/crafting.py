"""Fill run folders with adversarial images, and record how they were made."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.metadata import version

import numpy as np

from spillover.core.attack import Adaptive, Attack
from spillover.core.errors import require, some
from spillover.core.keywords import spelled
from spillover.core.options import CraftOptions, ImportOptions, RunOptions
from spillover.data.dataset import Item
from spillover.engine.crafter import Crafter, adapted
from spillover.engine.plan import Plan
from spillover.jobs.attempt import Attempt, craft_together
from spillover.jobs.inputs import Inputs
from spillover.jobs.job import Job
from spillover.methods.description import describe
from spillover.models.loaders import as_list
from spillover.store.ledger import Spent
from spillover.store.records import Choices, ModelEntry, PlanEntry, RunRecord, RunSettings, Sample
from spillover.store.resume import differences
from spillover.store.run_folder import RunFolder, numbered_sample

_MOST_STEPS_SCORED = 50
# The folders of one run, by the step whose images each holds. The last step comes last.
Folders = Mapping[int, RunFolder]


def chosen_steps(given: int | Sequence[int], last: int) -> list[int]:
    steps = as_list(given)
    require(
        all(isinstance(step, int) and 1 <= step <= last for step in steps),
        f"{spelled('at_step')} takes steps from 1 to the attack's last, which is {last}; got "
        f"{some(map(str, steps))}.",
    )
    require(len(steps) <= _MOST_STEPS_SCORED, f"At most {_MOST_STEPS_SCORED} steps of a run can be scored.")
    return sorted(set(steps))


@dataclass
class RunMaker:
    """Makes runs from one set of surrogates and images. `data` is what the user called those."""

    job: Job
    inputs: Inputs
    options: RunOptions
    data: str
    _latest: RunFolder | None = None

    @cached_property
    def surrogates(self) -> list[ModelEntry]:
        return [model.describe(self.inputs.framing.shape, self.job.device) for model in self.inputs.models]

    @cached_property
    def _labels(self) -> list[int]:
        return self.inputs.labels(self.job)

    def settings(self, attack: Attack, seed: int) -> RunSettings:
        inputs = self.inputs
        # Adapting captures the surrogates, which a finished run of any other attack does not need.
        if any(isinstance(part, Adaptive) for part in attack.refinements):
            attack = adapted(attack, inputs.models, inputs.framing.shape, self.job.device).attack
        settings: RunSettings = {
            "attack": describe(attack),
            "seed": seed,
            "requested_precision": self.options.precision,
            "surrogates": self.surrogates,
            "data": inputs.dataset.describe(inputs.framing),
            "stopped_at": None,
        }
        require(
            self.job.team.of_leader(settings) == settings,
            "The processes of this job see different data, models or methods.",
        )
        return settings

    def unfinished(self, folders: Folders, settings: RunSettings) -> list[int]:
        """The steps whose folders lack something. A folder with other settings is refused."""

        def is_finished(step: int) -> bool:
            folder = folders[step]
            folder.require_usable()
            if not (folder.matching_record(_at(step, folders, settings)) and folder.has("summary.json")):
                return False
            samples = folder.read_samples() if folder.has("samples.csv") else []
            return bool(samples) and all(map(self._attempt(folder, samples).is_made, range(len(samples))))

        return self.job.team.of_leader([step for step in folders if not is_finished(step)])

    def make(self, folders: Folders, asked: Attack, seed: int) -> None:
        settings, main = self.settings(asked, seed), folders[asked.steps]
        if not (steps := self.unfinished(folders, settings)):
            return
        job, team, inputs, items = self.job, self.job.team, self.inputs, self.inputs.dataset.items
        job.progress.start("Preparing the surrogate")
        attack, notes, warnings = adapted(asked, inputs.models, inputs.framing.shape, job.device)
        earlier = main.matching_record(settings)
        samples = main.read_samples() if earlier and main.has("samples.csv") else []
        crafter = self._crafter(attack, seed, earlier)
        if _plans(leaders := team.of_leader(_choices(crafter))) != _plans(_choices(crafter)):
            crafter = self._crafter(attack, seed, leaders)
        samples = samples or samples_of(items, self._labels, inputs.classes * attack.targeted, seed)
        require(len(samples) == len(items), f"{main.path / 'samples.csv'} no longer lists every image.")
        attempts = {
            step: (self._attempt(folders[step], samples), folders[step].ledger("costs")) for step in steps
        }
        with ExitStack() as locks:
            # The others lie inside the last step's folder, which must be a run before it holds anything.
            for step in steps[::-1] if team.leads else ():
                locks.enter_context(folders[step].locked())
                self._begin(folders[step], _at(step, folders, settings), crafter, notes, samples)
            craft_together(
                f"Crafting {attack.name}",
                attempts,
                partial(crafter.by_step, [step for step in steps if step < attack.steps]),
                crafter.batch_size,
                [item.path for item in items],
                # To count and time it.
                at_least_once=True,
            )
            for attempt, costs in attempts.values() if team.leads else ():
                if not attempt.folder.has("summary.json"):
                    spent = {row: Spent(*values) for row, values in sorted(costs.read().items())}
                    summary = attempt.folder.new_summary([*spent.values()], len(spent), warnings)
                    summary["repeats"], summary["conflicts"] = copies_among(samples, spent)
                    attempt.folder.write_summary(summary)
                costs.remove()
        self._latest = folders[steps[-1]]
        team.wait()

    def _attempt(self, folder: RunFolder, samples: Sequence[Sample]) -> Attempt:
        return Attempt(self.job, folder, self.inputs.framing, dict(enumerate(samples)))

    def _crafter(self, attack: Attack, seed: int, choices: Choices | None) -> Crafter:
        inputs, size = self.inputs, self.options.batch_size
        size = choices.get("batch_size") if choices and size is None else size
        return Crafter(
            attack,
            inputs.models,
            inputs.framing.shape,
            len(inputs.dataset.items),
            self.job.device,
            replace(self.options, batch_size=size, seed=seed),
            [Plan(**plan) for plan in _plans(choices)] if choices else [],
        )

    def _begin(
        self,
        folder: RunFolder,
        settings: RunSettings,
        crafter: Crafter,
        notes: list[str],
        samples: list[Sample],
    ) -> None:
        record: RunRecord = {**settings, **_choices(crafter), "classes": self.inputs.classes}
        record["class_names"], record["notes"] = self.inputs.class_names, notes + record["notes"]
        record["given"] = {"data": self.data, **given_speed(self.options), **given_imports(self.options)}
        _record(folder, record, folder.matching_record(settings))
        folder.write_samples(samples)
        # Runs share their clean files where the file system allows it, which halves their size.
        if self._latest:
            with suppress(OSError):
                (folder.path / "clean").mkdir()
                for sample in samples:
                    (folder.path / sample.clean).hardlink_to(self._latest.path / sample.clean)


def _at(step: int, folders: Folders, settings: RunSettings) -> RunSettings:
    return settings | {"stopped_at": None if step == max(folders) else step}


def copies_among(samples: Sequence[Sample], spent: Mapping[int, Spent]) -> tuple[list[int], list[list[int]]]:
    """Copies of a picture are no new evidence, and would narrow the interval."""
    firsts: dict[object, int] = {}
    repeats, conflicts = [], []
    for row, each in spent.items():
        first = firsts.setdefault(each.picture, row)
        if firsts.setdefault((each.picture, samples[row].label, samples[row].target), row) != row:
            repeats.append(row)
        elif samples[first].label != samples[row].label:
            conflicts.append([first, row])
    return repeats, conflicts


def given_speed(options: CraftOptions) -> dict[str, str | None]:
    """These change the rounding, so the command that repeats a job needs them."""
    names = ("batch_size", "compile", "device")
    return {name: str(value) for name in names if (value := getattr(options, name)) not in (None, "auto")}


def given_imports(options: ImportOptions) -> dict[str, str]:
    return {"imports": shlex.join(map(str, as_list(options.imports)))} if options.imports else {}


def versions() -> dict[str, str]:
    return {name: version(name) for name in ("spillover", "torch", "torchvision", "timm", "pillow")}


def _record(folder: RunFolder, record: RunRecord, earlier: RunRecord | None) -> None:
    if earlier is None:
        folder.write_record(record)
    elif changes := list(differences(_plans(earlier), _plans(record))):
        note = f"This run could not be resumed exactly as it began: {some(changes, 3, '; ')}."
        folder.write_record({**earlier, "notes": list(dict.fromkeys([*earlier["notes"], note]))})


def _plans(choices: Choices) -> list[PlanEntry]:
    return [prepared["plan"] for prepared in choices["prepared"]]


def _choices(crafter: Crafter) -> Choices:
    return {
        "precision": "+".join(dict.fromkeys(surrogate.plan.precision for surrogate in crafter.surrogates)),
        "prepared": [surrogate.describe() for surrogate in crafter.surrogates],
        "batch_size": crafter.batch_size,
        "device": str(crafter.device),
        "notes": list(dict.fromkeys(note for surrogate in crafter.surrogates for note in surrogate.notes)),
        "versions": versions(),
    }


def samples_of(
    items: Sequence[Item],
    labels: Sequence[int],
    classes: int,
    seed: int,
    key: Callable[[Item], str] = lambda item: item.source,
) -> list[Sample]:
    """With targets among this many `classes`, or none for 0. Random ones follow from an image's `key`."""
    samples = []
    for index, (item, label) in enumerate(zip(items, labels, strict=True)):
        target = item.target if classes and isinstance(item.target, int) else None
        if classes and target is None:
            stream = np.random.default_rng(list(f"{seed}:{key(item)}".encode(errors="replace")))
            target = (label + int(stream.integers(1, classes))) % classes
        require(target != label, f"The target class of {item.source} is its own label.")
        samples.append(numbered_sample(index, item.source, label, target))
    return samples
