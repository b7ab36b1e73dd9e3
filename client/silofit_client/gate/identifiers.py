"""Whether a table seems to have several rows for a person. The guards would then take one person for several."""

import re
import zlib

import numpy as np

from silofit_client.site import Site
from silofit_client.tables.column import Column
from silofit_client.tables.table import Table
from silofit_common.arrays import Floats

_PERSON = "patient|person|subject|subj|usubj|participant|customer|client|member|borrower|individual|respondent"
_NUMBER = "id|no|nr|num|number|code|key"
_SURELY_AN_ID = re.compile(f"({_PERSON}|pat|pt|nhs)({_NUMBER})|mrn|ssn")
_PERHAPS_AN_ID = re.compile(f"{_PERSON}|nhs|p?id")
_CODE = re.compile(r"\D*\d{2,}\D*|.*\d{5}.*")
FEWEST_VALUES = 10  # with fewer, a column such as `member` or `subject` may be a category
MOST_ROWS_EACH = 20  # on average, for a column that only its values give away
FEWEST_REPEATS = 20  # rows, to tell that other columns repeat with it


def repeated_identifier(site: Site) -> str | None:
    """Return a column that looks like a person's id and has a value twice.

    It is named like one, as `patient_no` is. Or it holds codes, and two other columns repeat whenever it does.
    """
    head = site.head()
    usable = [column for column in head.columns.values() if not column.problem and column.kind in ("text", "number")]
    for column in usable:
        name = re.sub("[^a-z]", "", column.name.lower())
        if (is_sure := _SURELY_AN_ID.fullmatch(name)) or _PERHAPS_AN_ID.fullmatch(name):
            parts = site.parts() if site.is_large else [head]
            values = np.concatenate([_values(part[column.name]) for part in parts])
            values = values[~np.isnan(values)]
            if (1 if is_sure else FEWEST_VALUES) <= len(np.unique(values)) < len(values):
                return column.name
    return next((each.name for each in usable if _holds_codes(each) and _decides_others(each, head)), None)


def _values(column: Column) -> Floats:
    """Return a number for each cell, which is the same in every part of a table."""
    if column.kind == "number" and column.digits is None:
        return column.numbers
    labels = column.categories.labels
    hashes = [zlib.crc32(each.encode()) * 2.0**20 + zlib.adler32(each.encode()) % 2**20 for each in labels]
    return np.asarray(np.array([*hashes, np.nan])[column.categories.codes])


def _holds_codes(column: Column) -> bool:
    rows = np.flatnonzero(~column.is_missing[:1000])[:50]
    if column.kind == "number":
        return bool(len(rows) and (column.numbers[rows] >= 10**4).all() and not (column.numbers[rows] % 1).any())
    return bool(len(rows)) and all(_CODE.fullmatch(column.cell(row)) for row in rows.tolist())


def _decides_others(column: Column, table: Table) -> bool:
    values = _values(column)
    order = np.argsort(values)
    is_again = values[order][1:] == values[order][:-1]
    earlier, later = order[:-1][is_again], order[1:][is_again]
    if len(later) < FEWEST_REPEATS or (len(values) - len(later)) * MOST_ROWS_EACH < len(values):
        return False
    decided = 0
    for other in table.columns.values():
        if other is not column and not other.problem:
            cells = np.nan_to_num(_values(other), nan=np.inf)
            decided += bool((cells[earlier] == cells[later]).all() and len(np.unique(cells[later])) > 1)
    return decided >= 2
