import contextlib
import re
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spillover
from spillover import SpilloverError, parts
from spillover.core.spec import parse_spec
from spillover.methods.aliases import ALIASES, bare


def test_options_are_read_as_their_types():
    attack = spillover.attack(
        " AMD( blocks = [0, 4], diversity=1e+1 ) + di(ratio=1.5)+ifgsm", eps="8/255", steps=4
    )
    assert attack.refinements == (parts.DiversifyAttention(blocks=(0, 4), diversity=10),)
    assert attack.transforms == (parts.DiverseInput(ratio=1.5),)
    assert attack.updates == (parts.Normalize(), parts.Steepest())
    assert attack.resolved_step_size == pytest.approx(2 / 255)


@pytest.mark.parametrize(
    "text", ["a+b.json", "my paths/a (1).json", r"C:\paths\a.json", "'a,b).json'", '"it\'s.json"']
)
def test_file_names_pass_through(text):
    assert parse_spec(f"pas(path={text})+mi") == [
        ("pas", {"path": text[1:-1] if text[0] in "'\"" else text}),
        ("mi", {}),
    ]


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("frp", {}, "Did you mean 'fpr'"),
        ("amd(diversty=3)", {}, "Did you mean 'diversity'"),
        ("amd(blocks=3)", {}, "write a list"),
        ("mi(momentum=__import__('os').getpid())", {}, "cannot be"),
        ("mi(momentum=nan)", {}, "between 0 and 2"),
        ("mi+", {}, "Cannot read"),
        ("mi(", {}, "brackets"),
        ("mi+ifgsm", {}, "different values for momentum"),
        ("fpr+amd", {}, "twice"),
        ("mi+mi", {}, "twice"),
        ("noise+di", {}, "combines with nothing"),
        ("ni+vmi", {}, "different values for estimator"),
        ("fia+naa", {}, "different values for loss"),
        ("admix+si", {}, "twice"),
        ("pd+di", {}, "twice"),
        ("bpa+linbp", {}, "both replace"),
        ("fia+bsr", {}, "stay in its place"),
        ("ni(momentum=0)", {}, "needs some"),
        ("fda", {"targeted": True}, "cannot aim"),
        ("pi", {"norm": "l2", "eps": 1}, "needs linf"),
        ("dhf+fgsm", {}, "gate is shut"),
        ("di(on=0)", {}, "edits no model"),
        ("sgm(decay=1)", {}, r"must lie in \[0, 1\)"),
        ("sia(copies=99999999999)", {}, "must lie in"),
        ("sia+bsr+si", {}, "to 2000 here"),
        ("pas", {}, "needs a path file"),
        ("mi+MI-FGSM", {}, "names mi twice"),
        ("tmdi(loss=logits)", {}, "Did you mean 'logit'"),
        ("tmdi+margin", {}, "different values for loss"),
        ("ftm+cfm", {}, "already mixes"),
        ("att+bfa", {}, "feature loss"),
        ("dem+ila", {}, "averages logits"),
        ("dem(ratios=[1.2])", {}, "number of DEM's ratios"),
        ("l2t(samples=2)", {}, "a sample for each"),
        ("mi", {"eps": 16}, r"did you mean 16/255\?"),
        ("mi", {"eps": 0.001}, "at least 1/255"),
        ("mi", {"eps": "1/0"}, "a number or a fraction"),
        ("mi", {"step_size": 2}, r"did you mean 2/255\?"),
        ("mi", {"steps": 0}, "from 1 to"),
        ("mi", {"norm": "l2"}, "no default"),
    ],
)
def test_a_bad_spec_gets_its_reason(spec, options, message):
    with pytest.raises(SpilloverError, match=message):
        spillover.attack(spec, **options)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        *(("MIFGSM", "mi"), ("DI-FGSM+ti_fgsm", "di+ti"), ("BIM", "ifgsm"), ("I-FGSM", "ifgsm")),
        *(("SINIFGSM(copies=3)", "si(copies=3)+ni"), ("vmi-fgsm", "vmi"), ("SSM", "ssa")),
        *(("PNAPatchOut", "pna"), ("pna_patchout", "pna"), ("DeCoWA", "decowa"), ("potrip", "po-trip")),
    ],
)
def test_other_libraries_names_lead_to_the_same_attack(theirs, ours):
    assert replace(spillover.attack(theirs), name=ours) == spillover.attack(ours)


def test_every_alias_is_free_and_leads_to_methods():
    names = {method["name"] for method in spillover.list_methods()}
    assert {name for meaning in ALIASES.values() for name in meaning} <= names
    assert ALIASES.keys().isdisjoint(map(bare, names))


def test_the_order_in_a_spec_does_not_matter():
    first, second = spillover.attack("ti+di+pna+sgm+mi"), spillover.attack("mi+sgm+pna+di+ti")
    assert replace(first, name="") == replace(second, name="")
    assert isinstance(first.transforms[0], parts.PatchOut)


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from([*"+(),=[]'\" -", "mi", "fpr", "blocks", "momentum", "1", "0.5"]), max_size=12)
)
def test_any_text_is_an_attack_or_a_clear_error(pieces):
    with contextlib.suppress(SpilloverError):
        assert isinstance(spillover.attack("".join(pieces)), spillover.Attack)


def test_the_manual_lists_every_alias():
    table = (Path(__file__).parents[1] / "docs/coming-from.md").read_text().partition("| Also accepted")[2]
    rows = [re.findall("`(.*?)`", row) for row in table.splitlines()[2:]]
    assert {name: tuple(row[-1].split("+")) for row in rows for name in row[:-1]} == ALIASES
