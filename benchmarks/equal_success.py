"""How long `auto` takes to reach the success of torchattack's best method, on the panel of victims.

The peer's methods keep their default settings, and run tuned. Success is measured once, and kept in --keep,
so it can be made on a busy machine with --rounds 0. Times then come from alternating rounds on a few images.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch
from common import VICTIMS, alternating, seconds, state_machine
from panel import Panel, loaded
from peer import DEVICE, peer_attack
from safetensors.torch import load_file, save_file

import spillover
from spillover.core.files import short_hash
from spillover.core.goal import Goal
from spillover.core.options import CraftOptions
from spillover.engine.crafter import Crafter, adapted
from spillover.methods.description import describe


def attacker(options: argparse.Namespace, name: str):
    """A function of images and labels."""
    if name in options.peer:
        attack, size = peer_attack(options.surrogate, options.peer_form, name, None), options.peer_batch_size
        return lambda *both: torch.cat(list(map(attack, *(each.split(size) for each in both))))
    how, models = CraftOptions(compile=options.compile), [loaded(options.surrogate)]
    crafter = Crafter(spillover.attack(name), models, (3, 224, 224), options.limit, DEVICE, how)
    return lambda images, labels: crafter(images, Goal(labels), [""] * len(images)).adversarial


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--surrogate", required=True, help="a timm name")
    parser.add_argument(
        "--peer", nargs="+", default=["BSR", "BFA", "ILPD"], help="from a ViT, try ATT TGR VDC"
    )
    parser.add_argument("--peer-form", default="bf16+channels-last")
    parser.add_argument("--peer-batch-size", type=int, default=2)
    parser.add_argument("--budgets", type=int, nargs="+", default=[1, 2, 3, 5, 10, 20])
    parser.add_argument("--victim", nargs="+", default=VICTIMS)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction)
    parser.add_argument("--limit", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--timed-images", type=int, nargs=2, default=[2, 8], help="the peer's, and ours")
    parser.add_argument("--keep", type=Path, help="a folder that keeps adversarial images for later runs")
    options = parser.parse_args()
    keep = options.keep or Path(tempfile.mkdtemp())
    keep.mkdir(parents=True, exist_ok=True)

    state_machine()
    panel = Panel(options.data, options.limit, [name for name in options.victim if name != options.surrogate])

    def success(name: str, against: str | None = None) -> float:
        how = options.peer_form
        if name not in options.peer:
            how = describe(
                adapted(spillover.attack(name), [loaded(options.surrogate)], (3, 224, 224), DEVICE).attack
            )
        settings = options.data.name, options.surrogate, options.limit, how
        file = keep / f"{name}-{short_hash(settings)}.safetensors"
        if not file.exists():
            torch.manual_seed(0)
            adversarial = attacker(options, name)(panel.images, panel.labels)
            save_file({"images": (255 * adversarial).round().byte().contiguous()}, file)
        panel.show(name, load_file(file)["images"] / 255, against)
        return float(panel.shares[name].mean())

    rates = {name: success(name) for name in options.peer}
    best = max(rates, key=rates.get)
    specs = (f"auto(budget={budget})" for budget in sorted(options.budgets))
    # Within a point counts as equal.
    equal = next((spec for spec in specs if success(spec, best) >= rates[best] - 0.01), None)
    if equal is None:
        print(f"No budget reaches {best}.")
    elif options.rounds:
        sides = {}
        for name, count in zip((best, equal), options.timed_images, strict=True):
            work = partial(attacker(options, name), panel.images[:count], panel.labels[:count])
            if name == equal:
                work()
            sides[name] = lambda work=work: seconds(work) / len(work.args[0])
        alternating(sides, options.rounds, "s/image")


if __name__ == "__main__":
    main()
