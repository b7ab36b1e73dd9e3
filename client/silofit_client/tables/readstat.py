"""Turns an SPSS, Stata or SAS file into an Arrow stream on standard output.

It runs as a process of its own, because a damaged file can crash the C library that reads it.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyreadstat

from silofit_client.tables.sizes import check_cells
from silofit_common.errors import InputError

READERS: dict[str, Callable[..., Any]] = {
    ".sav": pyreadstat.read_sav,
    ".zsav": pyreadstat.read_sav,
    ".dta": pyreadstat.read_dta,
    ".sas7bdat": pyreadstat.read_sas7bdat,
    ".xpt": pyreadstat.read_xport,
}


def as_table(path: Path, encoding: str | None) -> Any:
    read = READERS[path.suffix.lower()]
    given = {"output_format": "dict", "encoding": encoding}
    _, about = read(path, metadataonly=True, **given)
    check_cells(path, (about.number_rows or 0) * about.number_columns)
    cells, about = read(path, **given)
    arrays = {name: pa.array(values, from_pandas=True) for name, values in cells.items()}
    for name, kind in about.readstat_variable_types.items():
        if kind == "float" and arrays[name].type == pa.float64():
            arrays[name] = arrays[name].cast(pa.float32())
    value_labels = {
        name: list(each.items()) for name, each in (about.variable_value_labels | _catalogued(path, about)).items()
    }
    return pa.table(
        arrays, metadata={"about": json.dumps({"labels": about.column_names_to_labels, "value_labels": value_labels})}
    )


def _catalogued(path: Path, about: Any) -> dict[str, dict[Any, str]]:
    """SAS keeps its value labels in a catalogue beside the data."""
    beside = (path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat"))
    if path.suffix.lower() != ".sas7bdat" or not (found := next((each for each in beside if each.is_file()), None)):
        return {}
    formats = pyreadstat.read_sas7bcat(found, output_format="dict")[1].value_labels
    return {name: formats[each] for name, each in about.variable_to_label.items() if each in formats}


def main(path: Path, encoding: str) -> int:
    try:
        table = as_table(path, encoding or None)
    except (InputError, pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        cure = " Give --encoding, such as windows-1252." * ("cod" in str(error).lower())
        sys.stdout.buffer.write(
            (str(error) if isinstance(error, InputError) else f"Cannot read {path}: {error}.{cure}").encode()
        )
        return InputError.status
    with pa.ipc.new_stream(sys.stdout.buffer, table.schema) as stream:
        stream.write_table(table)
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2]))
