"""Selections in checkpoints up to format 3, and in ledgers of format 2. They had a flag for each kind of analysis."""

from typing import Any

_OF_A_JOIN = ("id_column", "match_ids", "matched", "held_out")


def typed_selection(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the selection with what it is made for in place of those flags."""
    if stored.get("describes"):
        made_for = {"kind": "table", "by": stored.get("by")}
    elif stored.get("by"):
        made_for = {"kind": "balance"}
    elif stored.get("grid"):
        made_for = {"kind": "curves", "grid": stored["grid"]}
    elif stored.get("id_column"):
        made_for = {"kind": "join"} | {name: stored[name] for name in _OF_A_JOIN if name in stored}
    else:
        made_for = {"kind": "model"}
    flags = ("describes", "by", "grid", *_OF_A_JOIN)
    return {name: value for name, value in stored.items() if name not in flags} | {"made_for": made_for}
