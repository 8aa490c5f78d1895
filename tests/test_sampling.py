from functools import cache
from types import SimpleNamespace

import pytest
import tiny
import torch
from helpers import logits_and_gradient, network_of, surrogate_of
from hypothesis import given
from hypothesis import strategies as st

from spillover import parts
from spillover.core.rules import Binding
from spillover.parts.path_rules import RULES, Weighted, knobs
from spillover.searching.driver import Task
from spillover.searching.neighbourhoods import EVERYWHERE, WIDENING, Neighbourhood, published_paths
from spillover.searching.objective import Tally
from spillover.searching.sampling import RandomSearch, TpeSearch


@cache
def space():
    network = network_of(tiny.cnn().double())
    return network, knobs(network.sites, RULES, "ones")


def test_the_search_starts_from_the_unchanged_model_and_from_sgm_and_linbp():
    network, every = space()
    unchanged, sgm, linbp = published_paths(network.sites, every)
    rules = [
        (knob.site, Weighted(knob.edit, weight)) for knob, weight in zip(every, sgm, strict=True) if weight
    ]
    along_path, published = (
        logits_and_gradient(surrogate_of(network, each), tiny.pictures(2).double())
        for each in (SimpleNamespace(bind=lambda sites: Binding(rules)), parts.DampBranches())
    )
    torch.testing.assert_close(along_path, published)
    assert not any(unchanged)
    assert {knob.rule for knob, weight in zip(every, linbp, strict=True) if weight} == {"linear_relu"}


@given(st.sampled_from(WIDENING + EVERYWHERE), st.randoms(use_true_random=False))
def test_a_neighbourhood_holds_its_centre_and_stays_within_reach(this, random):
    network, every = space()
    centre = [random.choice([0, 1, random.random()]) for _ in every]
    near = Neighbourhood(network.sites, every, centre, this)
    path = near.path({group: random.uniform(*ends) for group, ends in near.bounds.items()})

    assert near.path(dict.fromkeys(near.bounds, 0)) == centre
    assert all(low <= 0 <= high and low < high for low, high in near.bounds.values())
    assert all(
        0 <= new <= 1 and abs(new - old) <= this.reach + 1e-9 for new, old in zip(path, centre, strict=True)
    )


def test_weights_are_tied_by_rule_then_by_stage_then_not_at_all():
    network, every = space()
    sizes = [len(Neighbourhood(network.sites, every, [0] * len(every), this).bounds) for this in WIDENING]
    assert len({knob.rule for knob in every}) == sizes[0] < sizes[2] < sizes[-1] == len(every)


@pytest.mark.parametrize(("algorithm", "is_found"), [(TpeSearch, True), (RandomSearch, False)])
def test_tpe_finds_a_narrow_optimum_that_uniform_draws_miss(algorithm, is_found):
    network, every = space()
    best = torch.tensor([0 if knob.rule == "skip_conv" else 0.3 for knob in every])

    def tally(weights, rows, keep):
        return Tally(len(rows), 0, -len(rows) * float((weights - best).square().mean()))

    objective = SimpleNamespace(network=network, tally=tally, keep_only=lambda batches: None)
    search, spent = algorithm(Task(objective, every, range(24), 2, 0, evaluations=300)), 0
    while spent < 300:
        spent += search.step(spent / 300)
    (found,) = torch.tensor(search.leaders())
    assert ((found - best).square().mean() < best.square().mean() / 3) == is_found
