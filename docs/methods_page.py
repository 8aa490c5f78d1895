"""Writes methods.md from the methods themselves: python docs/methods_page.py"""

from pathlib import Path

import spillover
from spillover.cli.display import show_options

PAGE = Path(__file__).with_name("methods.md")
HEAD = """# Methods

<!-- Made by methods_page.py. -->

Join these with `+` in an [attack spec](running.md#attack-specs). By default a method feeds the MI
step. Gradients are per image, at the defaults. An option without a value is chosen for the model.
See also [how the methods are read](method-notes.md) and [what they achieve](results.md).

| Name | What it does | Options | Gradients | Needs | Paper |
|---|---|---|---|---|---|
"""


def page() -> str:
    rows = [
        (
            f"`{each['name']}`",
            each["summary"],
            ", ".join(f"`{option}`" for option in show_options(each["options"])),
            str(each["gradients"]),
            each["needs"],
            each["paper"],
        )
        for each in spillover.list_methods()
    ]
    return HEAD + "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
