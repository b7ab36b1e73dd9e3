"""What every part of a stored result is."""

from pydantic import BaseModel, ConfigDict

from silofit_common.text_table import TextTable


class Record(BaseModel):
    """A key that this release does not know is refused. Dropping it could change what a model predicts."""

    model_config = ConfigDict(allow_inf_nan=False, extra="forbid", defer_build=True)


class Section(Record):
    """A part that only some results have. The terminal and the reports show what it says of itself."""

    def facts(self) -> list[str]:
        """Return sentences for under the coefficient table."""
        return []

    def tables(self) -> list[TextTable]:
        return []


class Sentences(Section):
    lines: list[str]

    def facts(self) -> list[str]:
        return self.lines
