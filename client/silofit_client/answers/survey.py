"""Answers that open a run, describe the columns, and close it."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.footprint import Footprint, over_own_columns, plumbing
from silofit_client.rows.cells import RowCells
from silofit_client.rows.coded import Coding
from silofit_client.rows.derived import cells_with_compared_words
from silofit_client.rows.matrix import added_up
from silofit_client.rows.selected import Rows
from silofit_client.rows.vocabulary import declared_kind, spelling_of, stored_orders, vocabularies
from silofit_client.rules.inputs import People
from silofit_client.rules.suppression import Suppression
from silofit_client.site import Site
from silofit_client.tables.table import Table
from silofit_client.uses.use import use_of
from silofit_common.arrays import Floats
from silofit_common.crypto.keys import agree
from silofit_common.design.plan import Plan
from silofit_common.design.selection import ForTable
from silofit_common.design.terms import Cells, Term
from silofit_common.errors import InputError
from silofit_common.fields import recodings, split_pair
from silofit_common.files import write_atomically
from silofit_common.limits import MAX_LABEL_CHARS
from silofit_common.names import as_number, key, listing, suggestion
from silofit_common.results.loading import parse_model
from silofit_common.spec.study import check_name
from silofit_common.statistics.request import FaultError
from silofit_common.statistics.survey import (
    Columns,
    CountsBelow,
    Declaration,
    Declare,
    Finish,
    Hello,
    Identify,
    Identity,
    Means,
    Spread,
    Verify,
)


@answers(Identify, plumbing)
def identify(site: Site, request: Identify) -> Answer:
    return Answer(clear=Identity(name=site.name))


@answers(Hello, lambda site, request: Footprint(scores_rows=request.scoring))
def hello(site: Site, request: Hello) -> Answer:
    table = site.head(request.anchor if request.joined else None)
    if request.anchor not in table:
        # Without it, what looks like a header may be somebody's row. So the names stay here.
        text = f"its table has no column '{request.anchor}'"
        # Only a word that stands over numbers is surely a name, and may be suggested.
        headings = (c.name for c in table.columns.values() if c.kind == "number" and as_number(c.name) is None)
        near = suggestion(request.anchor, headings)
        raise FaultError(
            "input",
            f"{text}.{near}",
            None
            if near
            else f"{table.origin} has {listing(table.names, 30)}. If that is no header, give --header-row.",
        )
    table = site.source.clean(table, request.cleaning, site.na)
    return Answer(clear=declared_columns(table), offer_key=request.secure)


def declared_columns(table: Table) -> Columns:
    columns = table.columns.values()
    return Columns(
        kinds={column.name: declared_kind(column) for column in columns},
        spellings={column.name: spelling for column in columns if (spelling := spelling_of(column))},
    )


@answers(Declare, lambda site, request: Footprint(counted=request.selection))
def declare(site: Site, request: Declare) -> Answer:
    selection = request.selection
    rows = site.rows(selection)
    suppression = site.suppression
    shown = {step: count for step, (count, people) in rows.flow.items() if not suppression.is_few(people)}
    missing, undefined, filled = (
        {step.partition(" ")[2]: count for step, count in shown.items() if step.startswith(cause)}
        for cause in ("missing ", "undefined ", "filled ")
    )
    levels = use_of(selection).named_levels(rows, suppression.agreement)
    fills = selection.missing == "mean" and not isinstance(selection.made_for, ForTable)
    as_read = site.head(selection.id_column)
    cleaned = site.source.clean(as_read, selection.cleaning, site.na) if rows.large else rows.inputs.table
    declaration = Declaration(
        rows=rows.counts[0],
        held_out=rows.counts[1],
        dropped=suppression.total_beside(shown.get("dropped", 0), [*missing.values(), *undefined.values()]),
        missing=missing,
        levels=levels,
        orders=stored_orders(cleaned, selection, levels),
        vocabularies=vocabularies(as_read, cleaned, selection, site.identity.column, suppression.limits),
        digest=rows.digest,
        filled=filled if fills else {},
        merged=tuple(name for name in selection.categorical if rows.columns[name].categories.merged),
        unmatched_codes=() if rows.large else _unmatched(rows, site.table(selection.id_column), suppression),
        excluded=shown.get("excluded", 0),
        undefined=undefined,
        labels={name: column.label for name, column in rows.sources.items() if column.label},
    )
    return Answer(clear=declaration, offer_key=request.secure)


def _unmatched(rows: Rows, table: Table, suppression: Suppression) -> tuple[str, ...]:
    """Return the job's codes and words that match no cell.

    One that few people have counts as matching none, or asking for a name would show whether that person is here.
    """
    cleaning = rows.selection.cleaning
    used = set(map(key, rows.sources))
    codes = [(code, *(split_pair(code) or ("", ""))) for code in cleaning.na]
    codes += [(f"--recode {name}:{old}", name, old) for name, own in recodings(cleaning.recode).items() for old in own]
    cells = {text: table[name].holding(value) for text, name, value in codes if key(name) in used}
    cells |= cells_with_compared_words(rows.inputs.table, rows.selection)
    people = {
        text: each.sum() if rows.person is None else len(np.unique(rows.person[each])) for text, each in cells.items()
    }
    return tuple(text[:MAX_LABEL_CHARS] for text, count in people.items() if suppression.is_few(count))


@answers(Verify, lambda site, request: Footprint(counted=request.selection))
def verify(site: Site, request: Verify) -> Answer:
    return Answer(digest=site.rows(request.selection).digest, offer_key=request.secure)


def _deviations(plan: Plan, rows: Rows, centres: Floats, with_squares: bool) -> Floats:
    """Add up, for each term and then the target: the cells with a value, their deviations, and the squares."""
    coding = Coding.of(plan) if rows.blur is None else None
    dense = np.arange(len(plan.terms)) if coding is None else coding.places[plan.intercepts :] - plan.intercepts

    def of_values(values: Floats, centre: float, blur: Floats | None) -> tuple[float, float, float]:
        deviations = values - centre if centre else values
        if blur is not None:
            blur, deviations = blur * ~np.isnan(deviations), np.nan_to_num(deviations)
            return blur.sum(), float(blur @ deviations), float(blur @ deviations**2) if with_squares else 0.0
        if np.isnan(total := deviations.sum()):
            total = (deviations := deviations[~np.isnan(deviations)]).sum()
        return len(deviations), total, float(deviations @ deviations) if with_squares else 0.0

    sums = np.zeros((3, len(centres)))
    for cells, blur in rows.blurred_cells():
        for index in dense.tolist():
            sums[:, index] += of_values(plan.terms[index].values(cells), centres[index], blur)
        for category in coding.categories if coding else ():
            own = category.places - plan.intercepts
            sums[:, own] += np.broadcast_arrays(*category.deviations(cells, centres[own]))
        sums[:, -1] += of_values(_target(plan, cells), centres[-1], blur)
    return sums


def _target(plan: Plan, cells: Cells) -> Floats:
    outcome = plan.selection.outcome
    return np.zeros(len(cells)) if outcome is None else cells.numbers(outcome.name)


@answers(Means, over_own_columns)
def means(site: Site, request: Means) -> Answer:
    plan = request.plan

    def weighted(part: Rows) -> dict[str, Any]:
        w, offsets = (
            np.full(len(part.train), v) if each is None else each[part.train]
            for each, v in ((part.row_weights, 1.0), (part.offsets, 0.0))
        )
        y = part.target(part.train)
        fractions = [np.count_nonzero(each % 1) for each in (w, y)]
        w = w * part.counts_as[part.train]
        return {"totals": [w.sum(), w @ y, w @ offsets], "fractions": fractions}

    rows = site.rows(plan.selection)
    of_weights = []
    if request.sums()["weighted"].shape[0]:
        found = added_up(weighted, rows.parts())
        of_weights = [*found["totals"], *np.sign(found["fractions"])]
    counts, totals, _ = _deviations(plan, rows, np.zeros(len(plan.terms) + 1), with_squares=False)
    left_out = rows.flow if request.with_flow else {}
    flow = np.reshape([left_out.get(step, (0, 0)) for step in request.steps], (-1, 2)).T
    return Answer({"counts": counts, "totals": totals, "weighted": of_weights, "flow": flow})


@answers(Spread, over_own_columns)
def spread(site: Site, request: Spread) -> Answer:
    """Answer with the deviations from the means. A missing cell is filled with the mean, so it adds nothing."""
    plan = request.plan
    centres = np.append(plan.fill, plan.target_centre)
    _, totals, squares = _deviations(plan, site.rows(plan.selection), centres, with_squares=True)
    return Answer({"totals": totals, "squares": squares})


@answers(CountsBelow, over_own_columns)
def counts_below(site: Site, request: CountsBelow) -> Answer:
    plan = request.plan
    rows = site.rows(request.plan.selection)

    def counted_values(term: Term, fill: float) -> Iterator[People]:
        for part in rows.parts():
            values = term.values(RowCells(part.columns, part.train))
            values = np.nan_to_num(values, nan=fill) if request.fills_gaps else values
            yield People.with_values(part.person_of(part.train), values, ~np.isnan(values), part.blur_of(part.train))

    scaled = [(term, fill) for term, fill in zip(plan.terms, plan.fill.tolist(), strict=True) if term.scaled]
    counts = [
        site.suppression.count_below(counted_values(term, fill), edges)
        for (term, fill), edges in zip(scaled, request.thresholds, strict=True)
    ]
    return Answer({"counts": counts})


@answers(Finish, plumbing)
def finish(site: Site, request: Finish) -> Answer:
    site.memory.erase("keys", "salt", "sum", "opened", "secret", "hashes", "matched", "teacher", "used", "screening")
    site.leave_lane()
    agree.cache_clear()
    outcome = request
    name = request.analysis
    if request.status == 0 and request.message:
        site.announce(request.message)
    if request.model is not None and site.out is not None:
        try:
            site.say(
                f"The model is in {_keep_model(site, site.out / check_name(name) if name else site.out, request)}."
            )
        except (OSError, InputError) as error:
            outcome = Finish(status=1, message=f"The server has the model, but this site cannot save it: {error}")
    if name is None and not request.stays:
        site.finished = outcome
    elif name is None:
        site.let_go_if_large()
    else:
        ending = f"failed. {request.message}" if request.status else "has finished."
        site.announce(f"Analysis '{name}' {ending}")
        if outcome is not request:
            site.say(outcome.message)
    return Answer()


def _keep_model(site: Site, folder: Path, request: Finish) -> Path:
    model = parse_model(request.model or b"", "The server's model")
    model.sites |= {site.name: request.own} if request.own else {}
    text = model.to_json()
    paths = (folder / ("model.json" if number == 1 else f"model-{number}.json") for number in count(1))
    path = next(path for path in paths if site.overwrite or not path.exists() or path.read_bytes() == text)
    write_atomically(path, text)
    return path
