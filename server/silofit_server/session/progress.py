"""What a run shows while it lasts: a live bar on a terminal, and plain lines elsewhere."""

import sys
from typing import Any

from silofit_common.console import printable, say


class Progress:
    """Shows nothing."""

    def say(self, message: str) -> None:
        """Show the user a message."""

    def round(self, done: int, total: int, loss: float, name: str = "loss") -> None:
        """Show that a round has ended."""

    def close(self) -> None:
        """Clear up when the run has ended."""


def round_line(done: int, total: int, loss: float, name: str) -> str | None:
    """Return a line for the first round, the last, and each tenth of the way."""
    if done in (1, total) or done % max(total // 10, 1) == 0:
        return f"round {done}/{total}  {name} {loss:.6g}"
    return None


class Lines(Progress):
    def say(self, message: str) -> None:
        say(message)

    def round(self, done: int, total: int, loss: float, name: str = "loss") -> None:
        if line := round_line(done, total, loss, name):
            say(line)


class Named(Progress):
    """For one of several analyses that run side by side."""

    def __init__(self, progress: Progress, name: str) -> None:
        self._progress = progress
        self._name = name

    def say(self, message: str) -> None:
        self._progress.say(f"{self._name}: {message}")


class Bar(Progress):
    def __init__(self) -> None:
        from rich import progress
        from rich.console import Console

        columns = (
            "round",
            progress.MofNCompleteColumn(),
            progress.BarColumn(),
            "{task.description}",
            progress.TimeRemainingColumn(),
        )
        self._bar = progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
        self._task: Any = None

    def say(self, message: str) -> None:
        self._bar.console.print(printable(message), markup=False, highlight=False, emoji=False, soft_wrap=True)

    def round(self, done: int, total: int, loss: float, name: str = "loss") -> None:
        if self._task is None:
            self._bar.start()
            self._task = self._bar.add_task("", total=total)
        self._bar.update(self._task, completed=done, description=f"{name} {loss:.6g}")

    def close(self) -> None:
        if self._task is not None:
            self._bar.stop()


def on_standard_error() -> Progress:
    return Bar() if sys.stderr.isatty() else Lines()
