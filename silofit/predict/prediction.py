"""Scoring tables on one machine. Files are read just as a site reads them."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from silofit.predict.columns import Asked, columns_of
from silofit_client.rows.cells import RowCells, unknown_levels
from silofit_client.rows.derived import TableInputs, category_of, column_of, meeting
from silofit_client.rows.doubtful import refuse_doubtful_cells
from silofit_client.rows.ids import comparable_ids, distinct_ids
from silofit_client.rows.usable import present
from silofit_client.tables.column import Column, flags
from silofit_client.tables.options import MISSING_MARKERS
from silofit_client.tables.reading import Source
from silofit_client.tables.table import Table
from silofit_common.arrays import Flags, Floats
from silofit_common.console import Say
from silofit_common.design.schema import ColumnSchema, clashing_label
from silofit_common.design.selection import OFFSET, Cleaning
from silofit_common.errors import InputError
from silofit_common.fields import by_column, protected, recodings
from silofit_common.formula.dates import is_date
from silofit_common.formula.expressions import parse_condition
from silofit_common.formula.values import Coded
from silofit_common.formula.wording import condition_in_words
from silofit_common.limits import MAX_LEVELS
from silofit_common.names import as_number, counted, find_level, key, listing, spell
from silofit_common.results.model import ModelFile
from silofit_common.results.stored_design import in_empty_cells, plan_of
from silofit_common.statistics.request import local_faults

FAR_SDS = 100


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)


def with_known_markers(model: ModelFile, source: Source) -> Source:
    """Return the source with each marker of a missing value that the model knows as a level kept as one."""
    known = (level for levels in model.levels.values() for level in levels if level.lower() in (*MISSING_MARKERS, "."))
    return replace(source, options=replace(source.options, not_missing=(*source.options.not_missing, *known)))


def read_for(model: ModelFile, source: Source, verbatim: Sequence[str] = ()) -> Table:
    """Return a table as the model's own sites saw theirs."""
    source = with_known_markers(model, source)
    return as_the_model_sees_it(model, source, source.read(verbatim))


def tables_for(model: ModelFile, sources: Sequence[Source]) -> list[Table]:
    """Return the tables one after another, or for a vertical model joined by id onto the rows of the first."""
    if not model.needs_every_party or len(sources) == 1:
        return [read_for(model, source) for source in sources]
    names = [str(model.id_column), *(each[-1] for each in by_column(model.options.party_id).values())]
    matching = model.options.match_ids
    joined, *others = (read_for(model, source, names) for source in sources)

    def id_of(table: Table) -> str:
        return next((name for name in names if name in table), names[0])

    ids = comparable_ids(joined, id_of(joined), matching)
    unmatched = np.zeros(len(joined), bool)
    for other in others:
        with local_faults(other.origin):
            found = pc.index_in(ids, distinct_ids(other, id_of(other), matching), skip_nulls=True)
        rows = found.fill_null(0).to_numpy()
        absent = flags(found.is_null())
        columns = {name: column.take(rows).with_value(absent, "") for name, column in other.columns.items()}
        joined = replace(joined, columns=columns | joined.columns)
        unmatched = unmatched | absent
    cure = " Ids are compared as text, so 007 is not 7, unless you give --match-ids loose." * (matching == "strict")
    if unmatched.all():
        raise InputError(f"No id of {joined.origin} is in all the other files.{cure}")
    notes = [f"{joined.origin}: {counted(int(unmatched.sum()), 'id')} cannot be found in the other files.{cure}"]
    return [replace(joined, unmatched=unmatched, notes=(*joined.notes, *notes * bool(unmatched.any())))]


