"""A comparison as Markdown, CSV or LaTeX. Names stay text in each."""

import re
from collections.abc import Sequence

from spillover.core.files import as_csv
from spillover.reporting.comparison import COLUMNS, Row

Cells = Sequence[str]
_LATEX = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        **{character: f"{{{character}}}" for character in "[]*`"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "†": r"$^\dagger$",
    }
)
_NOT_IN_LATEX = re.compile("[^ -~À-ÏÑ-Ýß-ïñ-ýÿ]")
_SCORES = ("images", "clean_correct", "fooled", "success", "success_low", "success_high", "error")
_PAIRED = ("paired_images", "difference", "difference_low", "difference_high")


def one_line(text: str) -> str:
    return " ".join("".join(character if character.isprintable() else " " for character in text).split())


def latex_text(text: str) -> str:
    """pdfLaTeX stops at a character that its default fonts lack, so such a one is shown by its number."""
    return _NOT_IN_LATEX.sub(lambda found: f"U+{ord(found[0]):04X}", one_line(text).translate(_LATEX))


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$!@]|:(?=//)|(?<=www)\.|^[#+=-])", r"\\\1", one_line(text))


def markdown_table(columns: Cells, rows: Sequence[Cells]) -> str:
    header, *body = (f"| {' | '.join(map(markdown_text, cells))} |\n" for cells in (columns, *rows))
    return "".join([header, "|---" * len(columns) + "|\n", *body])


def as_markdown(rows: Sequence[Row], notes: Sequence[str]) -> str:
    return "\n".join(
        [
            markdown_table(COLUMNS, [row.cells() for row in rows]),
            *(f"{markdown_text(note)}\n" for note in notes),
        ]
    )


def as_latex(rows: Sequence[Row], notes: Sequence[str]) -> str:
    """A tabular that needs no package."""
    header, *body = (
        " & ".join(map(latex_text, cells)) + r" \\" for cells in (COLUMNS, *(row.cells() for row in rows))
    )
    table = [
        rf"\begin{{tabular}}{{llll{'r' * (len(COLUMNS) - 4)}}}",
        r"\hline",
        header,
        r"\hline",
        *body,
        r"\hline",
    ]
    return "\n".join([*table, r"\end{tabular}", *(f"\n{latex_text(note)}" for note in notes), ""])


def as_spreadsheet(rows: Sequence[Row], notes: Sequence[str]) -> str:
    """Rates are fractions, and the notes are the last column of the first row."""
    header = ("run", "attack", "surrogates", "norm", "eps", "victim", "defense", "black_box", *_SCORES)
    return as_csv(
        (
            *header,
            "gradients_per_image",
            "seconds_per_image",
            *_PAIRED,
            "measured_eps",
            "over_budget",
            "notes",
        ),
        (
            (
                run,
                results.record["attack"]["name"],
                " and ".join(each["name"] for each in results.record["surrogates"]),
                results.record["attack"]["budget"]["part"].lower(),
                results.eps,
                *(victim.get(key) for key in ("name", "defense", "black_box", *_SCORES)),
                *(results.summary.get(key) for key in ("gradients_per_image", "seconds_per_image")),
                *((paired.images, paired.difference, *paired.interval) if paired else [None] * len(_PAIRED)),
                results.summary.get("measured_eps"),
                len(results.summary.get("over_budget", ())),
                "" if number else " ".join(notes),
            )
            for number, (run, results, victim, paired) in enumerate(rows)
        ),
    )
