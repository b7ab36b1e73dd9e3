"""Reading a job or a study, with the files that it names. A path in it is taken from the folder of its own file."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from silofit_common.errors import InputError
from silofit_common.files import read_toml
from silofit_common.results.loading import load_model
from silofit_common.results.model import ModelFile
from silofit_common.results.studies import options_of
from silofit_common.spec.options import Options
from silofit_common.spec.standard import is_written_out, written_out
from silofit_common.spec.study import Study, study_of


def read_study(config: Path | None, **options: Any) -> Study:
    folder = config.parent if config and not options.get("validate") else Path()
    models: dict[str, ModelFile] = {}

    def stored_model(name: str) -> Options:
        models[name] = load_model(folder / name)
        return options_of(models[name])

    found = study_of(keys_of(config) if config else {}, str(config), stored_model, _with_standard(options, Path()))
    return replace(found, models={name: model.to_json() for name, model in models.items()})


def keys_of(config: Path) -> dict[str, Any]:
    """Return the file's keys, with each standard population in the place of its file's name."""
    keys = _with_standard(read_toml(config), config.parent)
    if isinstance(analyses := keys.get("analysis"), list):
        keys["analysis"] = [
            _with_standard(each, config.parent) if isinstance(each, dict) else each for each in analyses
        ]
    return keys


def _with_standard(keys: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    return {
        name: _population_in(folder / value)
        if name.lower() == "standard" and isinstance(value, str | Path) and not is_written_out(str(value))
        else value
        for name, value in keys.items()
    }


def _population_in(path: Path) -> str:
    from silofit_client.tables.reading import Source

    table = Source(path).read()
    if "from" not in table or "population" not in table:
        raise InputError(f"A standard population has the columns 'from' and 'population', and {path} lacks one.")
    starts, people = (table[name] for name in ("from", "population"))
    if starts.is_word.any() or people.is_word.any() or np.isnan([starts.numbers, people.numbers]).any():
        raise InputError(f"In {path}, 'from' and 'population' need a number in every row. 'from' is a band's start.")
    return written_out(zip(starts.numbers.tolist(), people.numbers.tolist(), strict=True))
