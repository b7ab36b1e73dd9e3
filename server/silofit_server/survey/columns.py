"""The names and kinds of columns that the sites declare."""

from collections import Counter
from collections.abc import Iterable, Mapping

from silofit_common.console import Say
from silofit_common.errors import InputError
from silofit_common.job import Job, by_column, recodings
from silofit_common.names import key, listing, suggestion
from silofit_common.protocol.survey import CATEGORY_KINDS, ColumnKind, Columns


def commonest(spellings: Iterable[str]) -> str:
    """The spelling that most sites use. In a tie, the one with fewer capitals."""
    counts = Counter(spellings)
    return max(counts, key=lambda text: (counts[text], text))


class Catalogue:
    """Every site's columns, matched regardless of letter case and stray spaces."""

    def __init__(self, declared: Mapping[str, Columns]) -> None:
        self.sites = list(declared)
        self.kinds: dict[str, dict[str, str]] = {}  # column key -> site -> kind
        spellings: dict[str, list[str]] = {}
        for site, columns in declared.items():
            for name, kind in columns.kinds.items():
                self.kinds.setdefault(key(name), {})[site] = kind
                spellings.setdefault(key(name), []).append(name)
        self.names = {column: commonest(each) for column, each in spellings.items()}

    def having(self, column: str, kind: str | None = None) -> list[str]:
        return [site for site, found in self.kinds.get(key(column), {}).items() if kind in (None, found)]

    def spelling(self, column: str, hint: str = "") -> str:
        if key(column) not in self.names:
            raise InputError(f"No site has a column '{column}'.{suggestion(column, self.names.values())}{hint}")
        return self.names[key(column)]

    def check_compared(self, job: Job) -> None:
        """In `ward == east`, a name that is no column is likely a value."""
        for each in job.condition.walk() if job.condition else ():
            if each.op == "==" and all(side.op == "column" for side in each.args) and self.having(each.args[0].text):
                self.spelling(name := each.args[1].text, f' If it is a value, put it in quotes: "{name}".')

    def check_named(self, job: Job) -> None:
        self.check_compared(job)
        for column in (
            *(name for name in job.named_columns if name not in job.outcome_columns),
            *job.categorical,
            *by_column(job.na),
            *by_column(job.reference),
            *recodings(job.recode),
            *job.keep_case,
            *by_column(job.bounds),
            *by_column(job.levels),
        ):
            self.spelling(column)
        for party in by_column(job.party_id).keys() - set(map(key, self.sites)) if len(self.sites) > 1 else ():
            raise InputError(f"--party-id names '{party}', and the parties are {listing(self.sites)}.")
        if job.id_column and not job.party_id:
            self.spelling(job.id_column)

    def everywhere(self, column: str) -> str:
        """Its spelling, if every site has it."""
        name = self.spelling(column)
        if lacking := [site for site in self.sites if site not in self.having(name)]:
            raise InputError(f"Column '{name}' is missing at {listing(lacking)}. Rename it there, or leave it out.")
        return name

    def as_declared(self, job: Job) -> "Catalogue":
        """In a private job no cell decides a column's kind: it is a category if it has --levels."""
        kinds: dict[str, ColumnKind] = {
            name: "text" if column in job.declared_levels else "number" for column, name in self.names.items()
        }
        return Catalogue(
            {
                site: Columns(kinds={n: kind for n, kind in kinds.items() if site in self.having(n)})
                for site in self.sites
            }
        )

    def is_category(self, column: str) -> bool:
        return any(self.having(column, kind) for kind in CATEGORY_KINDS)


def reserved_columns(job: Job) -> set[str]:
    """The keys of those that are no feature by default."""
    ids = (name for names in by_column(job.party_id).values() for name in names)
    return {key(name or "") for name in (*job.outcome_columns, job.id_column, job.weights, job.cluster_column, *ids)}


def shared_columns(job: Job, catalogue: Catalogue, note: Say) -> list[str]:
    shared = []
    for column, name in catalogue.names.items():
        if column in reserved_columns(job):
            continue
        if lacking := [site for site in catalogue.sites if site not in catalogue.kinds[column]]:
            note(f"Column '{name}' is left out: it is missing at {listing(lacking)}.")
        elif catalogue.having(name, "date") and column not in map(key, job.categorical):
            note(f"Column '{name}' is left out: it holds dates. To use it, turn them into a number.")
        elif len(catalogue.having(name, "empty")) == len(catalogue.sites):
            note(f"Column '{name}' is left out: it is empty.")
        else:
            shared.append(name)
    return shared
