"""Parquet, Arrow, SPSS, Stata and SAS files, and data frames. Their columns have types, so a number is never text.

Value labels become levels, and their codes give the levels' order.
"""

import json
import subprocess
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from silofit_client.tables.cells import Stored, interpret
from silofit_client.tables.column import LONG, Column, blank_out, floats
from silofit_client.tables.header import column_name
from silofit_client.tables.options import ReadOptions
from silofit_client.tables.sizes import check_cells, check_expansion
from silofit_client.tables.table import LEVEL_ORDER, VALUE_LABELS, Table, assemble
from silofit_common.errors import InputError
from silofit_common.limits import MAX_CELL_BYTES, MAX_COLUMNS, MAX_LABEL_CHARS, MAX_LEVELS
from silofit_common.names import spell, tidy

IN_DAYS = "it holds durations, which are read as days"
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
IsVerbatim = Callable[[str], bool]


def check_parquet(path: Path, metadata: Any) -> None:
    schema = metadata.schema.to_arrow_schema()
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    check_names(str(path), schema.names)
    check_cells(path, metadata.num_rows * len(schema))
    check_expansion(path, sum(group.total_byte_size for group in groups) - 8 * metadata.num_rows * len(schema))


def marked_factors(schema: Any) -> set[str]:
    about = schema.metadata or {}
    if b"r" in about:
        return {field.name for field in schema if pa.types.is_dictionary(field.type)}
    columns = json.loads(about.get(b"pandas", "{}")).get("columns", [])
    return {each.get("field_name") for each in columns if each.get("pandas_type") == "categorical"}


def read_parquet(path: Path, options: ReadOptions, is_verbatim: IsVerbatim) -> Table:
    check_parquet(path, metadata := pyarrow.parquet.read_metadata(path))
    categories = marked_factors(schema := metadata.schema.to_arrow_schema())
    texts = [field.name for field in schema if _is_text(field.type) and not is_verbatim(field.name)]

    def stored(file: Any, field: Any) -> Stored:
        if pa.types.is_nested(field.type) and not _is_interval(field.type):
            return _unusable(field.name, metadata.num_rows, field.type)
        array = file.read([field.name], use_threads=False).column(0)  # one at a time, to save memory
        if pa.types.is_dictionary(array.type) and _is_text(array.type.value_type):  # measured before it is expanded
            sizes = (pc.binary_length(chunk.dictionary).take(chunk.indices).sum().as_py() for chunk in array.chunks)
            check_expansion(path, sum(filter(None, sizes)) - 64 * len(array))
        if field.name in categories and pa.types.is_dictionary(field.type):
            array = as_factor(array)
        is_category = field.name in categories or pa.types.is_dictionary(field.type)
        return stored_array(field.name, array, is_category, is_verbatim)

    with pyarrow.parquet.ParquetFile(path, pre_buffer=False, read_dictionary=texts) as file:
        return _table(str(path), (stored(file, field) for field in schema), metadata.num_rows, options)


def read_arrow(path: Path, options: ReadOptions, is_verbatim: IsVerbatim) -> Table:
    """Read the file in which a local run hands a site a table from memory."""
    return read_frame(pa.ipc.open_file(pa.memory_map(str(path))).read_all(), str(path), options, is_verbatim)


def read_statistical(path: Path, options: ReadOptions, is_verbatim: IsVerbatim) -> Table:
    """Read an SPSS, Stata or SAS file, through `readstat.py`. Its own missing codes are missing."""
    arguments = str(path.absolute()), options.encoding or "", options.sheet or ""
    worker = subprocess.run([sys.executable, "-P", "-m", f"{__package__}.readstat", *arguments], capture_output=True)
    if worker.returncode:
        said = worker.stdout.decode(errors="replace") if worker.returncode == InputError.status else ""
        raise InputError(said or f"Cannot read {path}: it is damaged, or does not fit in this machine's memory.")
    return read_frame(pa.ipc.open_stream(worker.stdout).read_all(), str(path), options, is_verbatim)


def read_frame(frame: Any, origin: str, options: ReadOptions, is_verbatim: IsVerbatim) -> Table:
    table = as_arrow(frame, origin)
    check_names(origin, table.column_names)

    def stored(field: Any, array: Any) -> Stored:
        about = field.metadata or {}
        plain = stored_array(field.name, array, pa.types.is_dictionary(field.type), is_verbatim, about.get(b"label"))
        if LEVEL_ORDER in about:
            plain = replace(plain, traits=plain.traits | {"order": tuple(json.loads(about[LEVEL_ORDER]))})
        if VALUE_LABELS not in about or plain.verbatim:
            return plain
        return labelled(plain, array.to_pylist(), dict(json.loads(about[VALUE_LABELS])), options)

    return _table(origin, map(stored, table.schema, table.columns), len(table), options)


