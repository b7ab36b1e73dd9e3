"""Between the terms of a plan and those of a model file."""

from collections.abc import Collection

import numpy as np

from silofit_common.design.plan import Cleaning, Plan, Selection
from silofit_common.design.terms import Level, Number, Term
from silofit_common.results.model import ModelFile, TermRecord


def record_of(term: Term, mean: float, sd: float) -> TermRecord:
    [(column, level)] = term.reads
    return TermRecord(column=column, level=level, mean=mean, sd=sd)


def term_of(record: TermRecord) -> Term:
    return Number(column=record.column) if record.level is None else Level(column=record.column, level=record.level)


def plan_of(model: ModelFile, only: Collection[str] | None = None) -> Plan:
    """A plan with a column for each of the model's coefficients, or for `only` those, in the data's own units."""
    records = [record for name, record in model.terms.items() if only is None or name in only]
    terms = tuple(map(term_of, records))
    columns = tuple(dict.fromkeys(column for term in terms for column, _ in term.reads))
    levels = {column: tuple(model.levels[column]) for column in columns if column in model.levels}
    selection = Selection(
        target=None,
        features=columns,
        categorical=tuple(levels),
        cleaning=Cleaning.of(model.job.items()),
        match_ids=model.job.get("match_ids", "strict"),
        missing=model.job.get("missing", "drop"),
    )
    return Plan.unscaled(selection, terms, levels).but(fill=np.array([each.mean for each in records]), intercept=False)
