"""What a site tells of its columns, so that the server can see whether all the sites mean the same by them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

from silofit_client.rules.inputs import Limits
from silofit_client.rules.names import common_levels
from silofit_client.tables.column import Column
from silofit_client.tables.cures import is_padded_twice
from silofit_client.tables.table import Table
from silofit_common.design.schema import ColumnKind, Vocabulary
from silofit_common.design.selection import Selection
from silofit_common.formula.status import UNSEEN
from silofit_common.formula.tree import OF_LEVELS, column_named
from silofit_common.limits import MAX_LABEL_CHARS, MAX_LEVELS
from silofit_common.names import find_level, level_key, plain_level, spell, tidy


def declared_kind(column: Column) -> ColumnKind:
    return "number" if column.kind == "mixed" else column.kind


def spelling_of(column: Column) -> Literal["padded", "twice", "stored"] | None:
    if column.twice_spelled or (column.as_spelled and column.digits is not None):
        return "padded" if column.as_spelled or is_padded_twice(column) else "twice"
    is_stored = column.spellings is None and column.kind in ("number", "category")
    return "stored" if is_stored else None


def vocabularies(
    table: Table, cleaned: Table, selection: Selection, person_column: str | None, limits: Limits
) -> dict[str, Vocabulary]:
    """Name the common levels of `table` as it was read, so that no recoding can gather a few people into one."""
    person = table[person_column].categories.codes if person_column and person_column in table else None
    limits = replace(limits, max_level_length=min(limits.max_level_length, MAX_LABEL_CHARS))
    compared = {each.column for each in selection.readings if each.role in ("compared", "category")}
    found = {}
    for name in dict.fromkeys(each.column for each in selection.readings if each.role != "gaps"):
        column = table[name].as_codes() if cleaned[name].as_spelled and not table[name].as_spelled else table[name]
        has_levels = column.value_labels or (name in compared and column.kind != "date")
        levels: tuple[str, ...] = ()
        if has_levels and column.distinct() <= MAX_LEVELS:
            levels = common_levels(column.categories.labels, column.categories.codes, person, limits)
        # A partly labelled column has its codes as levels.
        named = {level_key(level) for level in levels}
        codes = {
            tidy(label)[:MAX_LABEL_CHARS]: code
            for code, label in column.value_labels.items()
            if level_key(plain_level(label) if column.coded is not None else spell(code)) in named
        }
        found[name] = Vocabulary(kind=declared_kind(cleaned[name]), levels=levels, codes=codes)
    return found


def stored_orders(
    cleaned: Table, selection: Selection, levels: Mapping[str, Sequence[str]]
) -> dict[str, tuple[str, ...]]:
    """Return the levels that are named, in the order that the file stores for them."""
    orders = {}
    for name, named in levels.items():
        tree = selection.trees.get(name) or column_named(name)
        while tree.op in ("factor", *OF_LEVELS):
            tree = tree.args[0]
        if tree.op == "column" and (stored := cleaned[tree.text].order):
            first, *others = (find_level(level, named) for level in stored)
            # The first level of a status means censored, so the second must not be taken for it.
            is_status = name == selection.target and selection.outcome is not None and selection.outcome.is_timed
            orders[name] = tuple(dict.fromkeys(filter(None, [first or UNSEEN * is_status, *others])))
    return orders
