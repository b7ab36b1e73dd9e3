"""What every kind of result has."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import ValidationError, field_validator
from pydantic_core import to_json

from silofit_common.design.blur import BLURRED
from silofit_common.errors import first_problem
from silofit_common.files import write_atomically
from silofit_common.results.exposure import BalanceTable
from silofit_common.results.provenance import Provenance
from silofit_common.results.record import Record
from silofit_common.results.sections import Privacy
from silofit_common.results.sites import SiteRecord
from silofit_common.spec.options import Options


class Result(Record):
    file_name: ClassVar[str]
    shown_file: ClassVar[str]  # the one that users are pointed to
    # A key that does not apply is left out of the file, but for these.
    always_written: ClassVar[tuple[str, ...]] = ("secure_reason", "notes", "labels")

    format: int
    kind: str
    sites: dict[str, SiteRecord]
    job: dict[str, Any]  # every option of the run
    secure: bool
    secure_reason: str | None = None
    guarded: bool | None = None  # whether every site applied its guards, if that is known
    blurred: bool | None = None  # true if each person counted with a secret weight
    hidden_rows: int | None = None  # the total at the sites that hide theirs, unless that is only a few
    people: int | None = None  # of a time to event, if the sites can tell whose each row is
    exchanges: int = 0
    privacy: Privacy | None = None
    refused: list[str] = []  # the sites that were asked and are not in it, since their policy refused
    balance: BalanceTable | None = None  # of its propensity weights
    provenance: Provenance | None = None  # of a submitted study
    labels: dict[str, str] = {}  # of the columns, from the study or the sites' files
    notes: list[str] = []

    @property
    def options(self) -> Options:
        return Options.model_validate(self.job)

    @property
    def rows(self) -> int:
        if self.privacy:
            return self.privacy.rows
        return sum(site.rows for site in self.sites.values()) + (self.hidden_rows or 0)

    @property
    def lack_of_protection(self) -> str | None:
        """What a report must say at its top."""
        if self.guarded is not False or self.privacy:
            return None
        return (
            "This run applied no disclosure guards, as when `silofit fit` is given no --policy. Its figures may reveal "
            "individuals, and it claims no protection."
        )

    @property
    def approximations(self) -> list[str]:
        """What every table of it must say."""
        return [f"Blurred. {BLURRED}"] * bool(self.blurred)

    def copies_for(self, sites: Iterable[str]) -> dict[str, bytes]:
        """Return the file that each site receives, if sites receive this kind."""
        return {}

    def as_seen_by(self, site: str) -> Self:
        """Return it for a site's report. Of other sites it keeps their counts, and what the study asked for by site."""
        sites = {name: each if name == site else each.only_counts() for name, each in self.sites.items()}
        notes = [note for note in self.notes if not any(f"'{name}'" in note for name in self.sites if name != site)]
        return self.model_copy(update={"sites": sites, "notes": notes})

    def stored(self) -> dict[str, Any]:
        """Return the keys of its file."""
        keys = self.model_dump(mode="json")
        return {
            name: value for name, value in keys.items() if value not in (None, {}, []) or name in self.always_written
        }

    def to_json(self) -> bytes:
        return to_json(self.stored(), indent=1) + b"\n"

    def save(self, path: Path | str) -> None:
        write_atomically(Path(path), self.to_json())

    @field_validator("job")
    @classmethod
    def _check_options(cls, job: dict[str, Any]) -> dict[str, Any]:
        try:
            Options.model_validate(job)
        except ValidationError as error:
            raise ValueError(first_problem(error)) from None
        return job
