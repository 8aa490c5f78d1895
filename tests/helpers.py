from dataclasses import replace

import numpy as np
import tiny
import torch
from PIL import Image

import spillover
from spillover.core.attack import Batch, Pool
from spillover.core.goal import Goal
from spillover.core.options import CraftOptions
from spillover.core.streams import Streams
from spillover.engine.crafter import Crafter
from spillover.engine.network import Network
from spillover.engine.plan import Plan
from spillover.engine.surrogate import Surrogate
from spillover.parts.path import BackwardPath
from spillover.parts.path_rules import RULES, knobs
from spillover.store.searches import ModelRecord

CPU = torch.device("cpu")
PLAIN_GRAPH = Plan(captured=True)


def network_of(model, size=tiny.SIZE, device=CPU):
    return Network(spillover.load_model(model), (3, size, size), device)


def surrogate_of(network, *refinements, plan=PLAIN_GRAPH):
    rules = [pair for refinement in refinements for pair in refinement.bind(network.sites).rules]
    return Surrogate(network, rules, plan)


def crafter_of(attack, models, count, device=CPU, **options):
    models = [spillover.load_model(each) for each in (models if isinstance(models, list) else [models])]
    return Crafter(attack, models, (3, tiny.SIZE, tiny.SIZE), count, device, CraftOptions(**options))


def attacked(crafter, images, labels):
    return crafter(images, Goal(labels), ["image"] * len(images))


def streams_of(images, seed=0):
    return Streams.for_images(images.detach(), seed, images.device)


def pool_like(images):
    return Pool(tiny.pictures(4, 9, images.shape[3]).to(images), torch.arange(4, device=images.device))


def batch_of(images, labels=None, seed=0, **fields):
    labels = torch.arange(len(images)) if labels is None else labels
    usual = {"clean": images, "current": images, "budget": spillover.LInf(), "step_size": 1.6 / 255}
    return Batch(
        labels=labels, streams=streams_of(images, seed), pool=lambda: pool_like(images), **usual | fields
    )


def logits_and_gradient(function, images):
    images = images.detach().clone().requires_grad_()
    logits = function(images, streams_of(images), []) if isinstance(function, Surrogate) else function(images)
    return logits.detach(), torch.autograd.grad((logits[:, 0] - logits[:, 1]).sum(), images)[0]


def cosine(first, second):
    return float(
        torch.cosine_similarity(first.flatten(1).double(), second.flatten(1).double(), eps=1e-100).min()
    )


def even_path(sites, weight=0.3, rules=RULES, skip_kernel="ones"):
    weights = {}
    for knob in knobs(sites, rules, skip_kernel):
        weights.setdefault(knob.site.name, {})[knob.rule] = weight
    record = ModelRecord(name=sites.model, weights=None, weights_hash="")
    return BackwardPath(
        surrogate=record,
        fingerprint=sites.fingerprint(),
        validators=(),
        skip_kernel=skip_kernel,
        weights=weights,
    )


def with_path(spec, path, **options):
    attack = spillover.attack(spec, **options)
    return replace(attack, refinements=(*attack.refinements, path))


def levels(file):
    return np.asarray(Image.open(file)).astype(int)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
