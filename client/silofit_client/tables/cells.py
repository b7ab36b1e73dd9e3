"""The one rule for what a cell is, whatever file or frame it came from.

A stored number is that number. A text is a number if it is spelled as one, and otherwise a word. Either is missing if
it is a marker.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from silofit_client.tables.column import Column
from silofit_client.tables.options import SPREADSHEET_ERRORS, ReadOptions
from silofit_client.tables.spelling import Spelled, blank_missing, marks_shown, trimmed
from silofit_common.arrays import Floats
from silofit_common.names import as_number, counted


@dataclass(frozen=True, kw_only=True)
class Stored:
    """A column as its file holds it. A workbook's may have both numbers and texts, each in its own cells."""

    name: str
    numbers: Floats | None = None
    texts: Any = None  # Arrow strings
    verbatim: bool = False  # it stays text, as ids do, so that 007 is not 7
    traits: dict[str, Any] = field(default_factory=dict)  # further fields of its Column


def interpret(
    stored: Sequence[Stored], options: ReadOptions, *, seen_point: bool = False, plain_point: bool | None = None
) -> list[Column]:
    """Turn stored cells into columns. Texts that fit both decimal marks follow the option, or else their file.

    `plain_point` says whether, with nothing to go by, 1.234 is a decimal. By default it is, with a remark.
    """
    texts = {index: trimmed(each.texts) for index, each in enumerate(stored) if each.texts is not None}
    spelled = {
        index: Spelled.of(stored[index].name, blank_missing(cells, options.markers))
        for index, cells in texts.items()
        if not stored[index].verbatim
    }
    marks = marks_shown(spelled.values(), seen_point)
    mark = options.decimal or (min(marks) if len(marks) == 1 else None)
    columns = []
    for index, each in enumerate(stored):
        if each.verbatim:
            cells = texts[index]
            columns.append(Column(each.name, np.full(len(cells), np.nan), blank_missing(cells, _for_words(options))))
            continue
        if index not in spelled:
            column = Column(each.name, np.zeros(0) if each.numbers is None else each.numbers)
        else:
            column = (own := spelled.pop(index)).read(mark, plain_point is not False and not marks)
            may_guess = column.mark and not options.decimal and (mark or plain_point is None)
            if may_guess and (remarks := own.guess(mark)) and column.kind != "text":
                column = replace(column, remarks=remarks)
            if each.numbers is not None:
                column = replace(column, numbers=np.where(np.isnan(each.numbers), column.numbers, each.numbers))
        column = replace(column, not_missing=options.not_missing, **each.traits)
        columns.append(_with_markers(column, texts.pop(index, None), options))
    return columns


def _for_words(options: ReadOptions) -> set[str]:
    return set(options.markers) - {text.strip().lower() for text in options.not_missing} | {""}


def _with_markers(column: Column, texts: Any, options: ReadOptions) -> Column:
    """Make numbers that are markers missing, and bring back the words that are meant as levels."""
    was_missing = column.is_missing
    remarks = list(column.remarks)
    spelled = (marker.replace(",", ".") for marker in options.missing_markers)
    column = column.without([marker for marker in spelled if as_number(marker) is not None])
    marked = int(np.count_nonzero(column.is_missing) - np.count_nonzero(was_missing))
    for text, count in ({} if texts is None else _counts(texts.filter(was_missing))).items():
        if text.lower() in (marker.strip().lower() for marker in options.missing_markers):
            marked += count
        elif text.lower() in SPREADSHEET_ERRORS:
            remarks.append(f"the error {text} in {counted(count, 'cell')} is read as missing")
        elif column.kind not in ("text", "labelled", "empty"):
            continue
        elif text.lower() not in _for_words(options):
            words = pa.nulls(len(texts), pa.string()) if column.words is None else column.words
            column = replace(column, words=pc.if_else(pc.equal(texts, text).fill_null(False), texts, words))
        else:
            remarks.append(
                f"'{text}' in {counted(count, 'cell')} is read as missing. If it is a level, give --not-missing {text}"
            )
    if marked:
        remarks.append(f"a missing marker is in {counted(marked, 'cell')}")
    return replace(column, remarks=tuple(remarks)) if len(remarks) > len(column.remarks) else column


def _counts(texts: Any) -> dict[str, int]:
    return {each["values"]: each["counts"] for each in pc.value_counts(texts).to_pylist() if each["values"]}
