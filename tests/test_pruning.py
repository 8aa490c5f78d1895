"""Folded weights, pruned graphs and the compiler's substitutes keep the plain form's gradient."""

from dataclasses import dataclass, replace

import pytest
import tiny
import torch
import torch.nn.functional as F
from helpers import PLAIN_GRAPH, even_path, logits_and_gradient, network_of, streams_of
from timm.models.deit import VisionTransformerDistilled
from timm.models.swin_transformer import SwinTransformer
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from spillover import parts
from spillover.core.compiled import rational_sigmoid
from spillover.core.rules import Stateless
from spillover.core.sites import Kind
from spillover.engine.plan import Plan
from spillover.engine.surrogate import Surrogate
from spillover.graph.in_place import overwrite_spent_values
from spillover.graph.layers import layer_of
from spillover.graph.nodes import copy_graph, operator_name
from spillover.graph.program import Program
from spillover.graph.pruning import prune
from spillover.graph.substitutes import substitute
from spillover.parts.fpr import TokenMomentum
from spillover.parts.path_rules import RULES, Weighted, folded, knobs

IMAGES = tiny.pictures(2).double()
SHAPE = {"img_size": 32, "patch_size": 8, "num_classes": 10, "embed_dim": 32, "depth": 2, "num_heads": 2}


@pytest.fixture(scope="module")
def networks():
    models = {
        "class token": tiny.vit(),
        "two tokens": tiny.seeded(VisionTransformerDistilled)(**SHAPE),
        "mean token": tiny.seeded(VisionTransformer)(**SHAPE, global_pool="avg"),
    }
    return {name: network_of(model.double()) for name, model in models.items()}


@dataclass(frozen=True)
class RollGradient(Stateless):
    def backward(self, flow, state):
        return flow.input_gradient.roll(1, 1) + 0.1


class MixTokens(TokenMomentum):
    def forward(self, tokens, history):
        return tokens + tokens.mean(1, keepdim=True), tokens.detach()


def path(sites, **weights):
    return [
        (each.site, Weighted(each.edit, weights.get(each.rule, 0.0))) for each in knobs(sites, RULES, "ones")
    ]


def at(sites, kind, rule):
    return [(site, rule) for site in sites.of(kind)]


CASES = {
    "none": lambda sites: [],
    "auto": lambda sites: path(
        sites, skip_attention=1.0, clip_tokens=0.9, blur_tokens=0.3, smooth_activation=0.4, skip_grad=0.2
    ),
    "fpr": lambda sites: [
        *parts.DiversifyAttention().bind(sites).rules,
        *TokenMomentum().bind(sites).rules,
        *path(sites, skip_attention=1.0),
    ],
    "cut branches": lambda sites: [
        (site, replace(rule, weight=1.0) if site.kind is Kind.BRANCH and site.index % 3 else rule)
        for site, rule in path(sites, skip_grad=0.2, clip_tokens=0.5, smooth_activation=0.4)
    ],
    "mixes gradients": lambda sites: at(sites, Kind.MLP_OUTPUT, RollGradient()),
    "mixes values": lambda sites: at(sites, Kind.MLP_OUTPUT, MixTokens(scale=1, decay=0.5)),
    "adds behind a cut": lambda sites: [
        *path(sites, skip_attention=1.0),
        *at(sites, Kind.ATTENTION_SCORES, RollGradient()),
    ],
}


def two_passes(surrogate):
    carried, streams = [], streams_of(IMAGES)
    with FlopCounterMode(display=False) as counter:
        found = [logits_and_gradient(lambda x: surrogate(x, streams, carried), IMAGES * k) for k in (1, 0.5)]
    return found, counter.get_total_flops()


