"""A run's results in words, shared by the terminal and the report."""

from typing import Any

from spillover.core.errors import some

COLUMNS = ("Victim", "Clean correct", "Fooled", "Success", "95% interval", "Error")


def _name(victim: dict[str, Any]) -> str:
    return victim["name"] + (f" behind {victim['defense']}" if victim["defense"] else "")


def victim_row(victim: dict[str, Any]) -> tuple[str, ...]:
    measured = victim["success"] is not None
    return (
        _name(victim) + ("" if victim["black_box"] else f" ({victim['role']}: not black-box)"),
        f"{victim['clean_correct']}/{victim['images']}",
        f"{victim['fooled']}/{victim['clean_correct']}",
        f"{victim['success']:.1%}" if measured else "n/a",
        f"{victim['success_low']:.1%} to {victim['success_high']:.1%}" if measured else "n/a",
        f"{victim['error']:.1%}",
    )


def headline(record: dict[str, Any]) -> str:
    attack = record["attack"]
    eps = attack["budget"]["eps"]
    budget = f"L-infinity {eps * 255:.3g}/255" if attack["budget"]["part"] == "LInf" else f"L2 {eps:g}"
    surrogates = " and ".join(surrogate["name"] for surrogate in record["surrogates"])
    aim = "targeted" if attack["targeted"] else "untargeted"
    return f"{attack['name']} on {surrogates}: {record['data']['images']} images, {budget}, {aim}"


def cost(record: dict[str, Any], summary: dict[str, Any]) -> str:
    compiled = ", compiled" if any(prepared["plan"]["compiled"] for prepared in record["prepared"]) else ""
    return (
        f"{summary['gradients_per_image']} gradients and {summary['seconds_per_image']:.2f} s per image "
        f"({record['precision']}{compiled}, {record['device']})"
    )


def notes(record: dict[str, Any], summary: dict[str, Any]) -> list[str]:
    data = record["data"]
    found = [*record["notes"], *data["notes"]]
    if data["labels_from"] is None:
        found.append(
            "No labels were used, so the images are model-labelled: "
            "each takes the first surrogate's clean prediction."
        )
    if data["skipped"]:
        found.append(f"Skipped as unreadable: {some(data['skipped'], 20)}.")
    return found + [
        f"{_name(victim)} gets only {victim['clean_correct']} of {victim['images']} clean images right, "
        "so its success rate says little. Check its classes and preprocessing."
        for victim in summary["victims"]
        if victim["clean_correct"] < victim["images"] / 4
    ]