def terms_of(
    model: ModelFile, table: Table, say: Say, unseen_as_reference: bool = False, counts: Counter[str] | None = None
) -> Floats:
    """Return the table's design. With `counts`, what is wrong with some rows is added up there, instead of said."""

    def tell(rows: Any, trouble: str) -> None:
        if counts is None:
            say(f"{table.origin}: {counted(int(rows), 'row')} {trouble}")
        else:
            counts[trouble] += int(rows)

    if model.needs_every_party and (absent := [name for name in model.columns if name not in table]):
        raise InputError(
            f"No file has the column '{absent[0]}'. This model needs a file from each of {listing(model.sites)}."
        )
    plan = plan_of(model)
    inputs = TableInputs(table, whole=False)
    selection = plan.selection
    with local_faults(table.origin):
        gaps = {name: table[name].is_missing for name in model.columns}
        columns = {
            name: column_of(inputs, selection, name)
            for name in (*selection.features, *selection.trees.keys() & {OFFSET})
        }
    terms = plan.block(RowCells(columns, np.arange(len(table))))
    lacking = np.zeros(len(table), bool)
    undefined = {}
    for name, column in columns.items():
        absent = np.any([gaps[source] for source in selection.sources_of(name)], axis=0)
        lacking |= column.is_missing & absent & (selection.missing == "drop" or name == OFFSET)
        if (where := column.is_missing & ~absent).any():
            undefined[name] = where
    if selection.has_offset:
        terms = np.column_stack([terms, columns[OFFSET].numbers])
    terms[lacking] = np.nan
    if count := int(lacking.sum()):
        causes = listing(name for name, each in gaps.items() if each.any())
        tell(count, f"cannot be scored for a missing value in {causes}.")
    for name, where in undefined.items():
        terms[where] = np.nan
        tell(int(where.sum()), f"cannot be scored, because {name} is undefined.")
    for values, (name, term) in zip(terms.T, model.terms.items(), strict=False):
        if (
            term.sd
            and term.level is None
            and not term.built
            and (far := np.count_nonzero(np.abs(values - term.mean) > FAR_SDS * term.sd))
        ):
            tell(int(far), f"with '{name}' over {FAR_SDS} sds from its mean. Is it a missing code?")
    if (
        not unseen_as_reference
        and (empty := in_empty_cells(model, RowCells(columns, np.arange(len(table))), columns)).any()
    ):
        terms[empty] = np.nan
        tell(int(empty.sum()), f"cannot be scored: no training row was in {listing(model.empty_cells)}.")
    if table.unmatched is not None:
        terms[table.unmatched] = np.nan
    for name in () if unseen_as_reference else sorted(columns.keys() & model.levels.keys()):
        if (unseen := unknown_levels(columns[name], model.levels[name])).any():
            terms[unseen] = np.nan
            tell(
                int(unseen.sum()),
                f"cannot be scored, because column "
                f"'{name}' has a level that "
                f"training never saw, such as '{columns[name].cell(int(unseen.argmax()))}'. It knows "
                f"{listing(model.levels[name])}.",
            )
    return terms


def cells_of(source: Source) -> dict[str, list[str]]:
    """Return a table's cells for writing out: as they were, but with decimal commas and the like in plain form."""
    source = replace(source, options=replace(source.options, recode=(), multiply=()))
    table = source.read()
    verbatim = source.read(table.names)
    cells = {}
    for name, column in table.columns.items():
        spelled = verbatim.columns[name].words if name in verbatim.columns else None
        spelled = column.words if column.coded is not None else spelled
        texts = (spelled or pa.nulls(len(table), pa.string())).to_pylist()
        numbers = column.numbers.tolist()
        cells[column.name] = [
            text or "" if number != number or column.problem or as_number(text or "") == number else spell(number)
            for text, number in zip(texts, numbers, strict=False)
        ]
    return cells


@dataclass(frozen=True)
class Scorer:
    """What `silofit predict` adds to each row, and which rows it keeps."""

    model: ModelFile
    asked: Asked
    where: str | None = None

    @cached_property
    def added(self) -> list[str]:
        width = len(self.model.terms) + (OFFSET in self.model.derived)
        return list(columns_of(self.model, np.zeros((0, width)), self.asked))

    def doubts(self) -> Iterator[str]:
        model = self.model
        site = self.asked.site
        random = model.random_effects
        if model.site_intercepts and site is None:
            yield "The model has an intercept for each site. Without --site, their mean is used."
        if random and random.group:
            yield f"The model has random effects, so predictions are for a typical '{random.group}'."
        elif random and site is None:
            yield "The model has random effects. Without --site, predictions are for a typical site."
        if site is not None and not (model.site_intercepts or (random and not random.group)):
            yield "--site has no effect: the model is the same at every site."
        if model.loss.outcome.is_timed and self.asked.at is None:
            yield f"Each prediction is a {model.fitted_value}. A flexible model gives survival with --at TIME."
        elif self.asked.at is not None and model.competing_levels:
            event, others = condition_in_words(model.event), " or ".join(model.competing_levels)
            if self.asked.restricted_mean:
                yield f"Each prediction is the mean time without {event} or {others}."
            else:
                yield f"Each prediction is the cumulative incidence of {event}, where {others} competes with it."
        elif model.loss.outcome.is_timed:
            what = "mean time" if self.asked.restricted_mean else "chance of lasting"
            yield f"Each prediction is the {what} without {condition_in_words(model.event)}, if nothing competes."
        elif model.outcome_words or model.options.event:
            yield f"Each prediction is the {model.fitted_value}."

    def scores(self, terms: Floats) -> list[Any]:
        return list(columns_of(self.model, terms, self.asked).values())

    def wanted(self, table: Table) -> Flags:
        condition = None if self.where is None else parse_condition(self.where)
        with local_faults(table.origin):
            if condition and all(present(table, column).kind != "empty" for column in condition.columns):
                is_date(condition, lambda column: table[column].kind == "date")
            refuse_doubtful_cells(table, plan_of(self.model).selection.but(where=condition))
            return meeting(TableInputs(table), condition)


