"""SPSS, Stata and SAS files. Their own missing codes are missing, and value labels become levels."""

import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from silofit_client.tables.cells import Stored, interpret
from silofit_client.tables.options import ReadOptions
from silofit_client.tables.table import Table, assemble
from silofit_client.tables.typed import check_names, stored_array
from silofit_common.errors import InputError
from silofit_common.limits import MAX_LABEL_CHARS
from silofit_common.names import tidy


def read_statistical(path: Path, options: ReadOptions, is_verbatim: Callable[[str], bool]) -> Table:
    command = [sys.executable, "-P", "-m", f"{__package__}.readstat", str(path.absolute()), options.encoding or ""]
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
            stored = _labelled(stored, array.to_pylist(), value_labels[name], options)
        columns += interpret([stored], options)
    return assemble(str(path), columns, np.arange(1, len(table) + 1))


def _labelled(stored: Stored, values: list[Any], labels: dict[Any, str], options: ReadOptions) -> Stored:
    """Labels on only some values, such as the ends of a scale, leave it a number."""
    [plain] = interpret([stored], options)
    present = {value for value, missing in zip(values, plain.is_missing.tolist(), strict=True) if not missing}
    if present <= labels.keys():
        texts = pa.array([labels[value] if value in present else None for value in values], pa.string())
        codes = {"coded": plain.numbers, "value_labels": labels} if stored.texts is None else {}
        return Stored(name=stored.name, texts=texts, traits=stored.traits | codes)
    if not (named := [f"{value} is '{labels[value]}'" for value in labels if value in present]):
        return stored
    cure = "If the others mean missing, give each as a --missing-marker, and the labels become levels"
    remark = f"only some values have labels ({', '.join(named[:4])}), so it is read as it is stored. {cure}"
    return replace(stored, traits=stored.traits | {"remarks": (remark,)})
