"""An audit in words that a reviewer can sign."""

from typing import NamedTuple

from spillover.core.errors import some
from spillover.store.records import LEVELS, Audit, Rate, TrialResult, VictimEntry
from spillover.store.results import Results

_TONES = {"fail": "The gate failed.", "undecided": "The gate did not pass.", "pass": "The gate passed."}
_WHO = {
    "transfer": "Someone without this model",
    "queries": "Someone who can query this model",
    "weights": "Someone with this model's weights",
}
# A class of fewer images may always fall by chance.
_LEAST_IN_A_CLASS = 3


class Verdict(NamedTuple):
    """`tone` is the gate's outcome, or empty where there is no gate."""

    headline: str
    details: list[str]
    tone: str = ""


def interval(score: VictimEntry | Rate) -> str:
    return "n/a" if score["success"] is None else f"{score['success_low']:.1%} to {score['success_high']:.1%}"


class AuditWords:
    def __init__(self, results: Results, audit: Audit) -> None:
        self.results, self.audit, self.score = results, audit, results.summary["victims"][0]
        self.access, self.last = audit.get("access", "transfer"), audit["budgets"][-1]
        self.is_targeted = results.record["attack"]["targeted"]
        self.is_linf = results.record["attack"]["budget"]["part"] == "LInf"

    def verdict(self) -> Verdict:
        first, last, gate, budget = (
            self.audit["budgets"][0],
            self.last,
            self.audit.get("gate", []),
            self.results.budget,
        )
        bound = (
            f"no pixel changed by more than {budget()}" if self.is_linf else f"changes of at most {budget()}"
        )
        details = [
            f"That is {last['fooled']} of {self.score['clean_correct']}, with {bound}. The true rate is "
            f"likely {interval(last)}. Random noise of that size fools it on {last['noise']['success']:.0%}."
        ]
        if (robust := last.get("robust_accuracy")) is not None:
            details.append(
                f"Its accuracy falls from {self.audit['clean_accuracy']:.1%} to {robust:.1%} under attack."
            )
        if first is not last and first["fooled"]:
            details.append(f"At {budget(first['eps'])}, {first['success']:.0%} already fool it.")
        if falling := self.falling_classes():
            details.append(f"Every image of these classes falls: {some(falling, 8)}.")
        if last["fooled"] == last["noise"]["fooled"] and self.access == "transfer":
            details.append(
                "No attack beat the noise: the model resists them, or the surrogates are too unlike it."
            )
        tone = next((tone for tone in _TONES if any(each["outcome"] == tone for each in gate)), "")
        who = _WHO[{"victim": self.access, "surrogate": "weights"}.get(self.score["role"], self.access)]
        who = (
            "An attack tuned on this model"
            if (self.score["role"], self.access) == ("validator", "transfer")
            else who
        )
        into = " into a chosen class" if self.is_targeted else ""
        text = f"{who} can fool it{into} on {last['success']:.0%} of the images that it gets right."
        return Verdict(
            f"{_TONES.get(tone, '')} {text}".strip(), details + [each["text"] for each in gate], tone
        )

    def falling_classes(self) -> list[str]:
        """Where nearly everything falls, no class stands out."""
        return [
            f"{self.results.class_name(each['label'])} ({each['fooled']} of {each['clean_correct']})"
            for each in self.audit.get("classes", ())
            if each["fooled"] == each["clean_correct"] >= _LEAST_IN_A_CLASS and self.last["success"] < 0.9
        ]

    def table(self) -> tuple[list[str], list[list[str]]]:
        """Each weaker level has a column."""
        weaker, has_accuracy = (
            LEVELS[: LEVELS.index(self.access)],
            self.last.get("robust_accuracy") is not None,
        )
        columns = ["Budget", "Fooled", "Success", "95% interval", *["Robust accuracy"] * has_accuracy]
        return [*columns, *(f"By {level}" for level in reversed(weaker)), "Random noise"], [
            [
                self.results.budget(row["eps"]),
                f"{row['fooled']}/{self.score['clean_correct']}",
                f"{row['success']:.1%}",
                interval(row),
                *([f"{row['robust_accuracy']:.1%}"] if has_accuracy else []),
                *(f"{row['by_access'][level]['success']:.1%}" for level in reversed(weaker)),
                f"{row['noise']['success']:.1%}",
            ]
            for row in self.audit["budgets"]
        ]

    def facts(self) -> dict[str, str]:
        record, (_, *sides) = self.results.record, self.results.record["data"]["shape"]
        return {
            "Model": self.score["name"]
            + (f" behind {self.score['defense']}" if self.score["defense"] else ""),
            "Its hash": self.score["weights_hash"],
            "Images": f"{len(self.results.samples)}, at {'x'.join(map(str, sides))}",
            "Date": record.get("date", "not recorded"),
            "Version": f"spillover {record['versions']['spillover']}",
        }

    def attackers(self) -> list[tuple[str, str]]:
        return [(trial["name"], self._plainly(trial)) for trial in self.audit["trials"]]

    def _plainly(self, trial: TrialResult) -> str:
        if trial.get("access") == "weights":
            return "Has the model, and follows its gradients, longest on the images closest to falling."
        if trial.get("access") == "queries":
            return (
                "Sends images to the model, and keeps what its answers favour. It takes what transfer left."
            )
        if trial["attack"] == "noise":
            return "No attacker: random changes of the same size, as a control."
        return "Makes its images on the model named here, and tries each one once."

    def not_tested(self) -> list[str]:
        stronger = {
            "queries": "An attacker who can query the model.",
            "weights": "An attacker who has its weights.",
        }
        return [
            *(stronger[level] for level in LEVELS[LEVELS.index(self.access) + 1 :]),
            "Pushing an image into any wrong class, which is easier."
            if self.is_targeted
            else "Aiming at a chosen class.",
            f"Changes beyond {self.results.budget()}, and other kinds: patches, rotations, printed objects.",
            "Images unlike these, poisoned training data, and attacks built by hand for this model.",
        ]

    def next_steps(self) -> list[str]:
        kinds = {each["kind"] for each in self.audit.get("warnings", ())}
        is_easy = self.last["success"] > 0.2
        steps = [
            ("masked-gradients" in kinds, "Audit the model without the step that hides its gradients."),
            (
                kinds & {"no-labels", "weak-surrogates"},
                "Give labelled images, enough to fit surrogates on too.",
            ),
            ("not-captured" in kinds, "Use a surrogate that can be captured."),
            (
                self.access != "weights",
                "Audit a form of the model whose weights can be read, with that access.",
            ),
            (self.falling_classes(), "Look at the classes that always fall before trusting the mean."),
            (is_easy, "Train on adversarial examples at this budget, then audit again."),
            (not kinds, "Keep this folder as the baseline for the next version of the model."),
        ]
        return [step for applies, step in steps if applies]
