"""SPSS, Stata and SAS files. Their own missing codes are missing, and value labels become levels."""

import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa

from silofit_client.tables.cells import interpret
from silofit_client.tables.labels import labelled
from silofit_client.tables.options import ReadOptions
from silofit_client.tables.table import Table, assemble
from silofit_client.tables.typed import check_names, stored_array
from silofit_common.errors import InputError
from silofit_common.limits import MAX_LABEL_CHARS
from silofit_common.names import tidy


def read_statistical(path: Path, options: ReadOptions, is_verbatim: Callable[[str], bool]) -> Table:
    command = [
        sys.executable,
        "-P",
        "-m",
        f"{__package__}.readstat",
        str(path.absolute()),
        options.encoding or "",
        options.sheet or "",
    ]
    worker = subprocess.run(command, capture_output=True, check=False)
    if worker.returncode:
        said = worker.stdout.decode(errors="replace") if worker.returncode == InputError.status else ""
        raise InputError(said or f"Cannot read {path}: it is damaged, or does not fit in this machine's memory.")
    table = pa.ipc.open_stream(worker.stdout).read_all()
    columns = []
    check_names(str(path), table.column_names)
    about = json.loads(table.schema.metadata[b"about"])
    value_labels = {name: dict(pairs) for name, pairs in about["value_labels"].items()}
    for name, array in zip(table.column_names, table.columns, strict=True):
        label = tidy(about["labels"].get(name) or "")[:MAX_LABEL_CHARS]
        stored = stored_array(name, array, False, is_verbatim, label.encode())
        if not stored.verbatim and value_labels.get(name):
            stored = labelled(stored, array.to_pylist(), value_labels[name], options)
        columns += interpret([stored], options)
    return assemble(str(path), columns, np.arange(1, len(table) + 1))
