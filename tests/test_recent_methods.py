"""Recent methods and the targeted protocol, against slow literal versions that repeat the same draws."""

import math
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
import torchvision.transforms.functional as TF
from helpers import batch_of, cosine, network_of, pool_like, streams_of, surrogate_of
from torch import nn
from torchattack import l2t as peer

import spillover
from spillover import parts
from spillover.engine.gradients import Gradients
from spillover.engine.loop import attack_batch
from spillover.parts import block_scaling, learned_views, linked_views

IMAGE, LABEL, EPS = tiny.pictures(1).double(), torch.tensor([3]), 16 / 255
close = partial(torch.testing.assert_close, rtol=1e-6, atol=1e-9)


@pytest.fixture(scope="module")
def cnn():
    return network_of(tiny.cnn().double())


@pytest.fixture
def model():
    return tiny.cnn().double()


def members_for(attack, *networks):
    on_a_layer = [attack.loss] if hasattr(attack.loss, "bind") else []
    return [surrogate_of(network, *attack.refinements, *on_a_layer) for network in networks]


def ours(spec, *networks, image=IMAGE, **options):
    attack = spillover.attack(spec, **options)
    members = members_for(attack, *networks)
    return attack_batch(
        attack, members, image, LABEL, streams_of(image), lambda: pool_like(image)
    ).adversarial


def gradients_of(spec, network, **options):
    attack = spillover.attack(spec, **options)
    return Gradients(attack, members_for(attack, network), batch_of(IMAGE, LABEL))


def slope(function, point):
    point = point.detach().requires_grad_()
    return torch.autograd.grad(function(point).sum(), point)[0]


def loss_of(model):
    return lambda image: F.cross_entropy(model(image), LABEL)


def within(image, centre=IMAGE):
    return (centre + (image - centre).clamp(-EPS, EPS)).clamp(0, 1)


def stepped(direction_at, steps, size=None, momentum=1, normalised=True, clean=IMAGE):
    image, velocity = clean, 0
    for step in range(steps):
        direction = direction_at(image, step)
        velocity = momentum * velocity + direction / (direction.abs().mean() if normalised else 1)
        image = within(image + (size or EPS / steps) * velocity.sign(), clean)
    return image


def blurred(gradient):
    taps = torch.linspace(-3, 3, 5, dtype=torch.float64).square().div(-2).exp()
    return F.conv2d(gradient, (taps.outer(taps) / taps.sum() ** 2).expand(3, 1, 5, 5), padding=2, groups=3)


def test_emi(cnn, model):
    last = 0

    def direction(image, step):
        nonlocal last
        mean = sum(slope(loss_of(model), image + k * EPS / 3 * last) for k in (-7, 0, 7)) / 3
        last = mean / mean.abs().mean()
        return mean

    close(ours("emi(samples=3)", cnn, steps=3), stepped(direction, 3))


@pytest.mark.parametrize("sign", [1, -1])
def test_rap_seeks_its_point_without_the_transforms(sign, cnn, model):
    streams = streams_of(IMAGE)

    def direction(image, step):
        point = within(image + EPS * streams.uniform(image), image) if step else image
        for _ in range(2 if step else 0):
            point = within(point - sign * EPS / 2 * slope(loss_of(model), point).sign(), image)
        return sign * slope(lambda each: loss_of(model)(each) + loss_of(model)(each / 2), point)

    close(ours("rap(rounds=2)+si(copies=2)", cnn, steps=4, targeted=sign < 0), stepped(direction, 4))


def test_cwa(cnn, model):
    models, inner_momentum = [model, tiny.other_cnn().double()], 0

    def direction(image, step):
        nonlocal inner_momentum
        whole = slope(loss_of(lambda each: models[0](each) + models[1](each)), image)
        inner = within(image - EPS / 15 * whole.sign())
        for member in models:
            gradient = slope(loss_of(member), inner)
            inner_momentum = inner_momentum + gradient / gradient.norm()
            inner = within(inner + 250 * 32 / 224 * inner_momentum)
        return inner - image

    close(ours("cwa", cnn, network_of(models[1]), steps=6), stepped(direction, 6, EPS / 5))
    with pytest.raises(spillover.SpilloverError, match="two surrogates"):
        ours("cwa", cnn)


@pytest.mark.parametrize("sign", [1, -1])
def test_ila_extends_its_guide(sign, cnn, model):
    guide = stepped(lambda image, step: sign * slope(loss_of(model), image), 2)
    moved = (model[:5](guide) - model[:5](IMAGE)).detach()
    expected = stepped(lambda image, step: slope(lambda x: moved * model[:5](x), image), 3, momentum=0)
    close(ours("ila(layer=4, guide_steps=2)", cnn, steps=3, targeted=sign < 0), expected)


