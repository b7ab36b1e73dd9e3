"""Reading a study whose analyses may validate stored models."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from silofit_common.formula.formula import formula_text, parse_formula
from silofit_common.names import key
from silofit_common.results.loading import load_model
from silofit_common.results.model import ModelFile
from silofit_common.spec import study
from silofit_common.spec.options import Options


def read_study(config: Path | None, **options: Any) -> study.Study:
    """Read a study, and the models that it validates. A model's path is taken from the folder of the study's file."""
    folder = config.parent if config and not options.get("validate") else Path()
    models: dict[str, ModelFile] = {}

    def stored_model(name: str) -> Options:
        models[name] = load_model(folder / name)
        return options_of(models[name])

    found = study.read_study(config, stored_model, **options)
    return replace(found, models={name: model.to_json() for name, model in models.items()})


def options_of(model: ModelFile) -> Options:
    """Return a stored model's options, with the columns, categories and codes that it was fitted with."""
    options = model.options
    compared = [name for name, kind in model.column_types.items() if kind == "levels"]
    changes: dict[str, Any] = {
        "categorical": tuple(dict.fromkeys(name for name in (*model.levels, *compared) if name not in model.derived)),
        "codes": model.cleaning.codes,
    }
    if options.formula is None:
        changes["features"] = tuple(model.columns)
    elif (formula := parse_formula(options.formula)).has_dot:
        named = {key(column) for column in formula.columns}
        plain = [term.column for term in model.terms.values() if term.column not in model.derived]
        others = formula_text("y", [name for name in dict.fromkeys(plain) if key(name) not in named]).partition("~")[2]
        changes["formula"] = re.sub(r"(?<![\w.`])\.(?![\w.`])", lambda _: f"({others})", options.formula)
    return options.model_copy(update=changes)