def scored_rows(model: ModelFile, sources: Sequence[Source], scorer: Scorer, say: Say) -> Iterator[Sequence[object]]:
    """Yield a header, and then each input row with its prediction."""
    tables = tables_for(model, sources)
    added = scorer.added
    blocks = []
    names = dict[str, str]()
    for source, table in zip(sources, tables, strict=False):
        remarks = (
            f"{table.origin}, column '{c}': {each}." for c in model.columns if c in table for each in table[c].remarks
        )
        for note in (*table.notes, *remarks):
            say(note)
        scores = scorer.scores(terms_of(model, table, say))
        wanted = np.flatnonzero(scorer.wanted(table))
        cells = cells_of(source)
        names |= {
            key(name): f"input {name}" if key(name) in added else name for name in cells if key(name) not in names
        }
        blocks.append(
            (
                {key(name): column for name, column in cells.items()},
                zip(wanted.tolist(), zip(*(each[wanted].tolist() for each in scores), strict=True), strict=True),
            )
        )
    yield [*names.values(), *added]
    for cells, rows in blocks:
        for row, numbers in rows:
            yield [
                *(cells[name][row] if name in cells else "" for name in names),
                *("" if n is None or n != n else n for n in numbers),
            ]


def as_the_model_sees_it(model: ModelFile, source: Source, table: Table) -> Table:
    read = [name for name in model.columns if name in table and not table[name].problem]
    schema = model.column_schema
    table = table.changed({name: _in_the_coding(table[name], schema.get(name)) for name in read})
    table = source.clean(table, model.cleaning)
    with local_faults(table.origin):
        refuse_doubtful_cells(table, plan_of(model).selection)
    in_expressions = {column for tree in model.derived.values() for column in tree.columns}
    for name in read:
        if name in schema and table[name].kind != "empty":
            _check_type(table, table[name], schema[name], name in in_expressions, model.cleaning)
    return table


def _in_the_coding(column: Column, schema: ColumnSchema | None) -> Column:
    """Return the column with the codes that its labels had at the sites, or with the labels of its bare codes."""
    column = replace(column, may_be_dates=schema is not None and schema.type == "date")
    if schema is None or not schema.codes or column.kind == "empty" or column.distinct() > MAX_LEVELS:
        return column
    if column.kind in ("number", "category") and schema.type == "number":
        return column
    own = {label: code for code, label in column.value_labels.items()}
    # A label that was too rare to be declared keeps its code, if the file otherwise codes as the sites did.
    known = schema.codes if clashing_label(own, schema.codes) else own | schema.codes
    labels = {code: label for label, code in known.items()}
    codes = {key(label): code for label, code in known.items()}
    categories = column.categories
    names = list(categories.labels)
    if column.coded is None:
        names = [name if (code := as_number(name)) is None else labels.get(code, name) for name in names]
    coded = np.array([*(codes.get(key(name), as_number(name)) for name in names), None], np.float64)
    in_words = category_of(column.name, Coded(categories.codes, names))
    return replace(in_words, coded=coded[categories.codes], value_labels=labels, remarks=column.remarks)


def _check_type(table: Table, column: Column, schema: ColumnSchema, in_expression: bool, cleaning: Cleaning) -> None:
    """Refuse a type or a level that the model never saw, if a comparison would quietly count it as another."""
    about = f"{table.origin}: column '{column.name}'"
    if (column.kind == "date") != (schema.type == "date") and in_expression:
        raise InputError(f"{about} must {'' if schema.type == 'date' else 'not '}hold dates, as at the model's sites.")
    if schema.type != "words" or not in_expression or column.distinct() > MAX_LEVELS:
        return
    known = [*schema.levels, *recodings(cleaning.recode).get(key(column.name), {}).values()]
    own = column.categories.labels
    is_foreign = len(own) > 1 or column.kind == "number"
    if is_foreign and not any(find_level(level, known) for level in own):
        raise InputError(
            f"{about} has {listing(own, 4)}, and at the model's sites it had {listing(schema.levels, 4)}. Say what "
            f"each means, as in --recode {protected(column.name, ':')}:{own[0]}={schema.levels[0]}."
        )
