"""Which export of each site a submitted study's result came from, and when it ran."""

from collections.abc import Mapping

from pydantic import Field

from silofit_common.names import joined_by_and
from silofit_common.results.record import Record


class Export(Record):
    """A site's table as it was at one time."""

    mark: str = Field(pattern="^[0-9a-f]{12}$")  # a keyed hash, which changes with any cell
    saved: str = Field(default="", pattern="^[-0-9 :UTC]{0,20}$")  # when its file was, if it is one

    def __str__(self) -> str:
        return f"export {self.mark}" + f", saved {self.saved}" * bool(self.saved)


class Provenance(Record):
    ran: str
    exports: dict[str, Export]

    def in_words(self) -> str:
        tables = joined_by_and(f"{site} ({export})" for site, export in self.exports.items())
        return f"on {self.ran}, on the tables of {tables}"


def provenance_in_words(analyses: Mapping[str, Provenance | None]) -> list[str]:
    """Return a sentence for each time at which some of these analyses ran."""
    names: dict[str, list[str]] = {}
    for name, each in analyses.items():
        if each:
            names.setdefault(each.in_words(), []).append(f"'{name}'")
    if len(names) == 1 and all(analyses.values()):
        return [f"It ran {words}." for words in names]
    return [f"{joined_by_and(own)} ran {words}." for words, own in names.items()]