def test_ilpd_draws_fresh_noise_under_the_same_view(cnn, model):
    streams = streams_of(IMAGE)

    def direction(image, step):
        noisy = IMAGE + 0.05 * streams.normal(IMAGE)
        view = partial(parts.DiverseInput(probability=1).apply, draws=streams.fractions(4))
        clean = model[:5](view(noisy))
        return slope(loss_of(lambda x: model[5:](0.1 * model[:5](view(x)) + 0.9 * clean)), image)

    close(ours("ilpd(layer=4)+di(probability=1)", cnn, steps=3), stepped(direction, 3, momentum=0))


def test_dem_takes_one_loss_of_the_mean_logits(cnn, model):
    streams = streams_of(IMAGE)

    def direction(image, step):
        draws = {ratio: streams.fractions(4) for ratio in (1.14, 1.27, 1.4, 1.53, 1.66)}

        def fused(x):
            views = [parts.DiverseInput(probability=1, ratio=r).apply(x, draws[r]) for r in draws]
            return model(torch.cat(views)).mean(0, keepdim=True)

        return slope(loss_of(fused), image)

    close(ours("dem", cnn, steps=2), stepped(direction, 2, EPS))


def test_ssa_takes_the_gradient_at_the_view(cnn, model):
    streams, transform = streams_of(IMAGE), peer.SSM()

    def direction(image, step):
        spectrum = transform.dct_2d(image + EPS * streams.normal(image))
        return slope(loss_of(model), transform.idct_2d(spectrum * (1 + streams.uniform(image) / 2)))

    close(ours("ssa(copies=1)", cnn, steps=2), stepped(direction, 2))


def thin_plate(image, move):
    """Fit a spline to the moved control points, and read the image through it."""
    knots = torch.tensor(list(product((-1.0, 0, 1), repeat=2)), dtype=torch.float64)

    def features(points):
        squares = torch.cdist(points, knots, compute_mode="donot_use_mm_for_euclid_dist").square()
        return torch.cat([squares * (squares + 1e-9).log(), torch.ones_like(points[:, :1]), points], 1)

    system = torch.cat([features(knots), F.pad(features(knots)[:, 9:].T, (0, 3))])
    goals = F.pad(knots + F.pad(move, (0, 0, 4, 4)), (0, 0, 0, 3))
    places = (torch.linspace(-1, 1, side, dtype=torch.float64) for side in image.shape[2:])
    grid = features(torch.cartesian_prod(*places).flip(1)) @ torch.linalg.solve(system, goals)
    return F.grid_sample(image, grid.view(1, *image.shape[2:], 2), align_corners=False)


def test_decowa(cnn, model):
    streams = streams_of(IMAGE)

    def direction(image, step):
        move = torch.from_numpy(2 * streams.fractions(2) - 1)
        move = move - slope(lambda each: loss_of(model)(thin_plate(image, each)), move)
        return slope(lambda each: loss_of(model)(thin_plate(each, move)), image)

    close(ours("decowa(samples=1, rate=1)", cnn, steps=2), stepped(direction, 2))


def literal_s4st(image, stream):
    operation, amount = stream.integers(5), stream.random()
    image = (
        lambda: TF.vflip(image) if amount < 0.5 else TF.hflip(image),
        lambda: TF.adjust_contrast(image, 2 * amount),
        lambda: TF.adjust_brightness(image, 2 * amount),
        lambda: TF.adjust_saturation(image, 2 * amount),
        lambda: TF.adjust_hue(image, amount - 0.5),
    )[operation]()
    layout, result = ((2, 3), (3, 2))[stream.integers(2)], image.clone()
    rows, columns = (np.cumsum([0, *block_scaling.pieces(stream, 32, count)]).tolist() for count in layout)
    for row, column in product(*map(range, layout)):
        place = ..., slice(*rows[row : row + 2]), slice(*columns[column : column + 2])
        (changes, size, down, across), (height, width) = stream.random(4), image[place].shape[2:]
        scale = 1 / 1.9 + size * (1.9 - 1 / 1.9)
        high, wide = (int(side * scale) if scale < 1 else round(side / scale) for side in (height, width))
        top, left = int(down * (height - high + 1)), int(across * (width - wide + 1))
        if changes < 0.9 and scale < 1:
            result[place] = 0
            result[place][..., top : top + high, left : left + wide] = TF.resize(image[place], [high, wide])
        elif changes < 0.9:
            result[place] = TF.resized_crop(image[place], top, left, high, wide, [height, width])
    return result


def calibrated(logits):
    first, second = logits[0].detach().sort(descending=True).values[:2]
    return F.cross_entropy(logits / (first - second), LABEL)


