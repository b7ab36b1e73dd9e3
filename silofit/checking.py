"""`silofit check`: how a site's file is read, and what a job would take from it. No data is sent anywhere."""

from collections.abc import Sequence

import numpy as np

from silofit.prediction import local_faults
from silofit.summary import table_text
from silofit_client.answers.survey import declared_columns
from silofit_client.ids import distinct_ids
from silofit_client.policy import Policy
from silofit_client.rows import select_rows, usable_column
from silofit_client.tables.column import Column
from silofit_client.tables.reading import Source
from silofit_client.tables.table import Table
from silofit_common.console import say
from silofit_common.errors import InputError
from silofit_common.job import Job, by_column
from silofit_common.names import counted, listing
from silofit_common.protocol import joined, survey, training
from silofit_common.protocol.plan import Selection
from silofit_common.protocol.request import FaultError, Request
from silofit_server.report.wording import number
from silofit_server.survey.columns import Catalogue, select


def describe_table(table: Table, policy: Policy, na: Sequence[str]) -> str:
    codes, lines = by_column(tuple(na)), []
    for name, column in table.columns.items():
        column = column.without(codes.get(name, []))
        kind = {"text": "category", "mixed": "number"}.get(column.kind, column.kind)
        remarks = "; ".join(_remarks(table, column, policy, codes.get(name, [])))
        lines.append([column.name, kind, f"{int(column.is_missing.sum()):,}", _values(column), remarks])
    heading = f"{table.origin}: {counted(len(table), 'row')}, {counted(len(table.columns), 'column')}."
    return "\n".join(
        [
            heading,
            *table.notes,
            *policy.doubts(table),
            "",
            table_text(["column", "read as", "missing", "values", "remarks"], lines, left=5),
        ]
    )


def _values(column: Column) -> str:
    if column.problem or column.kind == "empty":
        return ""
    if column.kind in ("number", "mixed") and not np.isnan(column.numbers).all():
        return f"{number(np.nanmin(column.numbers))} to {number(np.nanmax(column.numbers))}"
    return f"{column.distinct():,} different" if column.distinct() > 12 else listing(column.categories.labels, 4)


def _remarks(table: Table, column: Column, policy: Policy, codes: list[str]) -> list[str]:
    remarks = []
    if not column.problem and column.distinct() == 1:
        remarks.append("constant here")
    if column.is_missing.mean() > 0.5:
        remarks.append("mostly missing")
    try:
        policy.check_columns([column.name])
        usable_column(table, column.name, codes, column.kind == "text")
        if column.kind != "empty" and (column.kind == "text" or column.distinct() <= 2):
            names = (column.name,)
            rows = select_rows(
                table,
                Selection(target=None, features=names, categorical=names * (column.kind == "text")),
                "",
                [f"{column.name}={c}" for c in codes],
            )
            policy.model_copy(update={"min_rows": 0}).check_rows(rows, rows.train)
    except FaultError as error:
        remarks.append(
            f"refused by {error.fault.text}" if error.fault.kind == "refused" else error.local or error.fault.text
        )
    return remarks


def rehearse(source: Source, job: Job, policy: Policy) -> str:
    """Put the site's rules to the job. Raises InputError if the site would refuse it, or could not do it."""
    horizontal = job.mode == "horizontal"
    table = source.read([] if horizontal else [str(job.id_column)])
    target = job.target if horizontal or job.target in table else None
    features = job.features if horizontal or not job.features else [name for name in job.features if name in table]
    catalogue = Catalogue({"this site": declared_columns(table, job.na, policy)})
    selection = select(job, catalogue, features, target, say)
    with local_faults(table.origin):
        try:
            policy.check_selection(selection)
            if job.secure == "off" and horizontal:
                policy.check_unmasked()
            if not horizontal:
                distinct_ids(table, str(job.id_column))
            rows = select_rows(table, selection, source.stem or "", ())
            levels = {name: list(rows.level_counts(name, rows.train)) for name in selection.categorical}
            terms = len(selection.features) + sum(len(each) - 2 for each in levels.values())
            policy.check_rows(rows, rows.train, terms)
            policy.check_intent(survey.Intent.of(job), rows)
        except FaultError as error:
            if error.fault.kind != "refused":
                raise
            raise InputError(
                f"This site would refuse the job, by {error.fault.text}. {error.local or ''}".strip()
            ) from None
    causes = (
        f" (missing: {listing(f'{name} {count:,}' for name, count in rows.missing.items())})" if rows.dropped else ""
    )
    lines = [
        f"The policy allows this job. It would use {counted(len(rows.train), 'row')} and drop "
        f"{rows.dropped:,}{causes}.",
        "Other sites' levels may add terms, and the overlap of a vertical run may be smaller.",
        "",
        "What would leave this site:",
        *(f"  - {request.sends}" for request in requests_of(job)),
        f"Column names: {listing(table.names, 50)}.",
        *(f"Levels of {name}: {listing(each, 50)}." for name, each in levels.items()),
    ]
    if horizontal:
        lines.append(
            f"The site's own error and column means would {'be sent' if policy.share_summaries else 'stay here'}."
        )
        lines.append(
            "The sums would not be masked."
            if job.secure == "off"
            else "The sums are masked if each has at least three sites."
        )
    return "\n".join(lines)


def requests_of(job: Job) -> list[type[Request]]:
    horizontal, exact = job.mode == "horizontal", job.exact
    asked: dict[type[Request], object] = {
        survey.Hello: True,
        joined.Hashes: not horizontal,
        survey.Declare: True,
        survey.Means: True,
        survey.Spread: True,
        survey.Below: job.scaling not in ("standard", "none") and (job.penalised or not exact),
        training.Gram: (exact and job.mode != "transfer") or (job.strategy == "fedsvrg" and not job.l1),
        training.Curvature: not exact and job.lr == "auto",
        training.Train: not exact and job.strategy != "fedsgd",
        training.Measure: not exact or job.loss == "huber" or (job.loss == "mae" and job.cv),
        training.Newton: exact and job.loss == "mae",
        training.Trials: exact and job.loss == "mae",
        joined.Cross: not horizontal,
        joined.Teach: job.mode == "transfer",
        joined.Learn: job.mode == "transfer",
        training.Evaluate: horizontal,
    }
    return [request for request, needed in asked.items() if needed]
