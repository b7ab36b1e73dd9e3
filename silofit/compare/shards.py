"""One file for each site."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from silofit.compare import shifts
from silofit.predict.prediction import cells_of
from silofit_client.rows.usable import usable_column
from silofit_client.tables.reading import Source
from silofit_common.console import Say
from silofit_common.errors import InputError
from silofit_common.figures import number
from silofit_common.files import csv_bytes, write_atomically
from silofit_common.names import listing
from silofit_common.statistics.request import local_faults
from silofit_common.text_table import TextTable


@dataclass(frozen=True)
class Shards:
    target: str
    tables: list[dict[str, Any]]  # each site's columns
    truth: dict[str, Any] | None = None

    @property
    def named(self) -> dict[str, dict[str, Any]]:
        return {site_label(index, len(self.tables)): table for index, table in enumerate(self.tables)}


def site_label(index: int, sites: int) -> str:
    return f"site-{index + 1:0{len(str(sites))}}"


def split_table(source: Source, target: str, sites: int, strengths: shifts.Strengths, seed: int, say: Say) -> Shards:
    table = source.read()
    if source.options.recode or source.options.multiply:
        raise InputError("partition copies the cells as they are, so it takes no --recode or --multiply.")
    for note in table.notes:
        say(note)
    with local_faults(table.origin):
        column = usable_column(table, table[target].name, categorical=False)
        numeric = [
            usable_column(table, c.name, False)
            for c in table.columns.values()
            if c.kind == "number" and c.name != column.name
        ]
    if column.kind == "empty":
        raise InputError(f"The target '{column.name}' is empty.")
    if not numeric and strengths.keys() & {"covariate", "concept-drift"}:
        raise InputError("Covariate shift and concept drift need a numeric column besides the target.")
    features = np.array([c.numbers for c in numeric]).reshape(len(numeric), len(table)).T
    y = column.numbers
    cells = {name: np.array(texts, dtype=object) for name, texts in cells_of(source).items()}
    dealt = shifts.deal(features, y, sites, strengths, seed)
    tables = [{name: texts[rows] for name, texts in cells.items()} for rows in dealt]
    if "concept-shift" in strengths:
        say(f"Concept shift alters the values of '{column.name}', so the shards no longer hold the real data.")
        changes = zip(*shifts.concept_shift(features, y, sites, strengths["concept-shift"], seed), strict=True)
        filled = np.where(np.isnan(features), np.nanmean(features, axis=0), features)
        for shard, rows, (intercept, slopes) in zip(tables, dealt, changes, strict=True):
            shard[column.name] = y[rows] + intercept + filled[rows] @ slopes
    if "concept-drift" in strengths:
        say(
            f"Concept drift alters the values of {listing(c.name for c in numeric)}, so the shards no "
            "longer hold the real data."
        )
        for shard, rows, offsets in zip(
            tables, dealt, shifts.drift(features, sites, strengths["concept-drift"], seed), strict=True
        ):
            shard |= {c.name: c.numbers[rows] + offset for c, offset in zip(numeric, offsets, strict=True)}
    return Shards(column.name, tables)


def check_folder(out: Path, overwrite: bool, source: Path | None) -> None:
    earlier = [path.resolve() for path in out.glob("site-*.csv")]
    if earlier and not overwrite:
        raise InputError(f"{out} holds shards. Choose another --out, or replace them with --overwrite.")
    if source and source.resolve() in earlier:
        raise InputError(f"{source} is one of the shards that would be replaced. Choose another --out.")


def write_shards(shards: Shards, out: Path) -> str:
    """Write a file for each site, and return a table of them."""
    for path in (*out.glob("site-*.csv"), out / "truth.json"):
        path.unlink(missing_ok=True)
    lines = []
    for name, columns in shards.named.items():
        write_table(out / f"{name}.csv", columns)
        target = np.ma.masked_invalid([float(cell) if cell != "" else np.nan for cell in columns[shards.target]])
        lines.append(
            [
                str(out / f"{name}.csv"),
                f"{len(target):,}",
                *(number(float(np.ma.filled(each, np.nan)), 4) for each in (target.mean(), target.std())),
            ]
        )
    if shards.truth is not None:
        write_atomically(out / "truth.json", json.dumps(shards.truth, indent=1).encode())
    return TextTable(["file", "rows", f"mean of {shards.target}", "sd"], lines).as_text()


def write_table(path: Path, columns: dict[str, Any]) -> None:
    cells = (["" if cell != cell else cell for cell in np.asarray(column).tolist()] for column in columns.values())
    write_atomically(path, csv_bytes([list(columns), *zip(*cells, strict=True)]))