def as_arrow(frame: Any, origin: str) -> Any:
    """Convert a pandas frame, a mapping of names to columns, or anything else that Arrow takes as a table."""
    try:
        if not hasattr(frame, "items"):
            return pa.table(frame)
        names = [str(name) for name, _ in frame.items()]
        arrays = [_to_arrow(cells) for _, cells in frame.items()]
    except (TypeError, ValueError) as error:
        raise InputError(f"{origin} is neither a path nor a data frame ({error}).") from None
    if len({len(array) for array in arrays}) != 1:
        raise InputError(f"{origin} has no columns, or columns of different lengths.")
    return pa.table(arrays, names=names)


def _to_arrow(cells: Any) -> Any:
    try:
        array = cells if isinstance(cells, pa.ChunkedArray) else pa.array(cells, from_pandas=True)
        return as_factor(array) if str(getattr(cells, "dtype", "")) == "category" else array
    except (pa.ArrowException, OverflowError):  # such as numbers and text in one column
        return pa.array([None if cell is None or str(cell) in ("<NA>", "NaT") else str(cell) for cell in cells])


def check_names(origin: str, names: list[str]) -> None:
    if len(names) > MAX_COLUMNS or any(len(name) > MAX_LABEL_CHARS for name in names):
        raise InputError(f"{origin} has over {MAX_COLUMNS:,} columns, or a name of over {MAX_LABEL_CHARS} characters.")


def _table(origin: str, stored: Iterable[Stored], rows: int, options: ReadOptions) -> Table:
    """Build a table, judging each column alone: the others' types say nothing about how its texts are spelled."""
    columns: list[Column] = [column for each in stored for column in interpret([each], options)]
    if any(len(column.numbers) != rows for column in columns):
        raise InputError(f"{origin} is damaged: its columns differ in length.")
    return assemble(origin, columns, np.arange(1, rows + 1))


def stored_array(
    name: str, array: Any, is_category: bool, is_verbatim: IsVerbatim, label: bytes | None = None
) -> Stored:
    name = column_name(name)
    array = pa.chunked_array([array]) if isinstance(array, pa.Array) else array
    traits: dict[str, Any] = {"typed_category": is_category, "label": label and label.decode()}
    if pa.types.is_dictionary(array.type):
        traits["order"] = _stored_order(array) if is_category else ()
        array = pa.chunked_array([each.dictionary.take(each.indices) for each in array.chunks], array.type.value_type)
    array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    if isinstance(array.type, pa.UuidType):
        array = pa.array([each and str(each) for each in array.to_pylist()], pa.string())
    kind = array.type
    if pa.types.is_duration(kind):
        days = floats(array.cast(pa.int64())) / (86400 * _TICKS_PER_SECOND[kind.unit])
        return Stored(name=name, numbers=days, traits=traits | {"remarks": (IN_DAYS,)})
    if getattr(kind, "extension_name", "") == "pandas.period":
        texts = pa.array([str(each) for each in array.to_pandas()], pa.string())
        return Stored(name=name, texts=blank_out(texts, array.is_null()), verbatim=is_verbatim(name), traits=traits)
    if _is_interval(kind):
        return Stored(name=name, texts=_interval_texts(array), traits=traits | {"typed_category": True})
    try:
        if _is_number(kind) and not is_verbatim(name):
            numbers = floats(array.cast(pa.string()) if pa.types.is_decimal(kind) else array)
            if not pa.types.is_floating(kind) and (is_long := np.abs(numbers) >= LONG).any():
                traits["digits"] = blank_out(array.cast(pa.string()), ~is_long)
            return Stored(name=name, numbers=numbers, traits=traits | {"single": pa.types.is_float32(kind)})
        if pa.types.is_floating(kind) and np.all(np.nan_to_num(floats(array)) % 1 == 0):
            array = pa.array(floats(array), from_pandas=True).cast(pa.int64())  # ids that a gap turned into floats
        texts = array.cast(pa.string())
    except pa.ArrowException:
        return _unusable(name, len(array), kind)
    if (pc.max(pc.binary_length(texts)).as_py() or 0) > MAX_CELL_BYTES:
        problem = f"a cell is over the limit of {MAX_CELL_BYTES:,} bytes. Leave it out with --features"
        return Stored(name=name, numbers=np.zeros(len(texts)), traits={"problem": problem})
    traits["typed_category"] &= not pa.types.is_temporal(kind)
    return Stored(name=name, texts=texts, verbatim=is_verbatim(name), traits=traits)


