"""Parquet files and folders, a batch of rows at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from silofit_client.tables.options import PARQUET_ENDINGS, ReadOptions
from silofit_client.tables.table import Table
from silofit_client.tables.typed import IsVerbatim, as_factor, check_parquet, marked_factors, read_frame
from silofit_common.errors import InputError

_NOTE_ENDINGS = (".md", ".txt", ".json", ".yaml", ".yml", ".crc", ".db", ".ini")
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_LOGS = ("_delta_log", ".hoodie")  # which say what files count, among those of older versions


def parquet_files(path: Path) -> dict[Path, dict[str, str | None]]:
    """Return each file, with the columns that its subfolders give it: year=2020 gives its rows that year."""
    if not path.is_dir():
        return {path: {}}
    if any((path / name).exists() for name in _LOGS):
        raise InputError(
            f"{path} is a Delta or Hudi table, whose files also hold deleted rows. Write it as plain Parquet."
        )
    files = sorted(file for file in _files_under(path, ()) if file.suffix.lower() not in _NOTE_ENDINGS)
    if len({file.resolve() for file in files}) < len(files):
        raise InputError(f"{path} reaches one file by two links, so its rows would count twice. Remove one link.")
    others = [file for file in files if file.suffix.lower() not in PARQUET_ENDINGS]
    if len(others) == len(files):
        raise InputError(f"{path} is a folder, not a table, and it holds no Parquet file.")
    if others:
        raise InputError(f"{others[0]} is among Parquet files. End its name in .parquet if it is one, or else move it.")
    return {file: _cells_named_by(file.parent.relative_to(path)) for file in files}


def _cells_named_by(subfolders: Path) -> dict[str, str | None]:
    """Return the cells that folders such as icd=0389 give. They stay text, so that 0389 is not 389."""
    pairs = (name.split("=", 1) for name in subfolders.parts if "=" in name)
    return {unquote(column): None if cell == _NO_VALUE else unquote(cell) for column, cell in pairs}


def _files_under(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """Yield the files, following links, without a writer's own notes such as Spark's _SUCCESS."""
    if folder.resolve() in above:
        raise InputError(f"{folder} is a link to a folder that holds it.")
    for each in folder.iterdir():
        if each.name.startswith(("_", ".")) and "=" not in each.name:
            continue
        if not each.exists():
            raise InputError(f"{each} is a link to something that is not there.")
        yield from _files_under(each, (*above, folder.resolve())) if each.is_dir() else [each]


def parquet_cells(path: Path) -> int:
    return sum(
        (each := pyarrow.parquet.read_metadata(file)).num_rows * each.num_columns for file in parquet_files(path)
    )


def parquet_batches(path: Path, cells: int) -> Iterator[Any]:
    """Yield Arrow tables of about so many cells."""
    first: list[str] = []
    for file, fixed in parquet_files(path).items():
        check_parquet(file, pyarrow.parquet.read_metadata(file))
        with pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=2**16) as opened:
            schema = opened.schema_arrow
            names = [*schema.names, *fixed]
            first = first or names
            if odd := set(names) ^ set(first):
                raise InputError(f"{file} differs from the folder's first file in the column '{min(odd)}'.")
            categories = marked_factors(schema)
            for batch in opened.iter_batches(max(cells // len(names), 1), use_threads=False):
                columns = dict(zip(schema.names, batch.columns, strict=True))
                columns |= {name: as_factor(columns[name]) for name in categories & columns.keys()}
                columns |= {name: pa.repeat(value, len(batch)).cast(pa.string()) for name, value in fixed.items()}
                yield pa.table({name: columns[name] for name in first})


def joined(batches: Iterable[Any], origin: str) -> Any:
    if not (tables := list(batches)):
        raise InputError(f"{origin} has no rows.")
    for index, name in enumerate(tables[0].column_names):
        kinds = {table.field(index).type for table in tables}
        if len(kinds) > 1 and (factors := list(filter(pa.types.is_dictionary, kinds))):
            shared = pa.dictionary(pa.int32(), factors[0].value_type, any(kind.ordered for kind in factors))
            tables = [table.set_column(index, name, _encoded(table.column(index), shared)) for table in tables]
    return pa.concat_tables(tables, promote_options="permissive")


def _encoded(array: Any, kind: Any) -> Any:
    """Return the column as a dictionary of this type, since writers differ on whether they keep text as one."""
    coded = array if pa.types.is_dictionary(array.type) else pc.dictionary_encode(array.cast(kind.value_type))
    chunks = [
        pa.DictionaryArray.from_arrays(
            each.indices.cast(pa.int32()), each.dictionary.cast(kind.value_type), ordered=kind.ordered
        )
        for each in coded.chunks
    ]
    return pa.chunked_array(chunks, kind)


def read_folder(path: Path, options: ReadOptions, is_verbatim: IsVerbatim) -> Table:
    return read_frame(joined(parquet_batches(path, 2**24), str(path)), str(path), options, is_verbatim)
