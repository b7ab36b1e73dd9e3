"""Models of formats 1 and 2, and descriptions of format 1. They had no kind, and every model had every key."""

from typing import Any

from silofit_common.migrations.formats import DESCRIPTION_FORMAT, MODEL_FORMAT

_KEYS_OF_SOME_KINDS = ("label_holder", "owners", "overlap", "adapted_to", "trust")


def current_model(stored: dict[str, Any]) -> dict[str, Any]:
    if stored["format"] == MODEL_FORMAT:
        return stored
    mode = stored.get("mode", "horizontal")
    kind = "regression" if mode == "horizontal" else mode
    if stored.get("adapted_to"):
        kind = "adapted"
    kept = {name: value for name, value in stored.items() if value is not None or name not in _KEYS_OF_SOME_KINDS}
    return kept | {"format": MODEL_FORMAT, "kind": kind}


def current_description(stored: dict[str, Any]) -> dict[str, Any]:
    if stored["format"] == DESCRIPTION_FORMAT:
        return stored
    return stored | {"format": DESCRIPTION_FORMAT, "kind": "description"}
