"""A new table, read through the schema of a model: its columns must mean what they meant at the model's sites."""

from dataclasses import replace

import numpy as np

from silofit_client.rows.derived import category_of
from silofit_client.rows.doubtful import refuse_doubtful_cells
from silofit_client.tables.column import Column
from silofit_client.tables.reading import Source
from silofit_client.tables.table import Table
from silofit_common.design.schema import ColumnSchema, clashing_label
from silofit_common.design.selection import Cleaning
from silofit_common.errors import InputError
from silofit_common.fields import protected, recodings
from silofit_common.formula.values import Coded
from silofit_common.limits import MAX_LEVELS
from silofit_common.names import as_number, find_level, key, listing
from silofit_common.results.model import ModelFile
from silofit_common.results.stored_design import plan_of
from silofit_common.statistics.request import local_faults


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
