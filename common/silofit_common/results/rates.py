"""rates.json: events, time at risk and rates, by group and band. rates.csv has the same lines."""

from typing import Any, NamedTuple

from silofit_common.formula.tree import Expr
from silofit_common.migrations.formats import RATES_FORMAT
from silofit_common.results.result import Result

HEADINGS = ("group", "from", "to", "events", "person_time", "estimate", "conf.low", "conf.high")
OF_A_STANDARD = ("standardised", "standardised.low", "standardised.high")


class Rate(NamedTuple):
    group: str
    start: float | None  # a group's total has none
    end: float | None  # nor has the last band
    events: int
    person_time: float
    estimate: float  # for --per units of time at risk
    low: float
    high: float


class RateTable(Result):
    file_name = "rates.json"
    shown_file = "rates.csv"

    format: int = RATES_FORMAT
    kind: str = "rates"

    time: str  # its column or expression
    by: str | None = None
    event: Expr  # the condition that the events meet
    other_endings: list[str] = []  # the levels that count as censored, though nothing states that they mean it
    rates: list[Rate]
    standardised: dict[str, tuple[float, float, float]] = {}  # by group: the rate and its limits

    @property
    def table(self) -> tuple[list[str], list[list[Any]]]:
        """The headings and the lines of rates.csv. A standardised rate stands on the line of its group's total."""
        if not self.standardised:
            return list(HEADINGS), [list(each) for each in self.rates]
        none = (None,) * len(OF_A_STANDARD)
        lines = [
            [*each, *(self.standardised.get(each.group, none) if each.start is None else none)] for each in self.rates
        ]
        return [*HEADINGS, *OF_A_STANDARD], lines
