"""Methods that edit a transformer."""

from spillover import parts
from spillover.methods.recipe import Recipe, method

_FPR = "Forward Propagation Refinement, CVPR 2025"


@method(paper=_FPR, needs="attention")
def amd(*, blocks: tuple[int, ...] | None = None, diversity: float | None = None) -> Recipe:
    """Randomly reweight the attention maps of a few blocks."""
    return Recipe(refinements=(parts.DiversifyAttention(blocks=blocks, diversity=diversity),))


@method(paper=_FPR, needs="attention or MLP blocks")
def mte(
    *,
    scale: float | None = None,
    decay: float | None = None,
    blocks: tuple[int, ...] | None = None,
    modules: tuple[str, ...] = (),
    foreign: bool = False,
) -> Recipe:
    """Blend every block's output with its value at earlier steps."""
    kind = parts.ForeignTokenMomentum if foreign else parts.TokenMomentum
    return Recipe(refinements=(kind(scale=scale, decay=decay, blocks=blocks, modules=modules),))


@method(paper=_FPR, needs="attention")
def fpr(
    *,
    blocks: tuple[int, ...] | None = None,
    diversity: float | None = None,
    scale: float | None = None,
    decay: float | None = None,
    foreign: bool = False,
) -> Recipe:
    """AMD and MTE together."""
    return Recipe(
        refinements=amd(blocks=blocks, diversity=diversity).refinements
        + mte(scale=scale, decay=decay, foreign=foreign).refinements
    )


@method(paper=f"{_FPR}, Table 5", needs="attention")
def attention_dropout(*, rate: float = 0.4, blocks: tuple[int, ...] | None = None) -> Recipe:
    """Drop entries of the attention maps that AMD would reweight."""
    return Recipe(refinements=(parts.DropAttention(rate=rate, blocks=blocks),))


@method(paper="Wei et al., AAAI 2022", needs="attention")
def pna(
    *,
    keep: float = 130 / 196,
    patch: int = 16,
    length: float = 0.1,
    blocks: tuple[int, ...] | None = None,
    skip: tuple[int, ...] = (),
) -> Recipe:
    """Send no gradient through attention maps, perturb a share of the patches, and reward length."""
    return Recipe(
        refinements=(parts.DetachAttention(parts.Blocks(blocks, skip)),),
        transforms=() if keep == 1 else (parts.PatchOut(keep=keep, patch=patch),),
        before_momentum=(parts.RewardLength(length),) if length else (),
    )


@method(paper="Zhang et al., CVPR 2023", needs="attention")
def tgr(
    *,
    attention: float = 0.25,
    qkv: float = 0.75,
    mlp: float = 0.5,
    blocks: tuple[int, ...] | None = None,
    skip: tuple[int, ...] = (),
) -> Recipe:
    """Zero the gradients of extreme tokens, and scale the rest."""
    return Recipe(
        refinements=(
            parts.DropExtremes(attention=attention, qkv=qkv, mlp=mlp, blocks=parts.Blocks(blocks, skip)),
        )
    )


@method(paper="Zhu et al., ICLR 2024", needs="attention")
def gns(
    *, threshold: float = 0.6, blocks: tuple[int, ...] | None = None, skip: tuple[int, ...] = ()
) -> Recipe:
    """Damp the gradients of channels that do not stand out."""
    return Recipe(
        refinements=(parts.ScaleMildChannels(threshold=threshold, blocks=parts.Blocks(blocks, skip)),)
    )
