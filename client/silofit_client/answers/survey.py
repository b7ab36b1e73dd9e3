"""Answers that open a run, describe the columns, and close it."""

from itertools import count
from pathlib import Path

import numpy as np

from silofit_client.answers.answer import Answer
from silofit_client.design import TermReader
from silofit_client.policy import Policy
from silofit_client.site import Site
from silofit_client.tables.table import Table
from silofit_common.errors import InputError
from silofit_common.files import write_atomically
from silofit_common.job import by_column
from silofit_common.model import ModelFile
from silofit_common.names import as_number, listing, suggestion
from silofit_common.protocol.request import FaultError
from silofit_common.protocol.survey import (
    Below,
    ColumnKind,
    Columns,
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


def identify(site: Site, request: Identify) -> Answer:
    return Answer(clear=Identity(name=site.name))


def hello(site: Site, request: Hello) -> Answer:
    if not request.secure:
        site.policy.check_unmasked()
    if request.scoring:
        site.policy.check_scoring()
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
    return Answer(clear=declared_columns(table, (*request.na, *site.na), site.policy), offer_key=request.secure)


def declared_columns(table: Table, na: tuple[str, ...], policy: Policy) -> Columns:
    codes = by_column(na)
    kinds: dict[str, ColumnKind] = {}
    for name, column in table.columns.items():
        kind = column.without(codes.get(name, [])).kind
        kinds[column.name] = "number" if kind == "mixed" else kind
    return Columns(kinds=kinds, min_group=policy.min_group)


def declare(site: Site, request: Declare) -> Answer:
    rows = site.rows(request.selection)
    site.policy.check_intent(request.intent, rows)
    declaration = Declaration(
        rows=len(rows.train),
        held_out=len(rows.test),
        dropped=rows.dropped,
        missing=rows.missing,
        levels={name: tuple(rows.level_counts(name, rows.train)) for name in request.selection.categorical},
        digest=rows.digest,
    )
    return Answer(clear=declaration)


def verify(site: Site, request: Verify) -> Answer:
    return Answer(digest=site.rows(request.selection).digest, offer_key=request.secure)


def means(site: Site, request: Means) -> Answer:
    rows = site.rows(request.plan.selection, len(request.plan.terms))
    counts, totals = [], []
    for values in TermReader(rows.columns, request.plan.terms).read(rows.train):
        gaps = np.isnan(values)
        counts.append(len(values) - np.count_nonzero(gaps))
        totals.append((values[~gaps] if gaps.any() else values).sum())
    sums = {"counts": [*counts, len(rows.train)], "totals": [*totals, rows.target(rows.train).sum()]}
    return Answer(sums)


def spread(site: Site, request: Spread) -> Answer:
    plan = request.plan
    rows = site.rows(plan.selection, len(plan.terms))
    filled = TermReader(rows.columns, plan.terms).filled(rows.train, plan.fill)
    totals, squares = [], []
    for mean in [*plan.fill, plan.offset]:
        values = next(filled, None)
        deviations = (rows.target(rows.train) if values is None else values) - mean
        totals.append(deviations.sum())
        squares.append(deviations @ deviations)
    return Answer({"totals": totals, "squares": squares})


def below(site: Site, request: Below) -> Answer:
    plan = request.plan
    rows = site.rows(plan.selection, len(plan.terms))
    filled = TermReader(rows.columns, plan.terms).filled(rows.train, plan.fill)
    numeric = (values for term, values in zip(plan.terms, filled, strict=True) if term.level is None)
    counts = [
        np.searchsorted(np.sort(values), edges) for values, edges in zip(numeric, request.thresholds, strict=True)
    ]
    return Answer({"counts": counts})


def finish(site: Site, request: Finish) -> Answer:
    site.memory.erase("key", "sum", "secret", "hashes", "matched", "teacher", "used")
    site.finished = request
    if request.status == 0 and request.message:
        site.say(request.message)
    if request.model is not None and site.out is not None:
        try:
            site.say(f"The model is in {_keep_model(site.out, request.model, site.overwrite)}.")
        except (OSError, InputError) as error:
            site.finished = Finish(status=1, message=f"The server has the model, but this site cannot save it: {error}")
    return Answer()


def _keep_model(folder: Path, model: str, overwrite: bool) -> Path:
    text = ModelFile.from_json(model, "The server's model").to_json().encode()
    paths = (folder / ("model.json" if number == 1 else f"model-{number}.json") for number in count(1))
    path = next(path for path in paths if overwrite or not path.exists() or path.read_bytes() == text)
    write_atomically(path, text)
    return path
