"""Sites: the places in a model where a rule can act."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from torch import Tensor

from spillover.core.errors import require, unknown
from spillover.core.files import short_hash


class Kind(StrEnum):
    ATTENTION_MAP = "attention_map"
    ATTENTION_OUTPUT = "attention_output"
    MLP_OUTPUT = "mlp_output"
    BRANCH = "branch"
    CONV = "conv"
    LINEAR = "linear"
    ACTIVATION = "activation"
    MAX_POOL = "max_pool"
    ATTENTION_SCORES = "attention_scores"
    QKV = "qkv"
    SKIP = "skip"
    PREACTIVATION = "preactivation"
    TRUNK = "trunk"
    MODULE = "module"


# These follow from the other kinds, so they are left out of counts and fingerprints.
DERIVED = (Kind.ATTENTION_SCORES, Kind.QKV, Kind.SKIP, Kind.PREACTIVATION, Kind.TRUNK, Kind.MODULE)


@dataclass(frozen=True)
class Window:
    """The geometry of a convolution or pool."""

    kernel: tuple[int, int]
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1

    def output_size(self, height: int, width: int) -> tuple[int, int]:
        def length(size: int, axis: int) -> int:
            reach = self.dilation[axis] * (self.kernel[axis] - 1) + 1
            return (size + 2 * self.padding[axis] - reach) // self.stride[axis] + 1

        return length(height, 0), length(width, 1)


@dataclass(frozen=True)
class Site:
    """`index` counts sites of one kind in execution order. `shape` is one image's share of the value."""

    kind: Kind
    index: int
    module: str
    shape: tuple[int, ...]
    operator: str = ""
    window: Window | None = None
    channels_first: bool = False
    # The index of the branch that holds an operator, or of the attention map that a projection feeds.
    owner: int | None = None
    # Where the site is one use of a value, not the value: which operand of its user.
    operand: int | None = None
    # A convolution's site includes the batch norm after it: `gain` is that scale, already in `weight`.
    weight: Tensor | None = field(default=None, compare=False, repr=False)
    gain: Tensor | None = field(default=None, compare=False, repr=False)

    @property
    def name(self) -> str:
        return f"{self.kind}.{self.index}"

    @property
    def per_channel(self) -> tuple[int, ...]:
        """The shape of one number per channel."""
        axis = 0 if self.channels_first else len(self.shape) - 1
        return tuple(size if index == axis else 1 for index, size in enumerate(self.shape))


@dataclass(frozen=True)
class SiteMap:
    """Every site of one model in execution order, and the places that looked like one but fit no kind."""

    model: str
    sites: tuple[Site, ...]
    input_side: int
    unclassified: tuple[str, ...] = ()

    def of(self, *kinds: Kind) -> list[Site]:
        return [site for site in self.sites if site.kind in kinds]

    def counts(self) -> dict[Kind, int]:
        found = Counter(site.kind for site in self.sites)
        return {kind: found[kind] for kind in Kind if found[kind] and kind not in DERIVED}

    def select(self, user: str, *kinds: Kind, at: Sequence[int] | None = None) -> list[Site]:
        """The sites of `kinds`, or those among them with an index in `at`. Matching nothing is an error."""
        found = self.of(*kinds)
        wanted = " or ".join(kinds)
        present = ", ".join(f"{count} {kind}" for kind, count in self.counts().items()) or "no sites"
        require(found, f"{user} needs {wanted} sites, and {self.model} has none. It has: {present}.")
        if at is None:
            return found
        last = max(site.index for site in found)
        require(
            at and all(0 <= index <= last for index in at),
            f"{user} asks for blocks {list(at)}, but {self.model} has {wanted} sites 0 to {last}.",
        )
        return [site for site in found if site.index in at]

    def modules(self, paths: Sequence[str]) -> list[Site]:
        """The outputs of named modules, once for every call."""
        outputs = self.of(Kind.MODULE)
        known = {site.module for site in outputs}
        for path in paths:
            if path not in known:
                raise unknown(f"module of {self.model}", path, known)
        return [site for site in outputs if site.module in paths]

    def fingerprint(self) -> str:
        """Names the architecture: the same for other weights, input sizes and numbers of classes."""
        outline = [
            (
                str(site.kind),
                site.operator,
                site.window and (site.window.kernel, site.window.stride, site.window.groups),
            )
            + ((site.shape[0 if site.channels_first else -1],) if site.kind is Kind.BRANCH else ())
            for site in self.sites
            if site.kind not in DERIVED
        ]
        return short_hash(outline)
