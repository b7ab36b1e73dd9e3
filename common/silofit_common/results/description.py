"""description.json: a study's "Table 1". description.csv has the same lines."""

from typing import NamedTuple

from silofit_common.migrations.formats import DESCRIPTION_FORMAT
from silofit_common.results.result import Result

ALL = "all"
ROWS_VARIABLE = "(rows)"
OTHER = "(other)"  # the level or the group of rows whose own is too rare to name, or whose group is missing
HEADINGS = ("group", "variable", "level", "statistic", "value")


class Line(NamedTuple):
    group: str
    variable: str
    level: str
    statistic: str
    value: float | None  # None if it is suppressed, or cannot be worked out


class Description(Result):
    file_name = "description.json"
    shown_file = "description.csv"
    always_written = (*Result.always_written, "lines")

    format: int = DESCRIPTION_FORMAT
    kind: str = "description"
    lines: list[Line]
    grouped: bool = False  # whether some site counts its sorted values in groups, which moves the quartiles

    @property
    def caveats(self) -> list[str]:
        caveats = []
        if self.balance:
            caveats.append("Percentages, means and SDs are weighted. Counts are of people.")
        if self.grouped:
            caveats.append("Quartiles are approximate: sites average neighbouring values to hide each one.")
        if any(line.group == OTHER for line in self.lines):
            caveats.append(f"The group {OTHER} has the rows whose own is missing or rare, and no part in the SMD.")
        if self.privacy and any(line.statistic == "sd" and line.value is None for line in self.lines):
            caveats.append(
                "Warning: where an SD is left out, the noise is as large as the data. Use fewer groups and columns, "
                "tighter --bounds or a larger --epsilon."
            )
        return caveats
