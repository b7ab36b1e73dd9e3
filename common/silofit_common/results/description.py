"""description.json: a study's "Table 1". description.csv has the same lines."""

from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import ValidationError

from silofit_common.errors import InputError, first_problem
from silofit_common.files import read_text, write_atomically
from silofit_common.job import Job
from silofit_common.results.model import ModelFile, Privacy, Record, SiteRecord, versioned

DESCRIPTION_FORMAT = 1
ALL, ROWS_VARIABLE = "all", "(rows)"
OTHER = "(other)"  # the level or the group of rows whose own is too rare to name, or whose group is missing
HEADINGS = ("group", "variable", "level", "statistic", "value")


class Line(NamedTuple):
    group: str
    variable: str
    level: str
    statistic: str
    value: float | None  # None if it is suppressed, or cannot be worked out


class Description(Record):
    format: int = DESCRIPTION_FORMAT
    lines: list[Line]
    labels: dict[str, str] = {}
    grouped: bool = False  # whether some site counts its sorted values in groups, which moves the quartiles
    sites: dict[str, SiteRecord]
    job: dict[str, Any]
    secure: bool
    secure_reason: str | None = None
    exchanges: int = 0
    notes: list[str] = []
    privacy: Privacy | None = None

    @property
    def caveats(self) -> list[str]:
        swamped = self.privacy and any(line.statistic == "sd" and line.value is None for line in self.lines)
        applying = {
            "Quartiles are approximate: sites average neighbouring values to hide each one.": self.grouped,
            f"The group {OTHER} has the rows whose own is missing or rare, and no part in the SMD.": any(
                line.group == OTHER for line in self.lines
            ),
            "Warning: where an SD is left out, the noise is as large as the data. Use fewer groups and columns, "
            "tighter --bounds or a larger --epsilon.": swamped,
        }
        return [text for text, applies in applying.items() if applies]

    def save(self, path: Path) -> None:
        write_atomically(path, (self.model_dump_json(indent=1) + "\n").encode())

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls.model_validate(versioned(read_text(path), str(path), "description", DESCRIPTION_FORMAT))
        except ValidationError as error:
            raise InputError(f"{path} is not a whole silofit description ({first_problem(error)}).") from None


Finding = ModelFile | Description


def rows_of(result: Finding) -> int:
    return result.privacy.rows if result.privacy else sum(site.rows for site in result.sites.values())


def result_file(job: Job) -> str:
    return "description.json" if job.describe else "model.json"


def load_result(folder: Path, job: Job) -> Finding:
    return (Description if job.describe else ModelFile).load(folder / result_file(job))
