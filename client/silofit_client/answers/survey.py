"""Answers that open a run, describe the columns, and close it."""

from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.counting import count_below
from silofit_client.design.derived import unmatched_words
from silofit_client.design.matrix import fold
from silofit_client.site import Site
from silofit_client.tables.table import Table
from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.design.terms import Cells
from silofit_common.errors import InputError
from silofit_common.files import write_atomically
from silofit_common.job import recodings
from silofit_common.limits import MAX_LABEL_CHARS
from silofit_common.names import as_number, key, listing, suggestion
from silofit_common.protocol.request import FaultError
from silofit_common.protocol.survey import (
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
from silofit_common.results.model import ModelFile
from silofit_common.study import check_name


@answers(Identify)
def identify(site: Site, request: Identify) -> Answer:
    return Answer(clear=Identity(name=site.name))


@answers(Hello)
def hello(site: Site, request: Hello) -> Answer:
    if site.greeted:  # the last run never ended, and this is a new one
        site.forget()
    site.greeted = True
    table = site.table(request.anchor if request.joined else None)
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
    table = site.cleaned(request.cleaning, request.anchor if request.joined else None)
    return Answer(clear=declared_columns(table), offer_key=request.secure)


def declared_columns(table: Table) -> Columns:
    return Columns(kinds={c.name: "number" if c.kind == "mixed" else c.kind for c in table.columns.values()})


@answers(Declare)
def declare(site: Site, request: Declare) -> Answer:
    selection = request.selection
    rows, table = site.rows(selection), site.table(selection.id_column)
    codes = (code.partition("=") for code in selection.cleaning.na)
    used = set(map(key, rows.sources))
    declaration = Declaration(
        rows=len(rows.train),
        held_out=len(rows.test),
        dropped=rows.dropped,
        missing=rows.missing,
        levels={
            name: tuple(each for each, n in rows.level_counts(name, rows.train).items() if n >= request.least)
            for name in selection.categorical
        }
        if selection.describes
        else rows.levels,
        digest=rows.digest,
        filled={name: n for name, column in rows.columns.items() if (n := int(column.is_missing[rows.train].sum()))}
        if selection.missing == "mean" and not selection.describes
        else {},
        merged=tuple(name for name in selection.categorical if rows.columns[name].categories.merged),
        unmatched_codes=tuple(
            f"{name}={value}" for name, _, value in codes if key(name) in used and not table[name].holding(value).any()
        )
        + tuple(
            f"--recode {name}:{old}"[:MAX_LABEL_CHARS]
            for name, changes in recodings(selection.cleaning.recode).items()
            for old in changes
            if name in used and not table[name].holding(old).any()
        )
        + tuple(unmatched_words(rows.inputs.table, selection)),
        excluded=rows.excluded,
        undefined=rows.undefined,
        least=request.least,
        labels={name: column.label for name, column in rows.sources.items() if column.label},
    )
    return Answer(clear=_without_small_counts(declaration) if selection.strict else declaration)


def _without_small_counts(whole: Declaration) -> Declaration:
    """The total of dropped rows would give a small count back, so it gives way to the largest count that is shown."""
    kinds = {"missing": whole.missing, "undefined": whole.undefined, "filled": whole.filled}
    hidden = [f"{kind} {name}" for kind, counts in kinds.items() for name, n in counts.items() if n < whole.least]
    hidden += ["excluded"] * (0 < whole.excluded < whole.least)
    if not hidden:
        return whole
    shown = {kind: {name: n for name, n in counts.items() if n >= whole.least} for kind, counts in kinds.items()}
    dropped = max([0, *shown["missing"].values(), *shown["undefined"].values()])
    return whole.but(**shown, dropped=dropped, excluded=whole.excluded * ("excluded" not in hidden), suppressed=hidden)


@answers(Verify)
def verify(site: Site, request: Verify) -> Answer:
    return Answer(digest=site.rows(request.selection).digest, offer_key=request.secure)


def _with_target(plan: Plan, terms: Iterable[Floats], cells: Cells) -> Iterator[Floats]:
    yield from terms
    yield np.zeros(len(cells)) if plan.selection.target is None else cells.numbers(plan.selection.target)


@answers(Means)
def means(site: Site, request: Means) -> Answer:
    def sums_of(cells: Cells) -> dict[str, Any]:
        counts, totals = [], []
        for values in _with_target(request.plan, (term.values(cells) for term in request.plan.terms), cells):
            gaps = np.isnan(values)
            counts.append(len(values) - np.count_nonzero(gaps))
            totals.append((values[~gaps] if gaps.any() else values).sum())
        return {"counts": counts, "totals": totals}

    rows, weighted = site.rows(request.plan.selection), []
    if request.sums()["weighted"].shape[0]:
        w, offsets = (
            np.full(len(rows.train), v) if each is None else each[rows.train]
            for each, v in ((rows.weights, 1.0), (rows.offsets, 0.0))
        )
        weighted = [w.sum(), w @ rows.target(rows.train), w @ offsets]
    return Answer(fold(sums_of, rows.cells()) | {"weighted": weighted})


@answers(Spread)
def spread(site: Site, request: Spread) -> Answer:
    plan = request.plan

    def sums_of(cells: Cells) -> dict[str, Any]:
        totals, squares = [], []
        for values, mean in zip(_with_target(plan, plan.filled(cells), cells), [*plan.fill, plan.offset], strict=True):
            deviations = values - mean
            totals.append(deviations.sum())
            squares.append(deviations @ deviations)
        return {"totals": totals, "squares": squares}

    return Answer(fold(sums_of, site.rows(plan.selection).cells()))


@answers(CountsBelow)
def counts_below(site: Site, request: CountsBelow) -> Answer:
    plan, rows = request.plan, site.rows(request.plan.selection)
    scaled = [(term, fill) for term, fill in zip(plan.terms, plan.fill.tolist(), strict=True) if term.scaled]
    counts = [
        count_below((np.nan_to_num(term.values(cells), nan=fill) for cells in rows.cells()), edges, request.least)
        for (term, fill), edges in zip(scaled, request.thresholds, strict=True)
    ]
    return Answer({"counts": counts})


@answers(Finish)
def finish(site: Site, request: Finish) -> Answer:
    site.memory.erase("key", "sealing", "sum", "opened", "secret", "hashes", "matched", "teacher", "used")
    outcome, name = request, request.analysis
    if request.status == 0 and request.message:
        site.say(request.message)
    if request.model is not None and site.out is not None:
        try:
            site.say(
                f"The model is in {_keep_model(site, site.out / check_name(name) if name else site.out, request)}."
            )
        except (OSError, InputError) as error:
            outcome = Finish(status=1, message=f"The server has the model, but this site cannot save it: {error}")
    if name is None:
        site.finished = outcome
    else:
        site.greeted = False  # so the next analysis keeps the table
        if outcome is not request:
            site.say(outcome.message)
    return Answer()


def _keep_model(site: Site, folder: Path, request: Finish) -> Path:
    model = ModelFile.from_json((request.model or b"").decode(errors="replace"), "The server's model")
    model.sites |= {site.name: request.own} if request.own else {}
    text = model.to_json().encode()
    paths = (folder / ("model.json" if number == 1 else f"model-{number}.json") for number in count(1))
    path = next(path for path in paths if site.overwrite or not path.exists() or path.read_bytes() == text)
    write_atomically(path, text)
    return path
