"""Match two models' classes by name."""

from collections.abc import Sequence

from spillover.core.class_names import Classes
from spillover.core.errors import require, some
from spillover.models.classifier import Classifier

# Libraries spell a few of ImageNet's names so differently that they match another class.
_ODD_SHARE = 0.02


def in_order_of(names: Sequence[str] | None, model: Classifier) -> Classifier:
    """The model with its answers numbered as `names` are. Without names, its order is taken as it is."""
    model.offer_names(names)
    if not names or not model.class_names or len(model.class_names) not in (len(names), len(names) + 1):
        return model
    own = Classes(model.name, len(names), model.class_names)
    matches = [own.matches(name) for name in names]
    places = [
        index if index in found else found[0] if len(found) == 1 else None
        for index, found in enumerate(matches)
    ]
    moved = [names[index] for index, place in enumerate(places) if place not in (index, None)]
    if moved and set(places) == set(range(len(names))):
        return model.variant(order=tuple(places)).eval()
    require(
        len(moved) <= _ODD_SHARE * len(names),
        f"{model.name} has the classes {some(moved)} in another order, and some names do not match. "
        "Give both models the same class names.",
    )
    return model
