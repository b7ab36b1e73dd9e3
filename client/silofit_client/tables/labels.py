"""Value labels, as SPSS, Stata and SAS keep them: a word for each code, and the codes give the levels' order."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from silofit_client.tables.cells import Stored, interpret
from silofit_client.tables.options import ReadOptions
from silofit_common.names import tidy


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


def catalogue_beside(path: Path) -> Path | None:
    """Return the file in which SAS keeps this table's value labels, if there is one."""
    beside = (path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat"))
    return next((each for each in beside if each.is_file()), None) if path.suffix.lower() == ".sas7bdat" else None
