"""SPSS, Stata and SAS files. Their own missing codes are missing, and value labels become levels."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyreadstat

from silofit_client.tables.cells import Stored, interpret
from silofit_client.tables.options import ReadOptions
from silofit_client.tables.sizes import check_cells
from silofit_client.tables.table import Table, assemble
from silofit_client.tables.typed import as_arrow, check_names, stored_array
from silofit_common.errors import InputError
from silofit_common.limits import MAX_LABEL_CHARS
from silofit_common.names import tidy

READERS: dict[str, Callable[..., Any]] = {
    ".sav": pyreadstat.read_sav,
    ".zsav": pyreadstat.read_sav,
    ".dta": pyreadstat.read_dta,
    ".sas7bdat": pyreadstat.read_sas7bdat,
    ".xpt": pyreadstat.read_xport,
}


def read_statistical(path: Path, options: ReadOptions, is_verbatim: Callable[[str], bool]) -> Table:
    read, given = READERS[path.suffix.lower()], {"output_format": "dict", "encoding": options.encoding}
    try:
        _, about = read(path, metadataonly=True, **given)
        check_names(str(path), about.column_names)
        check_cells(path, (about.number_rows or 0) * about.number_columns)
        cells, about = read(path, **given)
        value_labels = about.variable_value_labels | _catalogued(path, about)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, OverflowError, TypeError) as error:
        cure = " Give --encoding, such as windows-1252." * ("encoding" in str(error).lower())
        raise InputError(f"Cannot read {path}: {error}.{cure}") from None
    table, columns = as_arrow(cells, str(path)), []
    for name, array in zip(table.column_names, table.columns, strict=True):
        label = tidy(about.column_names_to_labels.get(name) or "")[:MAX_LABEL_CHARS]
        array = (
            array.cast(pa.float32())
            if about.readstat_variable_types[name] == "float" and array.type == "double"
            else array
        )
        stored = stored_array(name, array, False, is_verbatim, label.encode())
        if not stored.verbatim and value_labels.get(name):
            stored = _labelled(stored, array.to_pylist(), value_labels[name], options)
        columns += interpret([stored], options)
    return assemble(str(path), columns, np.arange(1, len(table) + 1))


def _catalogued(path: Path, about: Any) -> dict[str, dict[Any, str]]:
    """SAS keeps its value labels in a catalogue beside the data."""
    beside = (path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat"))
    if path.suffix.lower() != ".sas7bdat" or not (found := next((each for each in beside if each.is_file()), None)):
        return {}
    formats = pyreadstat.read_sas7bcat(found, output_format="dict")[1].value_labels
    return {name: formats[each] for name, each in about.variable_to_label.items() if each in formats}


def _labelled(stored: Stored, values: list[Any], labels: dict[Any, str], options: ReadOptions) -> Stored:
    """Labels on only some values, such as the ends of a scale, leave it a number."""
    [plain] = interpret([stored], options)
    present = {value for value, missing in zip(values, plain.is_missing.tolist(), strict=True) if not missing}
    if present <= labels.keys():
        texts = pa.array([labels[value] if value in present else None for value in values], pa.string())
        return Stored(
            name=stored.name,
            texts=texts,
            traits=stored.traits | {"coded": plain.numbers if stored.texts is None else None},
        )
    if not (named := [f"{value} is '{labels[value]}'" for value in labels if value in present]):
        return stored
    remark = f"only some values have labels ({', '.join(named[:4])}), so it stays as it is. --na makes a value missing"
    return replace(stored, traits=stored.traits | {"remarks": (remark,)})
