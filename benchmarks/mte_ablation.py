"""What separates MTE as its paper prints it from MTE as its authors ran it: one difference at a time."""

import argparse
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

from panel import Panel
from torch import Tensor

import spillover
from spillover.core.rules import Role
from spillover.parts import TokenMomentum

VIT_B = "vit_base_patch16_224.augreg2_in21k_ft_in1k"


@dataclass(frozen=True, kw_only=True)
class NeverCleared(TokenMomentum):
    """Each batch starts from the history that the one before it left, slot by slot."""

    left: dict[object, Tensor] = field(default_factory=dict, compare=False, repr=False)

    def state(self, site, history, this):
        key = site, len(this.streams)
        if history is not None:
            self.left[key] = history
        return super().state(site, self.left.get(key), this)


@dataclass(frozen=True, kw_only=True)
class FromCleanPass(TokenMomentum):
    """The history is the clean image's settled tokens, at every step."""

    role: ClassVar[Role] = Role.READS_CLEAN_VIEW

    def state(self, site, history, this):
        return super().state(site, None if this.clean is None else this.clean / (1 - self.decay), this)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--limit", type=int)
    options = parser.parse_args()

    panel, mte = Panel(options.data, options.limit), spillover.attack("mte")
    jpeg = spillover.defense("jpeg(quality=75)")
    panel.show("MTE", plain := panel.craft(mte, VIT_B))
    panel.show("Saved as JPEG", jpeg(plain), "MTE")
    leaked = panel.craft(replace(mte, refinements=(NeverCleared(),)), VIT_B, batch_size=2)
    panel.show("History never cleared", leaked, "MTE")
    panel.show("Both, as the authors ran it", jpeg(leaked), "MTE")
    for name, attack in {
        "History from a foreign photograph": "mte(foreign=true)",
        "History from the clean pass": replace(mte, refinements=(FromCleanPass(),)),
        "Hook after the block's sums": f"mte(modules=[{', '.join(f'blocks.{i}' for i in range(12))}])",
        "Step of 3.2/255": replace(mte, step_size=3.2 / 255),
        "GNS": "gns",
        "FPR": "fpr",
    }.items():
        panel.show(name, panel.craft(attack, VIT_B), "MTE")
    panel.show("FPR with foreign history", panel.craft("fpr(foreign=true)", VIT_B), "FPR")


if __name__ == "__main__":
    main()
