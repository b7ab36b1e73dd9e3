"""Which columns a job uses, from the names and kinds that the sites declare."""

from collections import Counter
from collections.abc import Iterable, Mapping

from silofit_common.console import Say
from silofit_common.design.plan import Cleaning, Selection
from silofit_common.errors import InputError
from silofit_common.job import Job, by_column, recodings
from silofit_common.limits import MAX_TERMS
from silofit_common.names import key, listing, suggestion
from silofit_common.protocol.survey import CATEGORY_KINDS, Columns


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

    def spelling(self, column: str) -> str:
        if key(column) not in self.names:
            raise InputError(f"No site has a column '{column}'.{suggestion(column, self.names.values())}")
        return self.names[key(column)]

    def check_named(self, job: Job) -> None:
        for column in (
            *(job.features or ()),
            *job.categorical,
            *by_column(job.na),
            *by_column(job.reference),
            *recodings(job.recode),
            *job.keep_case,
        ):
            self.spelling(column)
        if job.id_column:
            self.spelling(job.id_column)


def select(job: Job, catalogue: Catalogue, features: Iterable[str] | None, target: str | None, note: Say) -> Selection:
    """With `features` None, take every column that all the sites have."""
    declared = {key(name) for name in job.categorical}
    chosen = (
        _shared_columns(job, catalogue, note) if features is None else [catalogue.spelling(name) for name in features]
    )
    if len(chosen) > MAX_TERMS:
        raise InputError(
            f"The job has {len(chosen):,} features, and the limit is {MAX_TERMS:,}. Choose with --features."
        )
    target = target and catalogue.spelling(target)
    for name in [*chosen, *([target] if target else [])]:
        if lacking := [site for site in catalogue.sites if site not in catalogue.having(name)]:
            raise InputError(f"Column '{name}' is missing at {listing(lacking)}. Rename it there, or leave it out.")
        numeric, text = catalogue.having(name, "number"), catalogue.having(name, "text")
        if name != target:  # for the target, the codes behind value labels count
            text += catalogue.having(name, "labelled")
        if key(name) in declared:
            continue
        if dated := catalogue.having(name, "date"):
            raise InputError(
                f"Column '{name}' holds dates at {listing(dated)}. Turn them into a number, such as days since a start."
            )
        if text and name == target:
            raise InputError(f"The target '{name}' holds text at {listing(text)}. It must be a number.")
        if text and numeric:
            raise InputError(
                f"Column '{name}' holds text at {listing(text)} but numbers at {listing(numeric)}. Code "
                "it the same way "
                "everywhere, with --recode at a client, or list it under --categorical."
            )
    return Selection(
        target=target,
        features=tuple(chosen),
        categorical=tuple(
            name
            for name in chosen
            if key(name) in declared or any(catalogue.having(name, kind) for kind in CATEGORY_KINDS)
        ),
        cleaning=Cleaning.of(job),
        match_ids=job.match_ids,
        missing=job.missing,
        test_fraction=job.test_fraction,
        seed=job.seed,
        id_column=job.id_column if job.joined else None,
    )


def _shared_columns(job: Job, catalogue: Catalogue, note: Say) -> list[str]:
    shared = []
    for column, name in catalogue.names.items():
        if column in (key(job.target), key(job.id_column or "")):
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