def test_s4st(cnn, model):
    gradient_at, (stream,) = gradients_of("s4st", cnn, targeted=True), streams_of(IMAGE).host
    for _ in range(15):
        expected = slope(lambda image: -calibrated(model(literal_s4st(image, stream))), IMAGE)
        assert cosine(gradient_at(IMAGE), expected) > 1 - 1e-9
    attack = spillover.attack("s4st")
    assert (attack.steps, attack.step_size, attack.updates[0]) == (900, 2 / 255, parts.SmoothGradient(5))


def test_s4sts_cuts_are_uniform_given_their_least_length():
    stream = np.random.default_rng(0)
    drawn = np.array([block_scaling.pieces(stream, 224, 3) for _ in range(2000)])
    redrawn = np.diff(np.sort(stream.uniform(0, 224, (8000, 2))), prepend=0, append=224)
    redrawn = redrawn[redrawn.min(1) >= 30]
    assert drawn.min() == 30 and (drawn.sum(1) == 224).all()
    assert np.abs(np.percentile(drawn, [25, 50, 75]) - np.percentile(redrawn, [25, 50, 75])).max() < 2.5
    assert np.abs(drawn.mean(0) - 224 / 3).max() < 2.5


def test_brightening_a_pale_image_leaves_a_gradient():
    assert slope(lambda image: block_scaling.restyled(image, 2, 0.9), 0.8 + IMAGE / 5).all()


def test_views_keep_the_shape_of_a_grey_oblong_image():
    images = tiny.pictures(2, size=29)[:, :1, :17]
    batch = replace(
        batch_of(images), pool=lambda: pool_like(images)._replace(images=images.repeat(2, 1, 1, 1))
    )
    for view in (*[parts.ScaleBlocks()] * 10, parts.JitterSpectrum(), *learned_views.OPERATIONS):
        assert view(images, view.copies - 1, batch).shape == images.shape
    moves = torch.tensor([[0.3, -0.6]], dtype=torch.float64)
    close(linked_views.warped(images[:1].double(), moves), thin_plate(images[:1].double(), moves))


def test_ftm_learns_its_changes_where_layers_fire():
    model = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.Tanh(), nn.Flatten(), nn.Linear(256, 10))
    model = tiny.seeded(lambda: model)().double()
    network, streams = network_of(model), streams_of(IMAGE)
    partners = torch.cat([pool_like(IMAGE).images, IMAGE])
    clean = {0: model[0](partners).detach(), 3: model(partners).detach()}
    changes = {index: torch.zeros_like(values[:1]) for index, values in clean.items()}

    def direction(image, step):
        image, fired = image.detach().requires_grad_(), []
        view = parts.DiverseInput(probability=1, ratio=340 / 299, interpolation="nearest")
        values = view.apply(image, streams.fractions(4))
        for index, layer in enumerate(model):
            values = layer(values)
            if index in changes:
                change = changes[index].requires_grad_()
                values = values + 0.3 * (values.norm() / (change.norm() + 1e-7)).detach() * change
                fires, pick = streams.fractions(2)[0]
                shares = 0.75 * torch.from_numpy(streams.fractions(values.shape[1], *[1] * (values.ndim - 2)))
                if fires < 0.5:
                    values = (1 - shares) * values + shares * clean[index][int(pick * 5)]
                    fired.append(index)
        gradient, *others = torch.autograd.grad(values[0, 3], [image, *(changes[index] for index in fired)])
        changes.update({index: changes[index].detach() - g for index, g in zip(fired, others, strict=True)})
        return blurred(gradient)

    result = ours("ftm(strength=0.3, probability=0.5)", network, steps=8, targeted=True)
    close(result, stepped(direction, 8))
    assert all(change.any() for change in changes.values())


def test_l2t_has_the_peers_operations():
    image, batch = tiny.pictures(1, size=224), batch_of(IMAGE)

    def copies(operation):
        counts = (
            getattr(operation, name, 1) for name in ("num_scale", "num_copy", "num_admix", "num_spectrum")
        )
        return math.prod(counts) * len(getattr(operation, "dropout_prob", [0]))

    assert [each.copies for each in learned_views.OPERATIONS] == list(map(copies, peer.AUG_OPS))
    # One of each family that draws nothing.
    for index in (0, 4, 14, 83, 96):
        own = learned_views.OPERATIONS[index]
        views = torch.cat([own(image, copy, batch) for copy in range(own.copies)])
        torch.testing.assert_close(views, peer.AUG_OPS[index](image), atol=1e-4, rtol=0)


