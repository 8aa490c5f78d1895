"""Turn class names and WordNet ids into a model's class indices."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from spillover.core.class_names import Classes, composed
from spillover.core.errors import Problems, SpilloverError, require, some
from spillover.core.imagenet import IMAGENET_CLASSES
from spillover.data.dataset import Dataset
from spillover.data.folders import CLASS_FOLDERS

_MOST_EXPLAINED = 20


def resolve(dataset: Dataset, classes: Classes) -> Dataset:
    """The same data with every class as an index."""
    order = list(dict.fromkeys(map(composed, dataset.class_order)))
    used = {value for item in dataset.items for value in item[2:] if value is not None}
    names = sorted(value for value in used if isinstance(value, str))
    is_whole_set = not classes.names and len(order) == classes.count
    indices: dict[int | str | None, int] = {}
    if names:
        matched = any(classes.matches(name) for name in names)
        if not matched and is_whole_set:
            indices = {name: order.index(composed(name)) for name in names}
            note = f"{classes.model} names no classes, so they are taken in the order {some(order)}."
            dataset = dataset.noting(note)
        elif not matched and dataset.labels_from == CLASS_FOLDERS:
            note = f"The folder names ({some(order)}) are not classes of {classes.model}."
            return dataset.unlabelled().noting(*[note] * (len(order) > 1))
        else:
            indices = dict(_indices(names, classes))
    elif order and dataset.labels_from != CLASS_FOLDERS and not is_whole_set:
        # The data numbers its own classes, which may be only some of the model's.
        found = [classes.matches(name) for name in order]
        indices = {own: matches[0] for own, matches in enumerate(found)} if {*map(len, found)} == {1} else {}
    if dataset.labels_from and (bare := [item.source for item in dataset.items if item.label is None]):
        raise SpilloverError(
            f"The labels come from {dataset.labels_from}, but there is none for {some(bare)}."
        )
    if not indices:
        return dataset
    items = [
        item._replace(label=indices.get(item.label, item.label), target=indices.get(item.target, item.target))
        for item in dataset.items
    ]
    return replace(dataset, items=items)


def _indices(names: Sequence[str], classes: Classes) -> Iterator[tuple[str, int]]:
    require(
        classes.names or classes.count == IMAGENET_CLASSES,
        f"The labels are {len(names)} names, but {classes.model} has {classes.count} classes and no "
        "names for them. Use class numbers, or give the model a class_names attribute.",
    )
    problems = Problems()
    for name in [name for name in names if len(classes.matches(name)) != 1][:_MOST_EXPLAINED]:
        with problems:
            classes.index(name)
    problems.raise_any()
    yield from ((name, classes.index(name)) for name in names)
