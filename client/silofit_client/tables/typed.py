"""Parquet files and data frames, whose columns already have types."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from silofit_client.tables.column import Column, floats
from silofit_client.tables.header import column_name
from silofit_client.tables.options import ReadOptions
from silofit_client.tables.spelling import Spelled, blank_missing, read_spelled, trimmed, verbatim_column
from silofit_client.tables.table import Table, assemble
from silofit_common.errors import InputError
from silofit_common.limits import MAX_COLUMNS, MAX_LABEL_CHARS

_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def read_parquet(path: Path, options: ReadOptions, is_verbatim: Callable[[str], bool]) -> Table:
    with pyarrow.parquet.ParquetFile(path, pre_buffer=False) as file:
        names = file.schema_arrow.names
        arrays = (file.read([name], use_threads=False).column(0) for name in names)  # one at a time, to save memory
        return _from_arrays(str(path), names, arrays, file.metadata.num_rows, options, is_verbatim)


def read_frame(frame: Any, origin: str, options: ReadOptions, is_verbatim: Callable[[str], bool]) -> Table:
    names, arrays = frame_columns(frame, origin)
    return _from_arrays(origin, names, arrays, len(arrays[0]), options, is_verbatim)


def frame_columns(frame: Any, origin: str) -> tuple[list[str], list[Any]]:
    """A pandas frame, a mapping of names to columns, or anything else that Arrow takes as a table."""
    try:
        if not hasattr(frame, "items"):
            table = pa.table(frame)
            frame = dict(zip(table.column_names, table.columns, strict=True))
        names, arrays = [str(name) for name, _ in frame.items()], [_to_arrow(cells) for _, cells in frame.items()]
    except (TypeError, ValueError) as error:
        raise InputError(f"{origin} is neither a path nor a data frame ({error}).") from None
    if len({len(array) for array in arrays}) != 1:
        raise InputError(f"{origin} has no columns, or columns of different lengths.")
    return names, arrays


def _to_arrow(cells: Any) -> Any:
    try:
        return cells if isinstance(cells, pa.ChunkedArray) else pa.array(cells, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError):  # numbers and text in one column
        return pa.array([None if cell is None else str(cell) for cell in cells])


def _from_arrays(
    origin: str,
    names: list[str],
    arrays: Iterable[Any],
    rows: int,
    options: ReadOptions,
    is_verbatim: Callable[[str], bool],
) -> Table:
    if len(names) > MAX_COLUMNS or any(len(name) > MAX_LABEL_CHARS for name in names):
        raise InputError(f"{origin} has over {MAX_COLUMNS:,} columns, or a name of over {MAX_LABEL_CHARS} characters.")
    columns, notes = [], []
    for name, array in zip(map(column_name, names), arrays, strict=True):
        kind = array.type
        if pa.types.is_duration(kind):
            notes.append(f"{origin}: column '{name}' holds durations, which are read as days.")
            columns.append(Column(name, floats(array.cast(pa.int64())) / (86400 * _TICKS_PER_SECOND[kind.unit])))
            continue
        is_number = any(test(kind) for test in (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean))
        if is_number and not is_verbatim(name):
            columns.append(Column(name, floats(array)))
            continue
        try:
            if pa.types.is_floating(kind) and np.all(np.nan_to_num(floats(array)) % 1 == 0):
                array = pa.array(floats(array), from_pandas=True).cast(pa.int64())  # ids that a gap turned into floats
            cells = trimmed(pa.chunked_array([array.cast(pa.string())]).combine_chunks())
        except pa.ArrowException:
            columns.append(
                Column(
                    name,
                    np.zeros(rows),
                    problem=f"its type, {kind}, is neither a number nor text. Leave it out with --features",
                )
            )
            continue
        if is_verbatim(name):
            columns.append(verbatim_column(name, cells))
        else:
            columns += read_spelled([Spelled.of(name, blank_missing(cells, options))], options)
    return assemble(origin, columns, np.arange(1, rows + 1), notes)
