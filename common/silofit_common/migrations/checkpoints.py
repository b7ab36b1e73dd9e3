"""Checkpoints of formats 1 to 3."""

from typing import Any

from silofit_common.migrations.formats import CHECKPOINT_FORMAT
from silofit_common.migrations.selections import typed_selection

_OUTCOME_OF_DOMAIN = {"any": "number", "share": "yes/no", "count": "count", "positive": "amount"}


def current_checkpoint(stored: dict[str, Any]) -> dict[str, Any]:
    """Raises LookupError, TypeError or AttributeError if it is damaged."""
    plans = [holder["plan"] for holder in (stored.get("survey"), stored.get("training")) if holder]
    if stored["format"] < 2:
        for plan in plans:
            _plan_from_format_1(plan)
    if stored["format"] < 3:
        for plan in plans:
            _plan_from_format_2(plan)
        _training_from_format_2(stored.get("training") or {})
        for state in (stored.get("training"), stored.get("spent")):
            _rename(state or {}, "weights", "coefficients")
        for declaration in stored["survey"]["declared"].values() if stored.get("survey") else ():
            _rename(declaration, "least", "min_count")
            declaration.pop("suppressed", None)
    if stored["format"] < 4:
        for plan in plans:
            plan["selection"] = typed_selection(plan["selection"])
    return stored | {"format": CHECKPOINT_FORMAT}


def _plan_from_format_1(plan: dict[str, Any]) -> None:
    """Give each term its kind, and move the missing codes into the cleaning."""
    selection = plan["selection"]
    selection["cleaning"] = {"na": selection.pop("na")}
    plan["terms"] = [
        {"kind": "number", "column": term["column"]} if term["level"] is None else {"kind": "level"} | term
        for term in plan["terms"]
    ]


def _plan_from_format_2(plan: dict[str, Any]) -> None:
    """Give the outcome a kind in place of a domain, and rename the weights and the offset."""
    selection = plan["selection"]
    selection["outcome"] = {"kind": _OUTCOME_OF_DOMAIN[selection.pop("domain", "any")], "name": selection.pop("target")}
    selection.pop("guarded", None)
    _rename(selection, "weights", "row_weights")
    plan.pop("predicts_by", None)  # only the plans of an imputation's own requests used it
    _rename(plan, "offset", "target_centre")


def _training_from_format_2(training: dict[str, Any]) -> None:
    """Let a paced run go on by today's rule. It had one step size, and had not measured the curvature."""
    training.pop("trained_loss", None)
    training.pop("steep_rounds", None)
    if training.get("paced"):
        training["curvature"] = None


def _rename(record: dict[str, Any], old: str, new: str) -> None:
    if old in record:
        record[new] = record.pop(old)
