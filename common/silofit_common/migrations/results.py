"""Results of earlier formats. A format that only lacks keys which have a default needs nothing but its new number."""

from typing import Any

from silofit_common.formula.formula import parse_formula
from silofit_common.migrations.formats import CURVES_FORMAT, DESCRIPTION_FORMAT, MODEL_FORMAT, VALIDATION_FORMAT

_KEYS_OF_SOME_KINDS = ("label_holder", "owners", "overlap", "adapted_to", "trust")


def current_model(stored: dict[str, Any]) -> dict[str, Any]:
    if stored["format"] < 3:
        stored = _model_with_its_kind(stored)
    if stored["format"] < 4 and stored.get("kind") == "cox":
        stored = stored | {"time_transform": "exp(−time × events / time at risk)"}
    return stored | {"format": MODEL_FORMAT}


def _model_with_its_kind(stored: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 had no kind, and every model had every key."""
    mode = stored.get("mode", "horizontal")
    kind = "regression" if mode == "horizontal" else mode
    if stored.get("adapted_to"):
        kind = "adapted"
    kept = {name: value for name, value in stored.items() if value is not None or name not in _KEYS_OF_SOME_KINDS}
    return kept | {"kind": kind}


def current_description(stored: dict[str, Any]) -> dict[str, Any]:
    return stored | {"format": DESCRIPTION_FORMAT} | ({"kind": "description"} if stored["format"] < 2 else {})


def current_validation(stored: dict[str, Any]) -> dict[str, Any]:
    return stored | {"format": VALIDATION_FORMAT}


def current_curves(stored: dict[str, Any]) -> dict[str, Any]:
    """Format 1 was always grouped, and a curve could end early. Raises LookupError if it is damaged."""
    if stored["format"] == CURVES_FORMAT:
        return stored
    status = parse_formula(stored["job"]["curves"]).response.tree.but(labels=(stored["censoring"], *stored["causes"]))
    curves = [
        curve
        | {
            "n_risk": [curve["points"][0][1], *[None] * (len(curve["points"]) - 1)],
            "withheld": "its later events or censorings were too few for short steps"
            if curve["points"][-1][1]
            else None,
        }
        for curve in stored["curves"]
    ]
    is_untested = stored.get("by") and not stored.get("log_rank")
    return stored | {
        "format": CURVES_FORMAT,
        "status": status.model_dump(),
        "curves": curves,
        "approximate": "times were grouped into steps on a coarse grid, which can move a median far",
        "why_no_log_rank": "it compares groups within sites, and no site has two" if is_untested else None,
    }
