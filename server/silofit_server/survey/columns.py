"""The names and kinds of columns that the sites declare."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from silofit_common.console import Say
from silofit_common.design.schema import CATEGORY_KINDS, ColumnKind
from silofit_common.design.selection import Public
from silofit_common.errors import InputError
from silofit_common.formula.dates import HOW_TO_USE_DATES
from silofit_common.formula.tree import Expr
from silofit_common.limits import MAX_TERMS
from silofit_common.names import key, listing, suggestion
from silofit_common.spec.analyses import Analysis
from silofit_common.statistics.survey import Columns


def commonest(spellings: Iterable[str]) -> str:
    """Return the spelling that most sites use. In a tie, the one with fewer capitals."""
    counts = Counter(spellings)
    return max(counts, key=lambda text: (counts[text], text))


class Catalogue:
    """Every site's columns, matched regardless of letter case and stray spaces."""

    def __init__(self, declared: Mapping[str, Columns]) -> None:
        self.sites = list(declared)
        self.kinds: dict[str, dict[str, str]] = {}  # column key -> site -> kind
        self.numbers_spelled: dict[str, dict[str, str]] = {}  # column key -> site -> how
        spellings: dict[str, list[str]] = {}
        for site, columns in declared.items():
            for name, how in columns.spellings.items():
                self.numbers_spelled.setdefault(key(name), {})[site] = how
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

    def check_compared(self, condition: Expr | None) -> None:
        """Refuse `ward == east` if east is no column, with the hint that it is likely a value."""
        if condition is None:
            return
        for each in condition.walk():
            if each.op == "==" and all(side.op == "column" for side in each.args) and self.having(each.args[0].text):
                name = each.args[1].text
                self.spelling(name, f' If it is a value, put it in quotes: "{name}".')

    def check_named(self, analysis: Analysis) -> None:
        """Check that some site has each column that the analysis names."""
        self.check_compared(analysis.where)
        for column in (*analysis.named_columns, *analysis.coded_columns):
            self.spelling(column)
        if analysis.id_column and not analysis.joined:
            self.spelling(analysis.id_column)

    def everywhere(self, column: str) -> str:
        """Return the column's spelling, if every site has it."""
        name = self.spelling(column)
        if lacking := [site for site in self.sites if site not in self.kinds[key(name)]]:
            raise InputError(f"Column '{name}' is missing at {listing(lacking)}. Rename it there, or leave it out.")
        return name

    def as_declared(self, public: Public) -> "Catalogue":
        """Return the catalogue of a private job, in which no cell decides a kind: a category is what has --levels."""
        kinds: dict[str, ColumnKind] = {
            name: "text" if column in public.levels else "number" for column, name in self.names.items()
        }
        return Catalogue(
            {
                site: Columns(kinds={n: kind for n, kind in kinds.items() if site in self.kinds[key(n)]})
                for site in self.sites
            }
        )

    def is_category(self, column: str) -> bool:
        holds_codes = "padded" in self.numbers_spelled.get(key(column), {}).values()
        return holds_codes or any(self.having(column, kind) for kind in CATEGORY_KINDS)


def shared_columns(analysis: Analysis, catalogue: Catalogue, reserved: Collection[str], note: Say) -> list[str]:
    """Return what a dot stands for: the usable columns that every site has, but for those with the `reserved` keys."""
    categorical = set(map(key, analysis.categorical))
    shared = []
    for column, name in catalogue.names.items():
        if column in reserved:
            continue
        if lacking := [site for site in catalogue.sites if site not in catalogue.kinds[column]]:
            note(f"Column '{name}' is left out: it is missing at {listing(lacking)}.")
        elif catalogue.having(name, "date") and column not in categorical:
            note(f"Column '{name}' is left out: it holds dates. {HOW_TO_USE_DATES}.")
        elif len(catalogue.having(name, "empty")) == len(catalogue.sites):
            note(f"Column '{name}' is left out: it is empty.")
        else:
            shared.append(name)
    if len(shared) > MAX_TERMS:
        raise InputError(
            f"The sites share {len(shared):,} features, and the limit is {MAX_TERMS:,}. Choose with --features."
        )
    return shared
