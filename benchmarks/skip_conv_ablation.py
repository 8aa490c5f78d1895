"""Why SkipConv adds little: its equation, its place, the weights and the search's budget, one at a time.

Each row searches a path by gradient on the validator, and attacks along it with I-FGSM, as in PAS's Table 4.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import torch
from common import load_images
from panel import Panel, loaded

import spillover
from spillover.core.rules import Binding
from spillover.core.tensors import to_levels
from spillover.engine.network import Network
from spillover.graph.hardware import choose_device
from spillover.parts.path_rules import Knob, Weighted, knobs
from spillover.searching.driver import Task
from spillover.searching.gradient import GradientSearch
from spillover.searching.objective import Objective, SearchImages, prepared_judges, search_precision

OLD, NEW, VALIDATOR = "resnet50.tv_in1k", "resnet50.a1_in1k", "resnet18.a1_in1k"
SHAPE, BATCH = (3, 224, 224), 6
IFGSM = spillover.attack("ifgsm", step_size=2 / 255)


@dataclass(frozen=True, eq=False)
class Searched:
    rules: list

    def bind(self, sites):
        return Binding(self.rules)


@cache
def network_of(surrogate: str) -> Network:
    return Network(loaded(surrogate), SHAPE, choose_device())


def searched(surrogate: str, space: list[Knob], data: SearchImages, evaluations: int) -> spillover.Attack:
    network = network_of(surrogate)
    precision = search_precision("auto", network)
    judges = prepared_judges([loaded(VALIDATOR)], network, SHAPE, evaluations, precision, BATCH)
    objective = Objective(network, space, judges, data, IFGSM.budget, precision, 0)
    search = GradientSearch(Task(objective, space, range(len(data.labels)), BATCH, 0))
    for step in range(evaluations // BATCH):
        search.step(step * BATCH / evaluations)
    weights = zip(space, search.weights.tolist(), strict=True)
    return replace(IFGSM, refinements=(Searched([(k.site, Weighted(k.edit, each)) for k, each in weights]),))


def space_of(rules: str, kernel: str = "ones", surrogate: str = OLD) -> list[Knob]:
    return knobs(network_of(surrogate).sites, rules.split("+"), kernel)


def remixed(space: list[Knob], mix: Callable[[Knob], torch.Tensor]) -> list[Knob]:
    return [knob._replace(edit=replace(knob.edit, mix=mix(knob))) for knob in space]


def on_a_finer_scale(knob: Knob) -> Knob:
    """The printed kernel overflows unless gamma stays close to 1."""
    return knob._replace(edit=lambda flow, weight: knob.edit(flow, weight / 50))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("search", type=Path)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--evaluations", type=int, default=180)
    options = parser.parse_args()

    panel, (images, labels) = Panel(options.data, options.limit), load_images(options.search, None)
    data = SearchImages(to_levels(images), labels, [""] * len(labels))

    def show(name: str, space: list[Knob], against: str, surrogate: str = OLD, times: int = 1) -> None:
        attack = searched(surrogate, space, data, times * options.evaluations)
        panel.show(name, panel.craft(attack, surrogate), against)

    ones = space_of("skip_conv")
    square = [knob for knob in space_of("skip_conv", "centre") if len(set(knob.site.weight.shape[:2])) == 1]
    panel.show("Unchanged", panel.craft(IFGSM, OLD))
    show("SkipConv", ones, "Unchanged")
    show("SkipGrad", space_of("skip_grad"), "SkipConv")
    show("Kernel as printed", [*map(on_a_finer_scale, space_of("skip_conv", "printed"))], "SkipConv")
    show("Kernel summed", space_of("skip_conv", "summed"), "SkipConv")
    show("RepVGG's identity", remixed(square, lambda k: k.site.gain.diag()[:, :, None, None]), "SkipConv")
    show("Spatial convolutions only", [k for k in ones if k.site.window.kernel != (1, 1)], "SkipConv")
    show("Around the batch norm too", remixed(ones, lambda k: torch.ones_like(k.edit.mix)), "SkipConv")
    show("Five times the budget", ones, "SkipConv", times=5)
    show("The other two rules", space_of("skip_grad+linear_relu"), "Unchanged")
    show("All three", space_of("skip_grad+linear_relu+skip_conv"), "The other two rules")
    panel.show("Unchanged, newer weights", panel.craft(IFGSM, NEW))
    show("SkipConv, newer weights", space_of("skip_conv", surrogate=NEW), "Unchanged, newer weights", NEW)


if __name__ == "__main__":
    main()
