"""A description of the pooled rows, overall and by group: the "Table 1" of a paper."""

import math
from dataclasses import dataclass

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.console import Say
from silofit_common.design.outcome import is_binary
from silofit_common.design.plan import Plan
from silofit_common.design.selection import Selection
from silofit_common.errors import InputError
from silofit_common.limits import MAX_GROUPS, SMALLEST_CELL
from silofit_common.maths.suppression import hidden_cells
from silofit_common.names import key, listing
from silofit_common.results.description import ALL, Description
from silofit_common.spec.analyses import Describe
from silofit_common.statistics.description import QUARTILES, OwnFigures, OwnTally, Tally, TallyBelow, WeightedTally
from silofit_common.statistics.request import Request
from silofit_server.analyses.procedure import Procedure
from silofit_server.analyses.surveyed import declare, opening_requests
from silofit_server.federation.federation import Stage
from silofit_server.federation.totals import Ask, Total
from silofit_server.inference.describing import FIGURES, Figures, table_lines
from silofit_server.session.session import Session
from silofit_server.survey.columns import Catalogue
from silofit_server.survey.levels import shared_levels
from silofit_server.survey.moments import quantiles, rounded, usual_size
from silofit_server.survey.selection import select_description
from silofit_server.survey.survey import site_record


@dataclass(frozen=True)
class DescribeRows(Procedure[Description]):
    analysis: Describe

    def select(self, catalogue: Catalogue, note: Say) -> Selection:
        return select_description(self.analysis, catalogue)

    def asks(self, plan: Plan) -> list[Request]:
        tally = Tally(plan=plan)
        requests = [*opening_requests(self.analysis, plan), tally]
        if self.analysis.propensity:
            requests.append(WeightedTally(plan=plan))
        elif tally.numbers:
            requests.append(TallyBelow(plan=plan, thresholds=np.zeros(1)))
        if self.analysis.by_site:
            requests.append(OwnTally(plan=plan))
        return requests

    def run(self, session: Session) -> Description:
        selection, declared = declare(session, self)
        levels = {name: shared_levels(self.analysis, name, declared, ()) for name in selection.categorical}
        if len(levels.get(selection.by or "", ())) > MAX_GROUPS:
            raise InputError(f"--by {selection.by} would make over {MAX_GROUPS} groups.")
        session.federation.stage = Stage("the description")
        request = Tally(plan=Plan.unscaled(selection, (), levels))
        first = session.federation.ask(request)
        table = (_weighted if self.analysis.propensity else _pooled)(session.federation.ask, request, first)
        if self.analysis.by_site:
            table = _with_sites(session, request, table)
        table.cells = _whole_numbers(table.cells, request)
        if table.hidden.any():
            session.note(
                "Cells with too few people are suppressed, with enough others to hide them. "
                "A site's small cell is shown only under masks, and if at least two other sites have people in it."
            )
        _suppress(request, table, session.note)
        return Description(
            lines=list(table_lines(request, table)),
            labels={name: label for each in declared.values() for name, label in each.labels.items()},
            grouped=bool(request.numbers and first["grouping"].any() and not self.analysis.propensity),
            sites={site: site_record(each) for site, each in declared.items()},
            **session.facts,
        )


def _pooled(ask: Ask, request: Tally, first: Total) -> Figures:
    counts = first["cells"][:, [request.spans[name].start for name in request.numbers]]
    numbers = np.zeros((*counts.shape, len(FIGURES)))
    if request.numbers:
        rows = np.maximum(counts, 1)
        totals, squares = ask(request.but(centres=(centres := first["moments"][0] / rows)))["moments"]
        mean = centres + totals / rows
        sd = np.sqrt(np.maximum(squares - totals**2 / rows, 0.0) / np.maximum(rows - 1, 1))
        size = np.where(sd > 1e-14 * np.abs(mean), sd, np.abs(mean) + 1).ravel()

        def count_below(edges: Floats) -> Floats:
            return ask(TallyBelow(plan=request.plan, thresholds=edges.reshape(*counts.shape, -1)))["counts"].reshape(
                edges.shape
            )

        bounds = mean.ravel() - 2.3 * size, mean.ravel() + 2.4 * size  # Cantelli's inequality, with room to spare
        found, doubt = quantiles(
            count_below,
            rows.ravel().round(),
            list(QUARTILES),
            bounds,
            lambda found, doubt: doubt.max(axis=1) < 3e-9 * usual_size(found, doubt, size),
            cuts=64,
        )
        quartiles = rounded(found, usual_size(found, doubt, size), digits=7)
        numbers = np.dstack([mean, sd, np.reshape(quartiles, (*counts.shape, -1))])
    return Figures(_groups(request), first["cells"], first["hidden"] > 0, numbers)


