"""Results in words, shared by the terminal and the report."""

from typing import NamedTuple

from spillover.core.errors import some
from spillover.store.records import Rate, VictimEntry
from spillover.store.results import Results

COLUMNS = ("Victim", "Clean correct", "Fooled", "Success", "95% interval", "Error")
BUDGET_COLUMNS = ("Budget", "Fooled", "Success", "95% interval", "Random noise")
CAVEAT = (
    "Surviving transfer attacks does not prove that a model is robust. These rates are lower bounds: an "
    "attacker who has the model, or can query it often, will do better."
)
_TONES = {"fail": "The gate failed.", "undecided": "The gate did not pass.", "pass": "The gate passed."}


class Verdict(NamedTuple):
    """`tone` is the gate's outcome, or empty where there is no gate."""

    headline: str
    details: list[str]
    tone: str = ""


def victim_name(victim: VictimEntry) -> str:
    return victim["name"] + (f" behind {victim['defense']}" if victim["defense"] else "")


def interval(score: VictimEntry | Rate) -> str:
    return "n/a" if score["success"] is None else f"{score['success_low']:.1%} to {score['success_high']:.1%}"


def victim_row(victim: VictimEntry) -> tuple[str, ...]:
    return (
        victim_name(victim) + ("" if victim["black_box"] else f" ({victim['role']}: not black-box)"),
        f"{victim['clean_correct']}/{victim['images']}",
        f"{victim['fooled']}/{victim['clean_correct']}",
        "n/a" if victim["success"] is None else f"{victim['success']:.1%}",
        interval(victim),
        f"{victim['error']:.1%}",
    )


def budget_rows(results: Results) -> list[tuple[str, ...]]:
    correct = results.summary["victims"][0]["clean_correct"] if results.audit else 0
    return [
        (
            results.budget(row["eps"]),
            f"{row['fooled']}/{correct}",
            f"{row['success']:.1%}",
            interval(row),
            f"{row['noise']['success']:.1%}",
        )
        for row in (results.audit["budgets"] if results.audit else ())
    ]


def attack_name(results: Results) -> str:
    if results.audit:
        return f"Audit of {results.audit['model']}"
    record = results.record
    return f"{record['attack']['name']} on {' and '.join(each['name'] for each in record['surrogates'])}"


def headline(results: Results) -> str:
    attack = results.record["attack"]
    norm = "L-infinity " if attack["budget"]["part"] == "LInf" else ""
    aim = "targeted" if attack["targeted"] else "untargeted"
    return f"{attack_name(results)}: {len(results.samples)} images, {norm}{results.budget()}, {aim}"


def cost(results: Results) -> str:
    record, summary = results.record, results.summary
    compiled = ", compiled" if any(prepared["plan"]["compiled"] for prepared in record["prepared"]) else ""
    return (
        f"{summary['gradients_per_image']} gradients and {summary['seconds_per_image']:.2f} s per image "
        f"({record['precision']}{compiled}, {record['device']})"
    )


def verdict(results: Results) -> Verdict:
    if results.audit:
        return _of_audit(results)
    scored = [victim for victim in results.summary["victims"] if victim["success"] is not None]
    scored = sorted([each for each in scored if each["black_box"]] or scored, key=_success)
    if not scored:
        return Verdict(
            "No victim has been fooled or spared yet.",
            ["Score one that gets some clean images right, with spillover evaluate."],
        )
    into = " into the target class" if results.record["attack"]["targeted"] else ""
    least, most = scored[0], scored[-1]
    if len(scored) == 1:
        text = (
            f"{victim_name(most)} was fooled{into} on {most['success']:.0%} of the images that it gets right."
        )
        return Verdict(
            text,
            [
                f"That is {most['fooled']} of {most['clean_correct']}; the true rate is likely "
                f"{interval(most)}."
            ],
        )
    plain = [_success(each) for each in scored if not each["defense"]] or [_success(most)]
    mean, who = sum(plain) / len(plain), "undefended victims" if len(plain) < len(scored) else "victims"
    return Verdict(
        f"On average, the {who} were fooled{into} on {mean:.0%} of the images that they get right.",
        [
            f"{word}: {victim_name(each)}, at {each['success']:.0%}."
            for word, each in (("Most", most), ("Least", least))
        ],
    )


def _success(victim: VictimEntry) -> float:
    return victim["success"] or 0


def _of_audit(results: Results) -> Verdict:
    assert results.audit
    first, last = results.audit["budgets"][0], results.audit["budgets"][-1]
    findings, correct = results.audit.get("gate", []), results.summary["victims"][0]["clean_correct"]
    details = [
        f"That is {last['fooled']} of {correct}, with no pixel changed by more than "
        f"{results.budget()}. The true "
        f"rate is likely {interval(last)}. Random noise of that size fools it on "
        f"{last['noise']['success']:.0%}."
    ]
    if first is not last and first["fooled"]:
        details.append(
            f"At {results.budget(first['eps'])}, which is hard to see, {first['success']:.0%} "
            "already fool it."
        )
    if last["fooled"] == last["noise"]["fooled"]:
        details.append(
            "No attack beat the noise: the model resists them, or the surrogates are too unlike it."
        )
    tone = next((tone for tone in _TONES if any(each["outcome"] == tone for each in findings)), "")
    text = (
        f"Someone without this model can fool it on {last['success']:.0%} of the images that it gets right."
    )
    return Verdict(
        f"{_TONES.get(tone, '')} {text}".strip(), details + [each["text"] for each in findings], tone
    )


def warnings(results: Results) -> list[str]:
    return [each["text"] for each in results.summary.get("warnings", ())]


def notes(results: Results) -> list[str]:
    record, data = results.record, results.record["data"]
    found = [*record["notes"], *data["notes"]]
    if data["labels_from"] is None:
        labeller = "the model's own" if results.audit else "the first surrogate's"
        found.append(
            f"No labels were used, so the images are model-labelled: each takes {labeller} clean prediction."
        )
    if data["skipped"]:
        found.append(f"Skipped as unreadable: {some(data['skipped'], 20)}.")
    if results.audit and not results.summary["victims"][0]["black_box"]:
        found.append("One surrogate is the audited model itself, so this is not a black-box result.")
    return found + [
        f"{victim_name(victim)} gets only {victim['clean_correct']} of {victim['images']} clean "
        "images right, "
        "so its success rate says little. Check its classes and preprocessing."
        for victim in results.summary["victims"]
        if victim["clean_correct"] < victim["images"] / 4
    ]
