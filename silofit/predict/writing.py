"""Scored rows as a file of the kind that its name says."""

import gzip
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from silofit_client.tables.reading import READERS
from silofit_common.errors import InputError
from silofit_common.files import csv_bytes, write_atomically
from silofit_common.names import as_number, spell


def output_endings(path: Path) -> list[str]:
    endings = [each.lower() for each in path.suffixes[-2:]] or [""]
    if READERS.get(endings[-1], READERS[".csv"]) not in (READERS[".csv"], READERS[".parquet"]):
        raise InputError(f"--out cannot write {endings[-1]} files. Choose .csv, .tsv, .csv.gz or .parquet.")
    return endings


def write_scores(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    endings = output_endings(path)
    if endings[-1] in (".parquet", ".pq"):
        names, *body = rows
        table = pa.table([_array(cells) for cells in zip(*body, strict=True)], names=list(names))
        pyarrow.parquet.write_table(table, sink := pa.BufferOutputStream())
        data = sink.getvalue().to_pybytes()
    else:
        data = csv_bytes(rows, "\t" if ".tsv" in endings else ",")
    write_atomically(path, gzip.compress(data) if endings[-1] == ".gz" else data)


def _array(cells: Sequence[Any]) -> Any:
    """Numbers, unless that would lose something, as it would for the id 007."""
    numbers = [as_number(str(cell)) for cell in cells]
    if all(
        cell == "" or (number is not None and not _is_code(str(cell), number))
        for cell, number in zip(cells, numbers, strict=True)
    ):
        return pa.array(numbers, pa.float64())
    return pa.array([cell or None for cell in cells], pa.string())


def _is_code(text: str, number: float) -> bool:
    return text.isdecimal() and text != spell(number)
