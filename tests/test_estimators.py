"""Estimators and updates against literal versions of their equations, fed the same random draws."""

import numpy as np
import pytest
import scipy.signal
import scipy.stats
import tiny
import torch
import torch.nn.functional as F
from helpers import batch_of, streams_of

import spillover
from spillover import SpilloverError, craft, parts
from spillover.parts.llta import DialledDecay
from spillover.parts.operator_sampling import OPERATORS

IMAGE, LABEL = tiny.pictures(1).double(), torch.tensor([2])
EPS, STEPS = 16 / 255, 4
ALPHA = EPS / STEPS
MODEL, OTHER = tiny.cnn().double(), tiny.vit().double()


def g(point, model=MODEL):
    point = point.detach().requires_grad_()
    return torch.autograd.grad(F.cross_entropy(model(point), LABEL), point)[0]


def n(values):
    return values / values.abs().mean()


def project(point):
    return (IMAGE + (point - IMAGE).clamp(-EPS, EPS)).clamp(0, 1)


def agrees(spec, literal, model=MODEL):
    ours = craft(spillover.attack(spec, steps=STEPS), model, IMAGE, LABEL)
    return (ours - literal).abs().max() <= 0.501 / 255


def mi(gradient_at, decay=1.0):
    point, momentum = IMAGE, 0 * IMAGE
    for _ in range(STEPS):
        momentum = decay * momentum + n(gradient_at(point, momentum))
        point = project(point + ALPHA * momentum.sign())
    return point


@pytest.fixture
def uniform():
    streams = streams_of(IMAGE)
    return lambda radius: radius * EPS * streams.uniform(IMAGE)


def test_ni():
    assert agrees("ni(momentum=0.8)", mi(lambda point, momentum: g(point + ALPHA * 0.8 * momentum), 0.8))


def test_vmi(uniform):
    variance = [0]

    def tuned(point, _):
        variance.append(sum(g(point + uniform(1.5)) for _ in range(3)) / 3 - g(point))
        return g(point) + variance[-2]

    assert agrees("vmi(samples=3)", mi(tuned))


def test_gra(uniform):
    point, momentum, factor = IMAGE, 0 * IMAGE, torch.full_like(IMAGE, 1 / 0.5)
    for _ in range(STEPS):
        centre, nearby = g(point), sum(g(point + uniform(3.5)) for _ in range(3)) / 3
        relevance = F.cosine_similarity(centre.flatten(1), nearby.flatten(1))
        before, momentum = momentum, momentum + n(relevance * centre + (1 - relevance) * nearby)
        factor[momentum.sign() != before.sign()] *= 0.5
        point = project(point + ALPHA * factor * momentum.sign())
    assert agrees("gra(samples=3, decay=0.5)", point)


def test_mef(uniform):
    guides = [0, 0]

    def guided(point, _):
        gradients = [g(point + uniform(2) + 0.15 * EPS * guide) for guide in guides]
        guides[:] = [n(gradient) - 0.9 * guide for gradient, guide in zip(gradients, guides, strict=True)]
        return sum(gradients) / 2

    assert agrees("mef(samples=2)", mi(guided, 0.5))
    assert (spillover.attack("mef").steps, spillover.attack("mef").resolved_step_size) == (20, 0.1 * EPS)


def test_pgn(uniform):
    def flat(point, _):
        samples = [point + uniform(3) for _ in range(2)]
        return sum(g(sample) + g(sample - ALPHA * n(g(sample))) for sample in samples)

    assert agrees("pgn(samples=2)", mi(flat))


def test_si():
    assert agrees("si(copies=3)", mi(lambda point, _: sum(g(point / 2**i) / 2**i for i in range(3))))


def convolved(values, kernel):
    return torch.tensor(np.stack([scipy.signal.convolve2d(plane, kernel, "same") for plane in values[0]]))[
        None
    ]


def test_ti():
    taps = scipy.stats.norm.pdf(np.linspace(-3, 3, 15))
    assert agrees("ti", mi(lambda point, _: convolved(g(point), np.outer(taps, taps) / taps.sum() ** 2)))


