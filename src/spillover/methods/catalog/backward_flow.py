"""Methods in which a transformer's blocks learn from each other's gradients."""

from spillover import parts
from spillover.methods.recipe import Recipe, method


@method(paper="Ming et al., NeurIPS 2024", gradients=11, needs="attention")
def att(
    *,
    depth: int | None = None,
    attention: float | None = None,
    qkv: float | None = None,
    mlp: float | None = None,
    response: float = 0.01,
    patches: bool = True,
) -> Recipe:
    """Damp extreme tokens' gradients, cut off the deepest attention, and drop unimportant patches."""
    return Recipe(
        refinements=(
            parts.TuneTokens(depth=depth, attention=attention, qkv=qkv, mlp=mlp, response=response),
        ),
        fixes={"estimator": parts.FadePatches()} if patches else {},
        refuses={"tgr": "ATT holds a TGR of its own"},
    )


@method(paper="Zhang et al., AAAI 2024", gradients=20, needs="attention")
def vdc(*, attention: float = 0.25, mlp: float = 0.5, strength: float = 0.1, decay: float = 0.5) -> Recipe:
    """Add the gradients of deeper blocks to each block's own."""
    edit = parts.ConnectBlocks(attention=attention, mlp=mlp, strength=strength, decay=decay)
    return Recipe(refinements=(edit,))
