"""The site's record of each request, and of what its answer held. It holds no value from the data."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from silofit_client.gate.chain import append
from silofit_client.rows.selected import Rows
from silofit_common.design.selection import Selection
from silofit_common.packet import Packet
from silofit_common.statistics.masking import Group
from silofit_common.statistics.request import FaultError, Request, Says


@dataclass(frozen=True)
class Leaving:
    """What an answer holds, in words."""

    sums: tuple[str, ...]
    clear: list[Says]


def subject(request: Request, selection: Selection | None, group: Group | None, rows: Rows | None) -> dict[str, object]:
    """Return what was asked, of which rows, and in whose company."""
    entry: dict[str, object] = {}
    if selection:
        entry["columns"] = list(dict.fromkeys([*selection.sources_of(selection.target), *selection.sources]))
        trees = {
            "where": selection.where and str(selection.where),
            "derived": {n: str(t) for n, t in selection.derived},
        }
        trees["needed"] = {name: str(tree) for name, tree in selection.needed}
        plain = selection.model_dump(mode="json", exclude_defaults=True, exclude={"features", "made_for", *trees})
        plain |= selection.made_for.model_dump(exclude={"grid"}, exclude_none=True)
        entry["selection"] = plain | {name: each for name, each in trees.items() if each}
    if rows is not None:
        entry |= {"rows": rows.counts[0], "held_out": rows.counts[1]}
    options = {name: _setting(value) for name, value in request if name != "selection"}
    entry["options"] = {name: value for name, value in options.items() if value is not None}
    return entry | ({"group": sorted(group.members)} if group else {})


def _setting(value: object) -> object:
    """Numbers and words, but no weights, keys or models."""
    if isinstance(value, Packet):
        return value.in_the_log() or None
    if isinstance(value, dict) and all(isinstance(each, str) for each in value.values()):
        return value or None
    return value if isinstance(value, int | float) or (isinstance(value, str) and value) else None


def answered(leaving: Leaving, masked: bool) -> dict[str, object]:
    kinds = ["masked sums" if masked else "sums"] if leaving.sums else []
    if not kinds or any(each.from_data for each in leaving.clear):
        kinds.append("clear fields")
    words = [*leaving.sums, *(each.text for each in leaving.clear)]
    hidden = leaving.sums if masked else ()
    entry: dict[str, object] = {"kind": " and ".join(kinds), "sent": "; ".join(words) or "nothing from the data"}
    return entry | {"masked": hidden, "clear": words[len(hidden) :]}


def record(path: Path, route: str, entry: dict[str, object], size: int) -> None:
    entry = {"time": datetime.now(UTC).isoformat(timespec="milliseconds"), "request": route} | entry | {"bytes": size}
    try:
        append(path, json.dumps(entry, ensure_ascii=False).encode())
    except OSError as error:
        raise FaultError(
            "error",
            "it cannot write its audit log, so it sends nothing",
            f"Cannot write the audit log {path}: {error.strerror}.",
            can_pass=True,
        ) from None