@pytest.mark.parametrize("model", ["class token", "two tokens", "mean token"])
@pytest.mark.parametrize("case", CASES)
def test_a_pruned_graph_has_the_plain_gradient(networks, model, case):
    network = networks[model]
    rules = CASES[case](network.sites)
    plain = Surrogate(network, rules, Plan())
    plain.forward = Program(network.with_rules(rules))
    expected, whole = two_passes(plain)
    found, pruned = two_passes(Surrogate(network, rules, PLAIN_GRAPH))
    torch.testing.assert_close(found, expected)
    if case in ("auto", "fpr", "cut branches") or (case == "none" and model != "mean token"):
        assert pruned < 0.9 * whole


def test_queries_and_keys_without_a_gradient_get_a_layer_of_their_own(networks):
    network = networks["mean token"]
    graph = prune(network.with_rules(folded(path(network.sites, skip_attention=1.0), keeps_zeros=False)))
    widths = [len(layer.weight) for node in graph.nodes if (layer := layer_of(node))]
    assert widths[1:6] == [64, 32, 32, 128, 32]


def test_zero_weights_are_dropped_unless_blocks_must_stay_alike(networks):
    sites = networks["class token"].sites
    rules = [*path(sites), *even_path(sites, rules=["skip_grad"]).bind(sites).rules]
    assert [rule.weight for _, rule in folded(rules, keeps_zeros=False)] == [0.3] * 4
    assert folded(rules, keeps_zeros=True) == rules


def test_a_table_of_position_biases_is_looked_up_once():
    model = tiny.seeded(SwinTransformer)(32, embed_dim=8, depths=[2], num_heads=[2], window_size=4).eval()
    network = network_of(model.double())
    graph = prune(network.with_rules(()))
    assert "index" in map(operator_name, network.graph.nodes)
    assert "index" not in map(operator_name, graph.nodes)
    torch.testing.assert_close(Program(graph)(IMAGES, [])[0], model(IMAGES))


class Rereading(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.norm = nn.ModuleList(nn.Conv2d(3, 3, 1) for _ in range(4)), nn.BatchNorm2d(6)

    def forward(self, images):
        twice, viewed, spent = (layer(images) for layer in self.layers[:3])
        widened = self.layers[3](images.mean((2, 3), keepdim=True)) * images
        joined = self.norm(torch.cat([twice.relu() + twice, viewed.mT.relu() + viewed], 1)).relu()
        return (joined[:, :3] * (F.silu(spent) + widened) + images.relu()).mean((2, 3))


@torch.no_grad()
def test_a_prediction_overwrites_only_what_nothing_else_reads():
    model, images = tiny.seeded(Rereading)().double().eval(), IMAGES - 0.5
    graph = overwrite_spent_values(network_of(model).with_rules(()))
    assert [name for name in map(operator_name, graph.nodes) if name.endswith("_")] == [
        "relu_",
        "silu_",
        "add_",
    ]
    torch.testing.assert_close(Program(graph)(images, [])[0], model(images))
    assert torch.equal(images, IMAGES - 0.5)


def test_the_rational_sigmoid_is_close_everywhere():
    values = torch.cat([torch.linspace(-30, 30, 10001), torch.tensor([-torch.inf, -1e30, 1e30, torch.inf])])
    torch.testing.assert_close(rational_sigmoid(values), values.sigmoid(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "operator",
    [F.relu, F.gelu, F.silu, nn.MaxPool2d(3, 2, 1), nn.MaxPool2d((2, 3), dilation=(2, 1), ceil_mode=True)],
)
def test_substitutes_match_their_operators(operator):
    model = tiny.Wrapped(nn.Identity(), lambda images: 40 * images - 20, operator)
    graph, _ = copy_graph(network_of(model).graph)
    before = [node.target for node in graph.nodes]
    substitute(graph, torch.bfloat16)
    assert [node.target for node in graph.nodes] != before
    results = []
    for forward in (model, lambda images: Program(graph)(images, [])[0]):
        images = tiny.pictures(2).requires_grad_()
        outputs = forward(images).flatten(1)
        results.append((outputs, torch.autograd.grad(outputs.sum(), images)[0] / 40))
    torch.testing.assert_close(*results, atol=2e-3, rtol=0)
