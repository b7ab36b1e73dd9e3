"""What a result records of each site: its rows, and how well the model predicts them.

Errors travel as sums, because an average of the sites' RMSE or R² is not the pooled one.
"""

import math

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.names import counted, listing
from silofit_common.results.record import Record

HIDDEN = "suppressed"


class Metrics(Record):
    rows: int
    rmse: float
    mae: float | None = None
    r2: float | None = None


class SiteRecord(Record):
    rows: int
    dropped: int
    held_out: int = 0
    rounds: int = 0
    missing: dict[str, int] = {}
    filled: dict[str, int] = {}  # cells that got the pooled mean
    unmatched: int = 0  # of the dropped rows, those whose ids another party lacks
    excluded: int = 0  # by the filter. These are not among the dropped rows
    undefined: dict[str, int] = {}  # of the dropped rows, those in which an expression has no value
    least: int = 0  # a count under this is given as 0
    withdrawn: bool = False  # its counts are all given as 0, since with the totals they would show another site's
    hides_rows: bool | None = None  # true if its rows are given as 0 too: a filter keeps few people here, or elsewhere
    # The counts that the site kept back: "excluded", "missing NAME" or "undefined NAME". `dropped` is then a lower
    # bound.
    suppressed: list[str] = []
    metrics: Metrics | None = None
    test_metrics: Metrics | None = None
    means: dict[str, float] | None = None

    @property
    def may_have_rows(self) -> bool:
        return bool(self.rows or self.hides_rows)

    @property
    def rows_in_words(self) -> str:
        return HIDDEN if self.hides_rows else f"{self.rows:,}"

    def without_rows(self) -> "SiteRecord":
        return SiteRecord(rows=0, dropped=0, least=self.least, withdrawn=True, hides_rows=True)

    def only_counts(self) -> "SiteRecord":
        counts = {"rows", "dropped", "held_out", "rounds", "unmatched", "excluded", "least", "hides_rows"}
        return SiteRecord(**self.model_dump(include=counts))

    def fills(self, site: str, imputed: bool = False) -> str | None:
        cells = listing((f"{name} {count:,}" for name, count in self.filled.items()), 50)
        how = "imputed" if imputed else "filled with the pooled mean"
        return f"Site '{site}' has missing cells {how}: {cells}." if cells else None

    def losses(self, site: str) -> str | None:
        """Return a sentence on the rows that the site dropped, and why."""
        parts = []
        for cause, counts in (("missing", self.missing), ("undefined", self.undefined)):
            names = [f"{name} {count:,}" for name, count in sorted(counts.items(), key=lambda item: -item[1])]
            names += [f"{each.partition(' ')[2]} <{self.least}" for each in self.suppressed if each.startswith(cause)]
            if names:
                parts.append(f"{cause}: {listing(names)}")
        causes = "; ".join(parts)
        if not self.may_have_rows:
            return f"Site '{site}' has no usable row and takes no part ({causes or 'the filter keeps none'})."
        if not causes and not self.dropped:
            return None
        total = counted(self.rows + self.held_out + self.dropped, "row")
        amount = f"{self.dropped:,} of {total}"
        if self.least > 1:
            amount = f"about {self.dropped:,} of about {total}"
            causes = "; ".join([*parts, f"a cause with under {self.least} rows is not counted"])
        if self.suppressed:
            amount = "rows"
        return f"Site '{site}' drops {amount} ({causes})."


ERROR_SUMS = 5


def error_sums(residuals: Floats, target: Floats, counts: Floats) -> Floats:
    """Return the count, Σr², Σ|r|, Σy and Σy². The target should be centred on its pooled mean."""
    return np.array([counts.sum(), *(counts @ each for each in (residuals**2, np.abs(residuals), target, target**2))])


def metrics_from(sums: Floats) -> Metrics | None:
    rows, squares, sizes, total, total_squares = sums.tolist()
    if rows < 0.5:
        return None
    spread = total_squares - total * total / rows
    r2 = 1 - squares / spread if spread > 1e-14 * total_squares else None
    return Metrics(rows=round(rows), rmse=math.sqrt(max(squares, 0.0) / rows), mae=sizes / rows, r2=r2)
