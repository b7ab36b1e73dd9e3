"""curves.json: survival curves or cumulative incidence. curves.csv has the same points."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from silofit_common.formula.tree import Expr
from silofit_common.migrations.formats import CURVES_FORMAT
from silofit_common.results.estimates import Coefficient, JointTest
from silofit_common.results.record import Record
from silofit_common.results.result import Result

HEADINGS = ("group", "time", "at_risk", "events", "estimate", "conf.low", "conf.high")


class Point(NamedTuple):
    time: float
    at_risk: int  # still followed after this time
    events: int  # since the point before
    estimate: float
    low: float | None  # as in R, survival that has reached 0 has no interval
    high: float | None


class Curve(Record):
    group: str
    cause: str | None = None  # with several causes, the curve is this one's cumulative incidence
    points: list[Point]
    n_risk: list[int | None]  # for each point, R's number at risk, which counts those who leave just then. If exact
    median: tuple[float | None, float | None, float | None] = (None, None, None)  # with its interval
    restricted_means: list[tuple[float, float, float]] = []  # for each of --times: that time, the mean and its error
    withheld: str | None = None  # why it ends before the follow-up does

    def at(self, time: float) -> Point | None:
        return next((each for each in self.points if abs(each.time - time) <= 1e-9 * time), None)


class Curves(Result):
    file_name = "curves.json"
    shown_file = "curves.csv"

    format: int = CURVES_FORMAT
    kind: str = "curves"

    time: str  # its column or expression
    by: str | None = None
    status: Expr  # how it is worked out, with its levels
    censoring: str  # the level of the status that means it
    causes: list[str]
    other_endings: list[str] = []  # the levels that count as censored, though nothing states that they mean it
    curves: list[Curve]
    approximate: str | None = None  # why the curves are, unless they are exact
    ticks: list[float]  # the round times at which a figure gives the numbers at risk
    events: int  # of the curves that are not withheld
    person_time: float
    median_follow_up: float | None = None  # by the reverse Kaplan-Meier method
    log_rank: dict[str, JointTest] = {}  # for each cause, stratified by site
    fine_gray: dict[str, JointTest] = {}  # the same for each cause's cumulative incidence
    why_no_log_rank: str | None = None

    @property
    def are_competing(self) -> bool:
        return len(self.causes) > 1

    def restricted_means(self) -> Iterator[tuple[float, str | None, Coefficient]]:
        """Yield, for each time, each group's mean time without the event, and then how far it lies from the first's.

        Each comes with its time, and with the group that it is compared with.
        """
        for time in sorted({own[0] for curve in self.curves for own in curve.restricted_means}):
            found = {c.group: own[1:] for c in self.curves for own in c.restricted_means if own[0] == time}
            yield from ((time, None, Coefficient.of(group, *own, math.inf)) for group, own in found.items())
            (first, (its_mean, its_error)), *others = found.items()
            for group, (mean, error) in others:
                yield time, first, Coefficient.of(group, mean - its_mean, math.hypot(error, its_error), math.inf)

    @property
    def table(self) -> tuple[list[str], list[list[Any]]]:
        """The headings and the lines of curves.csv."""
        lines = [
            [curve.group, *point, *[curve.cause] * self.are_competing, n_risk]
            for curve in self.curves
            for point, n_risk in zip(curve.points, curve.n_risk, strict=True)
        ]
        return [*HEADINGS, *["cause"] * self.are_competing, "n.risk"], lines
