"""A description of the pooled rows, overall and by group: the "Table 1" of a paper."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from silofit_common.arrays import Flags, Floats
from silofit_common.design.plan import Plan
from silofit_common.errors import InputError
from silofit_common.job import Job
from silofit_common.limits import MAX_GROUPS
from silofit_common.maths.suppression import hidden_cells
from silofit_common.names import key, listing
from silofit_common.protocol.description import OTHER, QUARTILES, OwnFigures, OwnTally, Tally, TallyBelow
from silofit_common.protocol.request import Request
from silofit_common.protocol.survey import Declare, Hello
from silofit_common.results.description import ALL, ROWS_VARIABLE, Description, Line
from silofit_server.analyses.analysis import Analysis
from silofit_server.analyses.surveyed import declare
from silofit_server.federation.federation import Stage
from silofit_server.federation.totals import Ask
from silofit_server.session.session import Session
from silofit_server.survey.quantiles import quantiles
from silofit_server.survey.survey import site_record
from silofit_server.survey.terms import shared_levels

SMALLEST_CELL = 3  # in the pooled table, whatever the sites' own policies
_FIGURES = ("mean", "sd", "q1", "median", "q3")


@dataclass
class _Table:
    """By group, with all the rows last."""

    groups: list[str | None]  # None is not shown
    cells: Floats
    hidden: Flags
    numbers: Floats  # and then by number: the figures of _FIGURES


@dataclass(frozen=True)
class Describe(Analysis[Description]):
    job: Job

    def asks(self, plan: Plan) -> list[Request]:
        opening = Hello(anchor=self.job.target, secure=self.job.secure != "off"), Declare(selection=plan.selection)
        numbers = [TallyBelow(plan=plan, thresholds=np.zeros(1))] * bool(Tally(plan=plan).numbers)
        return [*opening, Tally(plan=plan), *numbers, *[OwnTally(plan=plan)] * self._by_site]

    @property
    def _by_site(self) -> bool:
        return bool(self.job.by and not self.job.by_column)

    def run(self, session: Session, others: Sequence[Analysis[Any]] = ()) -> Description:
        job, checkpoint = self.job, session.checkpoint
        selection, declared = declare(session, job, [self])
        levels = {name: shared_levels(job, name, declared, ()) for name in selection.categorical}
        if len(levels.get(selection.by or "", ())) > MAX_GROUPS:
            raise InputError(f"--by {selection.by} would make over {MAX_GROUPS} groups.")
        session.federation.stage, request = Stage("the description"), Tally(plan=Plan.unscaled(selection, (), levels))
        table = _pooled(session.federation.ask, request)
        if self._by_site:
            table = _with_sites(session, request, table)
        if table.hidden.any():
            session.note(
                "Some sites suppress small cells. The pooled cell is then suppressed too, with enough others "
                "to hide it."
            )
        _suppress(request, table)
        return Description(
            lines=list(_lines(request, table)),
            labels={name: label for each in declared.values() for name, label in each.labels.items()},
            sites={site: site_record(each) for site, each in declared.items()},
            job=job.model_dump(mode="json"),
            secure=checkpoint.secure_reason is None,
            secure_reason=checkpoint.secure_reason,
        )


def _pooled(ask: Ask, request: Tally) -> _Table:
    first = ask(request)
    counts = first["cells"][:, [request.spans[name].start for name in request.numbers]]
    numbers = np.zeros((*counts.shape, len(_FIGURES)))
    if request.numbers:
        rows = np.maximum(counts, 1)
        totals, squares = ask(request.but(centres=(centres := first["moments"][0] / rows)))["moments"]
        mean, sd = (
            centres + totals / rows,
            np.sqrt(np.maximum(squares - totals**2 / rows, 0.0) / np.maximum(rows - 1, 1)),
        )
        size = np.where(sd > 1e-14 * np.abs(mean), sd, np.abs(mean) + 1).ravel()

        def count_below(edges: Floats) -> Floats:
            return ask(TallyBelow(plan=request.plan, thresholds=edges.reshape(*counts.shape, -1)))["counts"].reshape(
                edges.shape
            )

        bounds = mean.ravel() - 2.3 * size, mean.ravel() + 2.4 * size  # Cantelli's inequality, with room to spare
        found, _ = quantiles(
            count_below,
            rows.ravel(),
            list(QUARTILES),
            bounds,
            lambda _, doubt: doubt.max(axis=1) < 3e-9 * size,
            cuts=64,
        )
        digits = [7 - math.floor(math.log10(each)) for each in size.tolist()]
        rounded = [
            [round(value, places) + 0.0 for value in line] for line, places in zip(found.tolist(), digits, strict=True)
        ]
        numbers = np.dstack([mean, sd, np.reshape(rounded, (*counts.shape, -1))])
    groups = [f"{request.plan.selection.by}={name}" if key(name) == ALL else name for name in request.groups]
    return _Table([*groups, ALL], first["cells"], first["hidden"] > 0, numbers)


def _with_sites(session: Session, request: Tally, pooled: _Table) -> _Table:
    """The sites that keep their figures back make up one group, which is not shown."""
    answers: dict[str, OwnFigures] = session.federation.ask(OwnTally(plan=request.plan)).clear
    shape = pooled.cells.shape[1:]
    own = {
        site: (each.cells, each.hidden > 0, each.numbers.reshape(pooled.numbers.shape[1:]))
        for site, each in answers.items()
        if each.cells is not None
        and each.hidden is not None
        and each.numbers is not None
        and each.cells.shape == each.hidden.shape == shape
    }
    if silent := [f"'{site}'" for site in answers if site not in own]:
        session.note(f"{listing(silent)} shares no figures of its own, and counts only under '{ALL}'.")
    rest = pooled.cells[0] - sum(cells for cells, _, _ in own.values()), np.zeros(shape, bool), pooled.numbers[0]
    cells, hidden, numbers = map(
        np.array, zip(*own.values(), rest, (pooled.cells[0], pooled.hidden[0], pooled.numbers[0]), strict=True)
    )
    return _Table([*(f"site={site}" if key(site) == ALL else site for site in own), None, ALL], cells, hidden, numbers)


def _suppress(request: Tally, table: _Table) -> None:
    """A site's own marks already protect its cells. What is small in the pooled table gets the same care."""
    cells, hidden = table.cells, table.hidden
    small = hidden_cells(cells[:, -1:], SMALLEST_CELL)
    for span in request.spans.values():
        first = small & (np.arange(span.start, span.stop) == span.stop - 1)
        hidden[:, span] |= hidden_cells(cells[:, span], SMALLEST_CELL, first)
    hidden[:, -1:] |= small


