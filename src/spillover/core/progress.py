"""How long work reports to whoever is watching. The library itself never prints."""


class Progress:
    """The silent listener; the command line overrides it."""

    def start(self, task: str, total: int | None = None, done: int = 0) -> None:
        """A new task replaces the last. `total` is None where its length is unknown."""

    def advance(self, amount: int = 1, detail: str = "") -> None:
        """Part of the current task is done."""


SILENT = Progress()
