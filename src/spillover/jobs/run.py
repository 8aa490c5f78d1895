"""From images to a run folder: craft, then score."""

from pathlib import Path

from spillover.core.attack import Attack
from spillover.core.errors import Problems
from spillover.core.keywords import with_keywords
from spillover.core.options import DEFAULT_SURROGATE, Data, Models, ProgressOptions, RunOptions
from spillover.data.images import PHOTOS
from spillover.data.sources import shown_as
from spillover.defenses.stages import Defenses
from spillover.engine.plan import check_precision
from spillover.jobs.crafting import RunMaker, chosen_steps
from spillover.jobs.inputs import checked_inputs
from spillover.jobs.job import started
from spillover.jobs.scoring import load_defenses, score_victims
from spillover.methods.compose import as_attack
from spillover.methods.loose import import_methods
from spillover.models.loaders import as_list
from spillover.store.records import Summary
from spillover.store.run_folder import RunFolder


@with_keywords
def run(
    data: Data,
    surrogate: Models = (),
    attack: str | Attack | None = None,
    victim: Models = (),
    *,
    out: str | Path,
    defense: Defenses = (),
    options: RunOptions,
) -> Summary:
    """Craft adversarial images into a folder, score any victims on them, and return the summary.

    The same call again resumes. Nothing is written until every check has passed.

    Args:
        data: A folder or file of images, a Dataset, a DataLoader or a pair of tensors.
        surrogate: The model to attack, ResNet-50 by default. Several make an ensemble.
        attack: A spec or an Attack, `auto` by default.
        victim: The models to score.
        out: The run folder.
        defense: Each victim is also scored behind each of these.

    Example:
        >>> summary = spillover.run("images", "model.py:build", "mi", "other.py:build", out="mi", limit=4)
        >>> summary["gradients_per_image"], summary["victims"][0]["images"]
        (10, 4)
    """
    import_methods(options.imports)
    attack, folder, problems = as_attack(attack or "auto", options), RunFolder(out), Problems()
    with started(options) as job:
        with problems:
            folder.require_usable()
        with problems:
            check_precision(options.precision)
        with problems:
            folders = folder.by_step(chosen_steps(options.at_step, attack.steps), attack.steps)
        defenses = load_defenses(defense, victim, problems)
        inputs = checked_inputs(job, data, as_list(surrogate) or DEFAULT_SURROGATE, victim, options, problems)
        RunMaker(job, inputs, options, shown_as(data)).make(folders, attack, options.seed)
        # Victims run one at a time, with the surrogates' memory free.
        del inputs
        return score_victims(job, list(folders.values()), victim, defenses)


@with_keywords
def demo(out: str | Path = "spillover-demo", *, options: ProgressOptions) -> Summary:
    """Run FPR from DeiT-T on four bundled photographs, against two CNNs. The weights are about 90 MB.

    Args:
        out: The run folder.

    Example:
        >>> len(spillover.demo()["victims"])
        2
    """
    victims = ["resnet18.a1_in1k", "efficientnet_b0.ra_in1k"]
    return run(PHOTOS, "deit_tiny_patch16_224.fb_in1k", "fpr", victims, out=out, progress=options.progress)
