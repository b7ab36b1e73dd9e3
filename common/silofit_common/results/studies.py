"""What a study takes from a stored model that it validates."""

import re
from typing import Any

from silofit_common.formula.formula import formula_text, parse_formula
from silofit_common.names import key
from silofit_common.results.model import ModelFile
from silofit_common.spec.options import Options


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
