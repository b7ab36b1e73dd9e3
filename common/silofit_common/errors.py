"""The errors that users see. Each carries the exit status of the command that it ends."""

from typing import Literal

from pydantic import ValidationError


class SilofitError(Exception):
    """A problem with a message that is fit to show as it is."""

    status: Literal[1, 2] = 1

    def __init__(self, message: str = "", *, for_sites: str | None = None, can_pass: bool = False) -> None:
        """Make the error. The sites are told `for_sites` instead, if the message holds what some may not know.

        One that `can_pass`, such as a missing mount, is tried again by a process that keeps serving.
        """
        super().__init__(message)
        self.for_sites = for_sites
        self.can_pass = can_pass


class InputError(SilofitError, ValueError):
    """Bad options or input."""

    status: Literal[1, 2] = 2


class UnreachableError(InputError):
    """A database that is down. Nobody need change anything."""

    status = 1

    def __init__(self, message: str) -> None:
        super().__init__(message, can_pass=True)


class RunError(SilofitError, RuntimeError):
    """A run that started and failed."""


class DivergenceError(RunError):
    """Training moved away from the answer."""

    def __init__(self, evidence: str) -> None:
        super().__init__(
            f"Training diverged: {evidence}. No model was saved. Lower --lr, or leave it on auto with scaled features."
        )


def can_pass(error: BaseException) -> bool:
    return isinstance(error, OSError) or bool(getattr(error, "can_pass", False))


def first_problem(error: ValidationError) -> str:
    """Return one line about the first thing that pydantic objected to."""
    problem = error.errors()[0]
    place = ".".join(str(part) for part in problem["loc"])
    text = problem["msg"].removeprefix("Value error, ")
    return f"{place}: {text}" if place else text
