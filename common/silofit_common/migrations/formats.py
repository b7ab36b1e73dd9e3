"""The format numbers of stored files."""

import json
from typing import Any

from silofit_common.errors import InputError

MODEL_FORMAT = 4
DESCRIPTION_FORMAT = 3
CURVES_FORMAT = 2
VALIDATION_FORMAT = 2
RATES_FORMAT = 1
CHECKPOINT_FORMAT = 4
STUDY_FORMAT = 2
LEDGER_FORMAT = 3
APPROVAL_FORMAT = 2
SUBMISSION_FORMAT = 1


def versioned(text: str | bytes, origin: str, kind: str, newest: int) -> dict[str, Any]:
    """Return a stored JSON object whose format number this release can read."""
    try:
        stored = json.loads(text)
    except (ValueError, RecursionError):
        stored = None
    if not isinstance(stored, dict) or not isinstance(stored.get("format"), int):
        raise InputError(f"{origin} is not a silofit {kind}: it should be a JSON object with a format number.")
    check_format(stored["format"], origin, kind, newest)
    return stored


def check_format(found: int, origin: str, kind: str, newest: int) -> None:
    if found > newest:
        raise InputError(
            f"{origin} is a {kind} of format {found}, and this silofit reads up to format {newest}. Upgrade silofit."
        )
