"""The command that repeats a run or an audit, from its record."""

import shlex
from typing import Any

from spillover.store.results import Results


def command(results: Results) -> str:
    """Data that was in memory is shown as DATA, and models that were Python objects by their names."""
    record, data = results.record, results.record["data"]
    given = record.get("given", {})
    name, options = ("audit", _of_audit(results, given)) if results.audit else _of_run(results)
    options |= {
        "eps": results.budget().removeprefix("L2 ")
        if results.budget() == _exact(results.eps)
        else results.eps,
        "import": shlex.split(given.get("imports") or ""),
        "size": "imported" not in record and "x".join(map(str, data["shape"][1:])),
        "resize": data["resize"] != "squash" and data["resize"],
        "label-base": data["labels_from"] and str(data["label_base"]),
        "ignore-labels": data["labels_from"] is None,
        "skip-bad": bool(data["skipped"]),
        "seed": record["seed"],
        "batch-size": given.get("batch_size"),
        "device": given.get("device"),
        "compile": given.get("compile") == "True",
        "no-compile": given.get("compile") == "False",
        "out": f"{results.name}-again",
    }
    words = ["spillover", name, given.get("adversarial") or given.get("data") or "DATA"]
    for option, values in options.items():
        for value in filter(None, values if isinstance(values, list) else [values]):
            words += [f"--{option}"] if value is True else [f"--{option}", str(value)]
    return shlex.join(words)


def _exact(value: float) -> str:
    levels = round(255 * value, 6)
    return f"{levels:g}/255" if levels == round(levels, 2) else repr(value)


def _of_run(results: Results) -> tuple[str, dict[str, Any]]:
    record, victims = results.record, results.summary["victims"]
    attack = record["attack"]
    shared = {
        "surrogate": [each["name"] for each in record["surrogates"]],
        "attack": "imported" not in record and attack["name"],
        "victim": list(dict.fromkeys(victim["name"] for victim in victims)),
        "defense": list(dict.fromkeys(victim["defense"] for victim in victims)),
        "norm": attack["budget"]["part"] == "L2" and "l2",
        "targeted": attack["targeted"],
    }
    if imported := record.get("imported"):
        given = record["given"]
        return "evaluate", {
            "clean": given["data"],
            **shared,
            "clip": imported["clipped"],
            "limit": given["limit"],
            "subset": any(each["kind"] == "subset" for each in results.summary["warnings"]),
        }
    return "run" if victims else "craft", {
        **shared,
        "steps": attack["steps"],
        "step-size": _exact(attack["step_size"]),
        "at-step": record.get("stopped_at"),
        "limit": len(results.samples) + len(record["data"]["skipped"]),
        "precision": record["requested_precision"] != "auto" and record["requested_precision"],
    }


def _of_audit(results: Results, given: dict[str, Any]) -> dict[str, Any]:
    assert results.audit
    settings, gate = results.record["audit"], results.audit.get("gate", [])
    return {
        "model": settings["model"]["name"],
        **{each["test"].replace("_", "-"): str(each["limit"]) for each in gate if "limit" in each},
        "access": results.audit.get("access", "transfer"),
        "queries": results.audit.get("access", "transfer") != "transfer" and settings["queries"],
        "norm": settings.get("norm") == "l2" and "l2",
        "defense": (settings.get("defense") or [None])[0],
        "baseline": [each.get("baseline") for each in gate],
        "classes": given["classes"],
        "fit": given["fit"],
        "surrogate": [each["name"] for each in settings["surrogate"]],
        **{
            key: settings.get(key)
            for key in ("backbone", "thorough", "attack", "steps", "limit", "targeted", "random")
        },
        "precision": settings["precision"] != "auto" and settings["precision"],
    }
