"""curves.json: survival curves or cumulative incidence. curves.csv has the same points."""

from typing import Any, NamedTuple

from silofit_common.migrations.formats import CURVES_FORMAT
from silofit_common.results.estimates import JointTest
from silofit_common.results.record import Record
from silofit_common.results.result import Result

HEADINGS = ("group", "time", "at_risk", "events", "estimate", "conf.low", "conf.high")


class Point(NamedTuple):
    time: float
    at_risk: int  # still followed after this time
    events: int  # since the point before
    estimate: float
    low: float
    high: float


class Curve(Record):
    group: str
    cause: str | None = None  # with several causes, the curve is this one's cumulative incidence
    points: list[Point]
    median: tuple[float | None, float | None, float | None] = (None, None, None)  # with its interval

    def at(self, time: float) -> Point | None:
        return next((each for each in self.points if abs(each.time - time) <= 1e-9 * time), None)


class Curves(Result):
    file_name = "curves.json"
    shown_file = "curves.csv"

    format: int = CURVES_FORMAT
    kind: str = "curves"

    time: str  # its column or expression
    by: str | None = None
    censoring: str  # the level of the status that means it
    causes: list[str]
    curves: list[Curve]
    ticks: list[float]  # the round times at which a figure gives the numbers at risk
    events: int
    person_time: float
    median_follow_up: float | None = None  # by the reverse Kaplan-Meier method
    log_rank: dict[str, JointTest] = {}  # for each cause, stratified by site

    @property
    def are_competing(self) -> bool:
        return len(self.causes) > 1

    @property
    def table(self) -> tuple[list[str], list[list[Any]]]:
        """The headings and the lines of curves.csv."""
        headings = [*HEADINGS, *["cause"] * self.are_competing]
        lines = ([curve.group, *point, curve.cause] for curve in self.curves for point in curve.points)
        return headings, [line[: len(headings)] for line in lines]
