"""Results in words, shared by the terminal and the report."""

from collections.abc import Container

from spillover.core.errors import some
from spillover.reporting.audits import AuditWords, Verdict, interval
from spillover.store.records import VictimEntry, VictimKey
from spillover.store.results import Results

COLUMNS = ("Victim", "Clean correct", "Fooled", "Success", "95% interval", "Error")
CAVEAT = (
    "Surviving these attacks does not prove that a model is robust. The rates are lower bounds: a stronger "
    "attacker can only do better."
)


def victim_name(victim: VictimKey) -> str:
    return victim["name"] + (f" behind {victim['defense']}" if victim["defense"] else "")


def victim_row(victim: VictimEntry) -> tuple[str, ...]:
    return (
        victim_name(victim) + ("" if victim["black_box"] else f" ({victim['role']}: not black-box)"),
        f"{victim['clean_correct']}/{victim['images']}",
        f"{victim['fooled']}/{victim['clean_correct']}",
        "n/a" if victim["success"] is None else f"{victim['success']:.1%}",
        interval(victim),
        f"{victim['error']:.1%}",
    )


def attack_name(results: Results) -> str:
    if results.audit:
        return f"Audit of {results.audit['model']}"
    record = results.record
    name = record["attack"]["name"] + " (imported)" * ("imported" in record)
    stopped = f" after step {record['stopped_at']}" if record.get("stopped_at") else ""
    surrogates = " and ".join(each["name"] for each in record["surrogates"])
    return name + stopped + (f" on {surrogates}" if surrogates else "")


def budget_kept(results: Results) -> str:
    """The budget never stands alone beside images that break it."""
    if not results.summary.get("over_budget"):
        return results.budget()
    return f"{results.budget()} EXCEEDED, up to {results.budget(results.summary['measured_eps'])}"


def headline(results: Results) -> str:
    attack = results.record["attack"]
    norm = "L-infinity " if attack["budget"]["part"] == "LInf" else ""
    measured = results.summary.get("measured_eps", results.eps)
    spent = f" (the largest change is {results.budget(measured)})" if measured < 0.995 * results.eps else ""
    aim = "targeted" if attack["targeted"] else "untargeted"
    return (
        f"{attack_name(results)}: {len(results.samples)} images, {norm}{budget_kept(results)}{spent}, {aim}"
    )


def cost(results: Results) -> str:
    record, summary = results.record, results.summary
    if summary["seconds_per_image"] is None:
        return f"The largest change is {results.budget(summary['measured_eps'])}. The cost is not known."
    compiled = ", compiled" if any(prepared["plan"]["compiled"] for prepared in record["prepared"]) else ""
    return (
        f"{summary['gradients_per_image']} gradients and {summary['seconds_per_image']:.2f} s per image "
        f"({record['precision']}{compiled}, {record['device']})"
    )


def verdict(results: Results) -> Verdict:
    if results.audit:
        return AuditWords(results, results.audit).verdict()
    if over := results.summary.get("over_budget"):
        return Verdict(
            f"This is no fair result at {results.budget()}: {len(over)} of the images lie outside it.",
            [],
            "fail",
        )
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


def warnings(results: Results) -> list[str]:
    return [each["text"] for each in results.summary.get("warnings", ())]


def notes(results: Results, names: Container[str] | None = None) -> list[str]:
    """With `names`, only those victims are spoken of."""
    victims = [each for each in results.summary["victims"] if names is None or each["name"] in names]
    record, data = results.record, results.record["data"]
    found = [*record["notes"], *data["notes"]]
    if data["labels_from"] is None:
        labeller = "the model's own" if results.audit else "the first surrogate's"
        labeller = "the first victim's" if "imported" in record else labeller
        found.append(
            f"No labels were used, so the images are model-labelled: each takes {labeller} clean prediction."
        )
    if data["skipped"]:
        found.append(f"Skipped as unreadable: {some(data['skipped'], 20)}.")
    if results.audit and not results.summary["victims"][0]["black_box"]:
        role = results.summary["victims"][0]["role"]
        found.append(
            f"The audited model is itself a {role} of the attack, so transfer is no black-box result."
        )
    if results.repeats:
        found.append(
            f"{len(results.repeats)} images are duplicates of others, so each picture is counted once."
        )
    if conflicts := results.summary.get("conflicts"):
        pairs = (" and ".join(results.samples[row].source for row in pair) for pair in conflicts)
        found.append(f"These are identical pictures with different labels: {some(pairs, 10, '; ')}.")
    found += [
        f"{victim_name(victim)} gives every image the same class, so it cannot be told from a broken model."
        for victim in victims
        if len({answer for row in results.rows(victim) for answer in row[-2:]}) == 1
    ]
    return found + [
        f"{victim_name(victim)} gets only {victim['clean_correct']} of {victim['images']} clean "
        "images right, "
        "so its success rate says little. Check its classes and preprocessing."
        for victim in victims
        if victim["clean_correct"] < victim["images"] / 4
    ]