def labelled(stored: Stored, values: list[Any], labels: dict[Any, str], options: ReadOptions) -> Stored:
    """Turn the codes into their labels. Labels on only some values, such as the ends of a scale, leave it a number."""
    [plain] = interpret([stored], options)
    has_codes = stored.texts is None
    labels = {code: label for code, label in labels.items() if isinstance(code, str) != has_codes}
    present = {value for value, missing in zip(values, plain.is_missing.tolist(), strict=True) if not missing}
    traits = stored.traits | ({"value_labels": labels} if has_codes else {})
    if present <= labels.keys():
        texts = pa.array([labels[value] if value in present else None for value in values], pa.string())
        traits = {"order": tuple(tidy(labels[code]) for code in sorted(labels))} | traits
        return Stored(name=stored.name, texts=texts, traits=traits | ({"coded": plain.numbers} if has_codes else {}))
    if not (named := [f"{value} is '{labels[value]}'" for value in labels if value in present]):
        return stored
    cure = "If the others mean missing, give each as a --missing-marker, and the labels become levels"
    remark = f"only some values have labels ({', '.join(named[:4])}), so it is read as it is stored. {cure}"
    return replace(stored, traits=traits | {"remarks": (remark,)})


def _stored_order(array: Any) -> tuple[str, ...]:
    """Return the order of a factor's levels. A dictionary that only saves space lists them as they appear."""
    if array.type.ordered:  # the fullest list of levels leads
        array = pa.chunked_array(sorted(array.chunks, key=lambda each: -len(each.dictionary)), array.type)
    if not array.num_chunks or len((array := array.unify_dictionaries()).chunk(0).dictionary) > MAX_LEVELS:
        return ()
    dictionary = array.chunk(0).dictionary
    levels = (_interval_texts(dictionary) if _is_interval(dictionary.type) else dictionary).drop_null().to_pylist()
    appearing = pc.unique(pa.chunked_array([each.indices for each in array.chunks]).drop_null()).to_pylist()
    if not array.type.ordered and (appearing == list(range(len(levels))) or _is_sorted(dictionary)):
        return ()
    return tuple(spell(level) if isinstance(level, int | float) else tidy(str(level)) for level in levels)


def _is_sorted(dictionary: Any) -> bool:
    # As the levels of a factor are if nobody chose their order.
    return not _is_interval(dictionary.type) and bool(dictionary.equals(dictionary.take(pc.sort_indices(dictionary))))


def as_factor(array: Any) -> Any:
    """Return a column that pandas or R marks as a category. The order of its levels counts, unless it is sorted."""
    if not pa.types.is_dictionary(array.type):
        return pc.dictionary_encode(array)
    chunks = array.chunks if isinstance(array, pa.ChunkedArray) else [array]
    if array.type.ordered or all(_is_sorted(each.dictionary) for each in chunks):
        return array
    return pa.chunked_array([pa.DictionaryArray.from_arrays(c.indices, c.dictionary, ordered=True) for c in chunks])


def _unusable(name: str, rows: int, kind: Any) -> Stored:
    problem = f"its type, {kind}, is neither a number nor text. Leave it out with --features"
    return Stored(name=name, numbers=np.zeros(rows), traits={"problem": problem})


def _is_text(kind: Any) -> bool:
    return any(test(kind) for test in (pa.types.is_string, pa.types.is_large_string, pa.types.is_binary))


def _is_number(kind: Any) -> bool:
    types = pa.types
    return any(test(kind) for test in (types.is_floating, types.is_integer, types.is_boolean, types.is_decimal))


def _is_interval(kind: Any) -> bool:
    """Return whether this is the type that `pandas.cut` makes."""
    kind = getattr(kind, "storage_type", kind)
    return bool(pa.types.is_struct(kind)) and [field.name for field in kind] == ["left", "right"]


def _interval_texts(array: Any) -> Any:
    """Return the intervals as pandas writes them in a CSV file."""
    opens, closes = {"left": ("[", ")"), "both": ("[", "]"), "neither": ("(", ")")}.get(
        getattr(array.type, "closed", ""), ("(", "]")
    )
    ends = getattr(array, "storage", array).to_pylist()
    return pa.array([each and f"{opens}{each['left']}, {each['right']}{closes}" for each in ends], pa.string())
