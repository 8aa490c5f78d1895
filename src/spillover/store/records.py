"""The records of a run folder. Keys that are not required are absent from some releases' files."""

from typing import Literal, NamedTuple, NotRequired, TypedDict

from pydantic import with_config

from spillover.core.goal import Goal
from spillover.store.formats import Format

# From the weakest access to the strongest. Each includes those before it.
LEVELS = ("transfer", "queries", "weights")


@with_config({"extra": "allow"})
class Open(TypedDict):
    """A record that keeps the keys which it does not declare."""


class Versioned(Open):
    format_version: NotRequired[int]


class ModelEntry(Open):
    name: str
    weights: str | None
    weights_hash: str
    identity: NotRequired[str | None]


class BudgetEntry(Open):
    part: str
    eps: float


class AttackEntry(Open):
    """With every setting of every part. `code` is the identity of any parts that are the user's own."""

    name: str
    budget: BudgetEntry
    targeted: bool
    steps: NotRequired[int]
    step_size: NotRequired[float]
    code: NotRequired[str]


class DataEntry(Open):
    images: int
    labels_from: str | None
    label_base: int
    skipped: list[str]
    notes: list[str]
    hash: str
    shape: list[int]
    resize: str
    spare: NotRequired[int]


class PlanEntry(TypedDict):
    precision: str
    captured: bool
    compiled: bool


class RefinementEntry(Open):
    validators: NotRequired[list[ModelEntry]]


class PreparedEntry(Open):
    plan: PlanEntry
    gradient_cosine: float | None
    refinements: list[RefinementEntry]


class AuditSettings(Open):
    """`images` holds the hashes of the sample and of the images to fit on, and the label base."""

    eps: float
    thorough: bool
    limit: int
    attack: list[str]
    identity: NotRequired[str]
    steps: int | None
    seed: int
    precision: str
    access: NotRequired[str]
    queries: NotRequired[int]
    norm: NotRequired[str]
    targeted: NotRequired[bool]
    random: NotRequired[bool]
    defense: NotRequired[list[str | None] | None]
    model: ModelEntry
    images: list[str | int | None]
    framing: list[int | str]
    classes: list[str] | None
    surrogate: list[ModelEntry]
    backbone: list[str]


class AuditOutline(Open):
    """What the checks found. `recipes` has a hash of each attack that its spec does not settle."""

    trials: list[str]
    recipes: NotRequired[dict[str, str]]
    answers: list[int]
    preprocessing: tuple[tuple[float, ...], tuple[float, ...], bool] | None


class ImportEntry(Open):
    """Images that another tool made. `resized` says how the clean ones were brought to their size."""

    hash: str
    resized: str | None
    clipped: bool


class RunSettings(Versioned):
    """What decides a run's images. A folder is resumed only with the same."""

    attack: AttackEntry
    seed: int
    requested_precision: NotRequired[str]
    surrogates: list[ModelEntry]
    data: DataEntry
    # The step after which these images were kept, if the attack went on.
    stopped_at: NotRequired[int | None]
    imported: NotRequired[ImportEntry]


class Choices(Open):
    """How this machine ran it."""

    precision: str
    prepared: list[PreparedEntry]
    batch_size: NotRequired[int]
    device: str
    notes: list[str]
    versions: dict[str, str]


class RunRecord(RunSettings, Choices):
    classes: int
    class_names: NotRequired[list[str] | None]
    given: NotRequired[dict[str, str | None]]
    audit: NotRequired[AuditSettings]
    outline: NotRequired[AuditOutline]
    trials: NotRequired[list[str]]
    validators: NotRequired[list[ModelEntry]]
    stamp: NotRequired[str]
    date: NotRequired[str]


class Rate(Open):
    fooled: int
    success: float
    success_low: float
    success_high: float


class VictimKey(ModelEntry):
    defense: str | None
    defense_hash: str | None


class VictimEntry(VictimKey):
    role: Literal["victim", "surrogate", "validator"]
    black_box: bool
    images: int
    clean_correct: int
    fooled: int
    success: float | None
    success_low: float | None
    success_high: float | None
    error: float


class Caution(Open):
    """A reason to doubt the figures."""

    kind: str
    text: str


class Summary(Versioned):
    # The costs of images that another tool made are not known.
    gradients_per_image: int | None
    seconds_per_image: float | None
    victims: list[VictimEntry]
    warnings: NotRequired[list[Caution]]
    # The largest change that an image really has, in the budget's norm.
    measured_eps: NotRequired[float]
    # The rows whose images lie outside the budget.
    over_budget: NotRequired[list[int]]
    # The rows that repeat an earlier row's picture and label, and are not counted again.
    repeats: NotRequired[list[int]]
    # Pairs of rows that hold one picture under different labels.
    conflicts: NotRequired[list[list[int]]]


class BudgetResult(Rate):
    eps: float
    noise: Rate
    robust_accuracy: NotRequired[float | None]
    by_access: NotRequired[dict[str, Rate]]


class ClassResult(Open):
    label: int
    images: int
    clean_correct: int
    fooled: int


class TrialResult(Open):
    name: str
    attack: str
    accuracy: float | None
    recipes: list[str]
    fooled: list[int]
    access: NotRequired[str]
    gradients: NotRequired[int]
    queries: NotRequired[int]


Outcome = Literal["pass", "fail", "undecided"]


class Finding(Open):
    test: str
    outcome: Outcome
    text: str
    limit: NotRequired[float]
    baseline: NotRequired[str]
    images: NotRequired[int]
    gained: NotRequired[int]
    lost: NotRequired[int]
    p: NotRequired[float]


class Audit(Versioned):
    model: str
    checks: list[str]
    budgets: list[BudgetResult]
    trials: list[TrialResult]
    fooled_at: dict[str, list[int | float]]
    gate: NotRequired[list[Finding]]
    passed: NotRequired[bool]
    access: NotRequired[str]
    clean_accuracy: NotRequired[float | None]
    classes: NotRequired[list[ClassResult]]
    warnings: NotRequired[list[Caution]]


class Checks(TypedDict):
    model: str
    access: str
    images: int
    clean_accuracy: float | None
    checks: list[str]
    notes: list[str]


class Sample(NamedTuple):
    source: str
    label: int
    clean: str
    adversarial: str
    target: int | None = None

    @property
    def goal(self) -> Goal:
        return Goal.of(self.label, self.target)


class Prediction(NamedTuple):
    source: str
    victim: str
    defense: str
    label: int
    clean_prediction: int
    adversarial_prediction: int


RUN = Format("run record", RunRecord)
SUMMARY = Format("summary", Summary, assumed=1)
AUDIT = Format("audit", Audit)