def _lines(request: Tally, table: _Table) -> Iterator[Line]:
    cells = np.where(table.hidden, np.nan, table.cells)
    shown = [index for index in (-1, *range(len(cells) - 1)) if table.groups[index] and cells[index, -1] != 0]
    compared = [index for index in shown[1:] if table.groups[index] != OTHER]

    def line(index: int, variable: str, level: str, statistic: str, value: float) -> Line:
        return Line(str(table.groups[index]), variable, level, statistic, float(value) if np.isfinite(value) else None)

    yield from (line(index, ROWS_VARIABLE, "", "n", cells[index, -1]) for index in shown)
    for name, span in request.spans.items():
        counts, levels = cells[:, span], request.levels(name)
        with np.errstate(all="ignore"):
            shares = counts[:, :-1] / counts[:, -1:]
        if not levels:
            figures = np.where(counts > 0, table.numbers[:, request.numbers.index(name)], np.nan)
        for index in shown:
            yield line(index, name, "", "n", counts[index, -1])
            yield line(index, name, "", "missing", cells[index, -1] - counts[index, -1])
            yield from (
                () if levels else (line(index, name, "", *each) for each in zip(_FIGURES, figures[index], strict=True))
            )
            for place, level in enumerate(levels):
                if level != OTHER or counts[-1, place] != 0:
                    yield line(index, name, level, "n", counts[index, place])
                    yield line(index, name, level, "percent", 100 * shares[index, place])
        if pairs := list(combinations(compared, 2)):
            apart = [_shares_apart(*shares[[a, b]]) if levels else _means_apart(*figures[[a, b], :2]) for a, b in pairs]
            yield line(-1, name, "", "smd", float(np.mean(apart)))


def _means_apart(one: Floats, other: Floats) -> float:
    spread = math.sqrt((one[1] ** 2 + other[1] ** 2) / 2)
    return float(abs(one[0] - other[0]) / spread) if spread else math.nan


def _shares_apart(one: Floats, other: Floats) -> float:
    """The standardised difference of Yang and Dalton (2012), as in R's tableone."""
    if np.isnan(gap := one - other).any():
        return math.nan
    spread = (np.diag(one + other) - np.outer(one, one) - np.outer(other, other)) / 2
    solved = np.linalg.lstsq(spread, gap, rcond=1e-12)[0]
    return math.sqrt(max(float(gap @ solved), 0.0)) if np.allclose(spread @ solved, gap, atol=1e-9) else math.nan