def _whole_numbers(cells: Floats, request: Tally) -> Floats:
    """Round blurred counts, in such a way that the levels of a category still add up to its total."""
    rounded = cells.round()
    for name, span in request.spans.items():
        if request.levels(name):
            so_far = np.cumsum(cells[:, span][:, :-1], axis=1).round()
            rounded[:, span.start : span.stop - 1] = np.diff(so_far, prepend=0.0)
    return rounded


def _groups(request: Tally) -> list[str | None]:
    return [*(f"{request.plan.selection.by}={name}" if key(name) == ALL else name for name in request.groups), ALL]


def _weighted(ask: Ask, request: Tally, first: Total) -> Figures:
    """Return shares, means and sds under the weights. The counts stay those of people, and there are no quartiles."""
    places = [request.spans[name].start for name in request.numbers]
    centres = first["moments"][0] / np.maximum(first["cells"][:, places], 1)
    total = ask(WeightedTally(plan=request.plan, centres=centres))
    weights, squared_weights = (total[name][:, places] for name in ("cells", "squared_weights"))
    totals, squares = total["moments"]
    numbers = np.full((*centres.shape, len(FIGURES)), np.nan)
    with np.errstate(all="ignore"):
        numbers[:, :, 0] = centres + totals / weights
        numbers[:, :, 1] = np.sqrt(np.abs(squares - totals**2 / weights) / (weights - squared_weights / weights))
    return Figures(_groups(request), first["cells"], first["hidden"] > 0, numbers, total["cells"])


def _with_sites(session: Session, request: Tally, pooled: Figures) -> Figures:
    """Add a group for each site. Those that keep their figures back make up one group, which is not shown."""
    answers: dict[str, OwnFigures] = session.federation.ask(OwnTally(plan=request.plan)).clear
    shape = pooled.cells.shape[1:]
    own = {
        site: (each.cells, each.hidden > 0, each.numbers.reshape(pooled.numbers.shape[1:]))
        for site, each in answers.items()
        if site not in session.checkpoint.hides_rows
        and each.cells is not None
        and each.hidden is not None
        and each.numbers is not None
        and each.cells.shape == each.hidden.shape == shape
    }
    if silent := [f"'{site}'" for site in answers if site not in own]:
        session.note(
            f"Only '{ALL}' has the figures of {listing(silent)}, by a policy or so that a small site stays hidden."
        )
    rest = pooled.cells[0] - sum(cells for cells, _, _ in own.values()), np.zeros(shape, bool), pooled.numbers[0]
    cells, hidden, numbers = map(
        np.array, zip(*own.values(), rest, (pooled.cells[0], pooled.hidden[0], pooled.numbers[0]), strict=True)
    )
    return Figures([*(f"site={site}" if key(site) == ALL else site for site in own), None, ALL], cells, hidden, numbers)


def _population(rows: float, mean: float, sd: float) -> tuple[float, float]:
    return mean, sd * math.sqrt(1 - 1 / max(rows, 1))


def _suppress(request: Tally, table: Figures, note: Say) -> None:
    """Hide what is small in the pooled table, as a site's own marks already hide its cells."""
    hidden = table.hidden
    cells = np.where(hidden, np.maximum(table.cells, SMALLEST_CELL), table.cells)
    small = hidden_cells(cells[:, -1:], SMALLEST_CELL, hidden[:, -1:])
    for name, span in request.spans.items():
        first = small & (np.arange(span.start, span.stop) == span.stop - 1)
        if name in request.numbers:  # the mean of zeros and ones is a count
            figures = zip(cells[:, span.start], *table.numbers[:, request.numbers.index(name), :2].T, strict=True)
            first |= [
                [is_binary(*_population(n, mean, sd)) and n * min(mean, 1 - mean) < SMALLEST_CELL - 0.5]
                for n, mean, sd in figures
            ]
            if is_binary(*_population(cells[-1, span.start], *table.numbers[-1, request.numbers.index(name), :2])):
                note(f"'{name}' is 0 or 1. For its counts and percentages, give --categorical {name}.")
        hidden[:, span] |= hidden_cells(cells[:, span], SMALLEST_CELL, first | hidden[:, span])
    hidden[:, -1:] |= small