@pytest.mark.parametrize(
    ("spec", "beta", "share", "decay"),
    [("pi", 10, 1, 0), ("pi(amplification=2.5, spill=0.5)+mi", 2.5, 0.5, 1)],
)
def test_pi(spec, beta, share, decay):
    # In grey levels, where every sum is exact.
    point, momentum, total, step = IMAGE, 0, 0, beta * 16 / STEPS
    for _ in range(STEPS):
        momentum = decay * momentum + n(g(point))
        total = total + step * momentum.sign()
        overflow = total.sign() * (total.abs() - 16).clamp(min=0)
        spilled = share * step * convolved(overflow, np.array([[1, 1, 1], [1, 0, 1], [1, 1, 1]]) / 8).sign()
        total, point = total + spilled, project(point + (step * momentum.sign() + spilled) / 255)
    assert agrees(spec, point)


def test_svre():
    members, order = [MODEL, OTHER], np.random.default_rng(list(b"0"))

    def reduced(point, _):
        whole, inner, momentum = g(point, lambda images: (MODEL(images) + OTHER(images)) / 2), point, 0
        for round in range(8):
            member = members[order.integers(2) if round else 0]
            momentum = momentum + n(g(inner, member) - g(point, member) + whole)
            inner = project(inner + ALPHA * momentum.sign())
        return momentum

    assert agrees("svre", mi(reduced), members)
    with pytest.raises(SpilloverError, match="at least two surrogates"):
        craft(spillover.attack("svre"), MODEL, IMAGE, LABEL)


def test_ops_differentiates_through_its_operators():
    assert len(OPERATORS) == 31
    batch, streams = batch_of(IMAGE), streams_of(IMAGE)
    ours, _ = parts.OperatorSampling(noises=2, operators=3)(g, IMAGE, None, batch)

    noises = [radius * EPS * streams.uniform(IMAGE) for radius in (0.5, 1, 1.5, 2, 2.5, 3) * 2]
    (stream,), total = streams.host, g(IMAGE)
    for pick in stream.random(12).argsort()[:2].repeat(3):

        def transformed(images):
            for index in stream.integers(31, size=stream.integers(2, 5)):
                images = OPERATORS[index](images, stream)
            return MODEL(images)

        total = total + g(IMAGE + noises[pick], transformed)
    torch.testing.assert_close(ours, total / 7)


def test_llta_moves_its_factors_towards_draws_that_shorten_the_gradient():
    def gradient_at(images, dials):
        return torch.ones_like(images) * dials[DialledDecay][0, 0] / images.numel() ** 0.5

    ours = parts.MetaTasks(searches=1).search(gradient_at, IMAGE, batch_of(IMAGE))

    moves = streams_of(IMAGE).host[0].normal(0, 0.05, (5, 256))
    weights = (moves[:, :1] < 0) * np.exp(-moves[:, :1]) / scipy.stats.norm.pdf(moves, scale=0.05)
    assert 0 < (moves[:, 0] < 0).sum() < 5
    np.testing.assert_allclose(ours[0], 0.5 + (weights * moves).sum(0) / weights.sum(0))
    assert (parts.MetaTasks().search(lambda images, dials: images, IMAGE, batch_of(IMAGE)) == 0.5).all()


def test_llta_adds_each_support_gradient_to_the_query_gradient_one_step_on():
    grey, seen = torch.full_like(IMAGE, 0.5), []
    ours, _ = parts.MetaTasks(searches=0, rounds=2, tasks=3)(
        lambda images, dials: seen.append(images[0, 0, 16, 16].item()) or -torch.ones_like(images),
        grey,
        None,
        batch_of(grey),
    )
    assert seen == pytest.approx([0.5] * 6 + [0.5 - EPS] * 6) and (ours == -12).all()


@pytest.mark.parametrize(
    ("spec", "loss"),
    [
        ("logit", lambda logits: -logits[2]),
        ("margin", lambda logits: max(*logits[:2], *logits[3:]) - logits[2]),
    ],
)
def test_losses(spec, loss):
    assert agrees(spec, mi(lambda point, _: torch.func.grad(lambda images: loss(MODEL(images)[0]))(point)))