def test_l2t_with_a_sample_for_each_copy_is_the_published_step(cnn, model):
    # Two brightnesses, or a turn. Scores this low rule out the rest.
    scores = np.full((1, 98), -50.0)
    scores[0, [12, 1]] = 1, 0
    estimator = parts.LearnedOperations(pairs=1, samples=10, rate=1)
    gradient_at = gradients_of("mi", cnn)
    seed = next(
        seed
        for seed in range(99)
        if next(estimator.draw(streams_of(IMAGE, seed).host[0], np.exp(scores[0]) / (1 + np.e))).pair
        == (12, 1)
    )
    gradient, learned = estimator(gradient_at, IMAGE, scores, batch_of(IMAGE, LABEL, seed))

    image, theta = IMAGE.clone().requires_grad_(), torch.tensor(scores[0], requires_grad=True)
    loss = F.cross_entropy(model(peer.AUG_OPS[1](peer.AUG_OPS[12](image))), LABEL.repeat(10))
    close(gradient, torch.autograd.grad(loss, image)[0])
    reward = theta.softmax(0)[[12, 1]].prod() * loss.detach()
    close(torch.from_numpy(learned[0]), theta.detach() + torch.autograd.grad(reward, theta)[0])


def test_l2t_weighs_its_pairs_equally():
    stream, estimator = np.random.default_rng(0), parts.LearnedOperations(samples=7)
    for _ in range(20):
        samples = list(estimator.draw(stream, np.full(98, 1 / 98)))
        shares = [sum(each.weight for each in samples if each.pair == pair) for pair, _, _ in samples]
        assert shares == pytest.approx([1 / 3] * 7)


def test_att_drops_unimportant_patches_first():
    model, streams = tiny.vit().double(), streams_of(IMAGE)
    network, seen = network_of(model), []
    edited = gradients_of("att", network)
    weights = edited.probes[0].feature_gradient(IMAGE, lambda logits: logits.sum(1)).mT
    with model.blocks[0].register_forward_hook(lambda module, inputs, output: seen.append(output)):
        model(IMAGE)
    heat = (seen[0].detach() * weights)[0, 1:].sum(1).view(1, 4, 4)
    patches = TF.resize(heat, [224, 224]).view(14, 16, 14, 16).mean((1, 3))
    last = 0.4 + 0.4 * (patches - patches.min()) / (patches.max() - patches.min())

    def direction(image, step):
        kept = torch.from_numpy(streams.fractions(14, 14)[0]) < 0.99 - (0.99 - last) * (step + 1) / 3
        cells = torch.arange(32) * 14 // 32
        kept = kept[cells][:, cells]
        return kept * edited(IMAGE + kept * (image - IMAGE))

    close(ours("att", network, steps=3), stepped(direction, 3))


def poincare_triplet(model, image):
    logits, origin = model(image)[0], model(IMAGE).argmax()
    point, corner = logits / logits.abs().sum(), (1 - 1e-5) * F.one_hot(LABEL[0], 10).double()
    ratio = (point - corner).norm() ** 2 / ((1 - point.norm() ** 2) * (1 - corner.norm() ** 2))
    hinge = ((logits[origin].abs() - logits[3].abs()) / logits.norm() + 0.007).clamp(min=0)
    assert origin != 3 and hinge > 0
    return torch.arccosh(1 + 2 * ratio) + 0.01 * hinge


LOSSES = {
    "ce": lambda model, image: loss_of(model)(image),
    "logit": lambda model, image: -model(image)[0, 3],
    "temperature": lambda model, image: F.cross_entropy(model(image) / 5, LABEL),
    "margin-calibrated": lambda model, image: calibrated(model(image)),
    "angle": lambda model, image: -F.cosine_similarity(model[:-1](image), model[-1].weight[3:4]),
    "po-trip": poincare_triplet,
}


@pytest.mark.parametrize("loss", LOSSES)
def test_the_targeted_protocol(loss, cnn, model):
    streams, view = (
        streams_of(IMAGE),
        parts.DiverseInput(probability=0.7, ratio=330 / 299, interpolation="nearest"),
    )

    def direction(image, step):
        return blurred(slope(lambda x: -LOSSES[loss](model, view.apply(x, streams.fractions(4))), image))

    spec = f"tmdi(loss={loss})"
    expected = stepped(direction, 3, 2 / 255, normalised=loss not in ("logit", "po-trip"))
    close(ours(spec, cnn, steps=3, step_size="2/255", targeted=True), expected)
    assert (spillover.attack(spec).steps, spillover.attack(spec).step_size) == (300, 2 / 255)


def test_the_calibrated_loss_survives_a_tie():
    gradient = slope(
        lambda logits: parts.CalibratedCrossEntropy()(logits, LABEL), torch.tensor([[2.0, 2, 1, 0]])
    )
    assert cosine(gradient, torch.tensor([[0.5, 0.5, 0, -1]])) > 0.9999
