"""Parquet files and folders, a batch of rows at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from silofit_client.tables.options import PARQUET_ENDINGS, ReadOptions
from silofit_client.tables.table import Table
from silofit_client.tables.typed import IsVerbatim, check_parquet, pandas_categories, read_frame
from silofit_common.errors import InputError

_NOTE_ENDINGS = (".md", ".txt", ".json", ".yaml", ".yml", ".crc", ".db", ".ini")
_LOGS = ("_delta_log", ".hoodie")  # which say what files count, among those of older versions


def parquet_files(path: Path) -> dict[Path, dict[str, Any]]:
    """Each file, with the columns that its subfolders give it: year=2020 gives its rows that year."""
    if not path.is_dir():
        return {path: {}}
    import pyarrow.dataset as ds  # it loads pandas, which a site with one file is spared

    if any((path / name).exists() for name in _LOGS):
        raise InputError(
            f"{path} is a Delta or Hudi table, whose files also hold deleted rows. Write it as plain Parquet."
        )
    # Arrow leaves out a writer's own notes, such as Spark's _SUCCESS. With a schema given, it opens no file yet.
    listed = map(Path, ds.dataset(path, schema=pa.schema([])).files)
    files = sorted(file for file in listed if file.suffix.lower() not in _NOTE_ENDINGS)
    others = [file for file in files if file.suffix.lower() not in PARQUET_ENDINGS]
    if len(others) == len(files):
        raise InputError(f"{path} is a folder, not a table, and it holds no Parquet file.")
    if others:
        raise InputError(f"{others[0]} is among Parquet files. End its name in .parquet if it is one, or else move it.")
    folder = ds.dataset(files, partitioning="hive", partition_base_dir=str(path))
    return {Path(each.path): ds.get_partition_keys(each.partition_expression) for each in folder.get_fragments()}


def parquet_cells(path: Path) -> int:
    return sum(
        (each := pyarrow.parquet.read_metadata(file)).num_rows * each.num_columns for file in parquet_files(path)
    )


def parquet_batches(path: Path, cells: int) -> Iterator[Any]:
    """Arrow tables of about so many cells."""
    first: list[str] = []
    for file, fixed in parquet_files(path).items():
        check_parquet(file, pyarrow.parquet.read_metadata(file))
        with pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=2**16) as opened:
            schema = opened.schema_arrow
            names = [*schema.names, *fixed]
            first = first or names
            if odd := set(names) ^ set(first):
                raise InputError(f"{file} differs from the folder's first file in the column '{min(odd)}'.")
            categories = pandas_categories(schema)
            for batch in opened.iter_batches(max(cells // len(names), 1), use_threads=False):
                columns = dict(zip(schema.names, batch.columns, strict=True))
                columns |= {name: pc.dictionary_encode(columns[name]) for name in categories & columns.keys()}
                columns |= {name: pa.repeat(value, len(batch)).cast(pa.string()) for name, value in fixed.items()}
                yield pa.table({name: columns[name] for name in first})


def joined(batches: Iterable[Any], origin: str) -> Any:
    if not (tables := list(batches)):
        raise InputError(f"{origin} has no rows.")
    return pa.concat_tables(tables, promote_options="permissive")


def read_folder(path: Path, options: ReadOptions, is_verbatim: IsVerbatim) -> Table:
    return read_frame(joined(parquet_batches(path, 2**24), str(path)), str(path), options, is_verbatim)
