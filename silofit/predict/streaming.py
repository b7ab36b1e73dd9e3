"""Writing predictions, and scoring large tables a batch at a time with Arrow's writers."""

import gzip
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from silofit.predict.prediction import Scorer, as_the_model_sees_it, terms_of, with_known_markers
from silofit_client.tables.column import Column
from silofit_client.tables.reading import READERS, Source
from silofit_common.console import Say
from silofit_common.errors import InputError
from silofit_common.files import csv_bytes, replacing, write_atomically
from silofit_common.names import as_number, counted, key, spell
from silofit_common.results.model import ModelFile

FEWEST_CELLS = 2**20
BATCH_CELLS = 2**20
_LOOKS_LIKE_A_FORMULA = r"^[=+\-@\t\r]"
_PLAIN_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"


def streams(model: ModelFile, sources: Sequence[Source]) -> bool:
    """Return whether these are large files of the same columns that need no join."""
    if model.needs_every_party or not all(each.has_more_cells_than(0) for each in sources):
        return False
    if not any(each.has_more_cells_than(FEWEST_CELLS // len(sources)) for each in sources):
        return False
    heads = [next(each.batches(1000), None) for each in sources]
    return len({head and tuple(head[0].names) for head in heads}) == 1 and all(
        head and len(head[0].columns) == len(head[1]) for head in heads
    )


def scored_batches(model: ModelFile, sources: Sequence[Source], scorer: Scorer, say: Say) -> Iterator[Any]:
    for source in (with_known_markers(model, each) for each in sources):
        counts = Counter[str]()
        origin = ""
        for table, stored in source.batches(BATCH_CELLS):
            cleaned = as_the_model_sees_it(model, source, table)
            origin = table.origin
            scores = scorer.scores(terms_of(model, cleaned, say, counts=counts))
            wanted = scorer.wanted(cleaned)
            names = [f"input {name}" if key(name) in scorer.added else name for name in table.names]
            columns = [
                *map(_as_written, table.columns.values(), stored),
                *(pa.array(each, from_pandas=True) for each in scores),
            ]
            batch = pa.table(columns, names=[*names, *scorer.added])
            yield batch if wanted.all() else batch.filter(wanted)
        for trouble, count in counts.items():
            say(f"{origin}: {counted(count, 'row')} {trouble}")


def _as_written(column: Column, stored: Any) -> Any:
    """Return the column as it was, but with decimal commas and the like in plain form."""
    stored = stored.cast(stored.type.value_type) if pa.types.is_dictionary(stored.type) else stored
    if not pa.types.is_string(stored.type) or column.kind not in ("number", "mixed") or column.problem:
        return stored
    with suppress(pa.ArrowInvalid):
        stored.cast(pa.float64())
        return stored
    plain = pc.or_(pc.match_substring_regex(stored, _PLAIN_NUMBER), pa.array(np.isnan(column.numbers)))
    return pc.if_else(plain, stored, pa.array(column.numbers).cast(pa.string()))


def _inert(cells: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run."""
    if not (pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)):
        return pa.nulls(len(cells), pa.string()) if pa.types.is_nested(cells.type) else cells
    with suppress(pa.ArrowInvalid):
        cells.cast(pa.float64())
        return cells
    risky = pc.and_not(
        pc.match_substring_regex(cells, _LOOKS_LIKE_A_FORMULA), pc.match_substring_regex(cells, _PLAIN_NUMBER)
    )
    return pc.if_else(risky, pc.utf8_replace_slice(cells, 0, 0, "'"), cells)


def _lines(batch: Any, separator: str) -> Any:
    batch = pa.table([_inert(each) for each in batch.columns], names=batch.column_names)
    for style in ("none", "needed"):  # Arrow's "needed" quotes every text, and its "none" fails on one that needs it
        with suppress(pa.ArrowInvalid):
            options = pyarrow.csv.WriteOptions(include_header=False, delimiter=separator, quoting_style=style)
            pyarrow.csv.write_csv(batch, sink := pa.BufferOutputStream(), options)
            return sink.getvalue()
    raise InputError("A column cannot be written as text. Write to a .parquet file instead.")


def write_text(file: IO[bytes] | gzip.GzipFile, batches: Iterable[Any], separator: str = ",") -> None:
    for index, batch in enumerate(batches):
        if not index:
            file.write(csv_bytes([batch.column_names], separator))
        file.write(_lines(batch, separator))


def write_batches(path: Path, batches: Iterator[Any]) -> None:
    endings = output_endings(path)
    with replacing(path) as file:
        if endings[-1] in (".parquet", ".pq"):
            with pyarrow.parquet.ParquetWriter(file, (first := next(batches)).schema) as writer:
                for batch in chain([first], batches):
                    writer.write_table(batch.cast(first.schema))
            return
        with gzip.GzipFile(fileobj=file, mode="wb") if endings[-1] == ".gz" else nullcontext(file) as text:
            write_text(text, batches, "\t" if ".tsv" in endings else ",")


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
    """Return the cells as numbers, unless that would lose something, as it would for the id 007."""
    numbers = [as_number(str(cell)) for cell in cells]
    if all(
        cell == "" or (number is not None and not _is_code(str(cell), number))
        for cell, number in zip(cells, numbers, strict=True)
    ):
        return pa.array(numbers, pa.float64())
    return pa.array([cell or None for cell in cells], pa.string())


def _is_code(text: str, number: float) -> bool:
    return text.isdecimal() and text != spell(number)
