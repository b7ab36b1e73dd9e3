"""What a model records of its terms."""

from typing import Any

from pydantic import TypeAdapter

from silofit_common.design.terms import Level, Number, SentTerm, Term
from silofit_common.errors import InputError
from silofit_common.results.record import Record


class TermRecord(Record):
    """A numeric column, or one level of a category. `mean` fills missing cells under `--missing mean`."""

    column: str
    level: str | None = None
    mean: float
    sd: float
    built: dict[str, Any] | None = None  # for an interaction or a curve, of which `column` is the first that it reads


class FeatureRecord(Record):
    """A number that a curve or an interaction is built from. `low` and `high` are near its ends."""

    mean: float
    low: float
    high: float


_TERM: TypeAdapter[Term] = TypeAdapter(SentTerm)


def record_of(term: Term, mean: float, sd: float) -> TermRecord:
    column, level = term.reads[0]
    if term.is_plain:
        return TermRecord(column=column, level=level, mean=mean, sd=sd)
    return TermRecord(column=column, mean=mean, sd=sd, built=_TERM.dump_python(term, mode="json"))


def term_of(record: TermRecord) -> Term:
    if record.built:
        try:
            return _TERM.validate_python(record.built)
        except ValueError:
            raise InputError("The model has a term that is damaged, or that needs a newer silofit.") from None
    return Number(column=record.column) if record.level is None else Level(column=record.column, level=record.level)
