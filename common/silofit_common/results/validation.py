"""How well a model predicts, pooled and by site. validation.csv has the same lines."""

from typing import NamedTuple

from silofit_common.formula.tree import Expr
from silofit_common.migrations.formats import VALIDATION_FORMAT
from silofit_common.results.record import Record
from silofit_common.results.result import Result

ALL_SITES = "all"
HEADINGS = ("site", "statistic", "estimate", "conf.low", "conf.high")


class Line(NamedTuple):
    site: str
    statistic: str
    estimate: float
    low: float | None = None
    high: float | None = None


class Performance(Record):
    lines: list[Line]
    calibration: list[tuple[float, float, int]] = []  # by tenth of the rows: predicted share, observed share, rows
    # For each threshold of the risk: the net benefit of treating those above it, and that of treating everybody
    decision_curve: list[tuple[float, float, float]] = []
    at: float | None = None  # the time by which the risks of a time to event were judged
    kept_back: list[str] = []  # the sites that have no line of their own

    def pooled_only(self) -> "Performance":
        return self.model_copy(update={"lines": [each for each in self.lines if each.site == ALL_SITES]})


class ValidationResult(Result):
    file_name = "validation.json"
    shown_file = "validation.csv"

    format: int = VALIDATION_FORMAT
    kind: str = "validation"
    target: str
    event: Expr | None = None  # the condition that the events meet
    is_internal: bool  # the model was fitted in this study, with the same filter
    performance: Performance
