"""What every part of a stored result is."""

from typing import NamedTuple

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """A key that this release does not know is refused. Dropping it could change what a model predicts."""

    model_config = ConfigDict(allow_inf_nan=False, extra="forbid", defer_build=True)


class TextTable(NamedTuple):
    headings: list[str]
    lines: list[list[str]]
    caption: str = ""


class Section(Record):
    """A part that only some results have. The terminal and the reports show what it says of itself."""

    def facts(self) -> list[str]:
        """Sentences for under the coefficient table."""
        return []

    def tables(self) -> list[TextTable]:
        return []
