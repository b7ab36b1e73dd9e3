"""The site's record of each request, and of what its answer held. It holds no values."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from silofit_common.protocol.request import Fault, Says


@dataclass(frozen=True)
class Leaving:
    """What an answer holds, in words."""

    sums: tuple[str, ...]
    clear: list[Says]


def record_answer(path: Path, route: str, leaving: Leaving, masked: bool, size: int) -> None:
    kinds = ["masked sums" if masked else "sums"] if leaving.sums else []
    if not kinds or any(each.from_data for each in leaving.clear):
        kinds.append("clear fields")
    words = [*leaving.sums, *(each.text for each in leaving.clear)]
    hidden = leaving.sums if masked else ()
    entry = {"kind": " and ".join(kinds), "sent": "; ".join(words) or "nothing from the data"}
    _append(path, route, entry | {"masked": hidden, "clear": words[len(hidden) :], "bytes": size})


def record_fault(path: Path, route: str, fault: Fault, size: int) -> None:
    _append(path, route, {"kind": fault.kind, "sent": fault.text, "bytes": size})


def _append(path: Path, route: str, entry: dict[str, object]) -> None:
    entry = {"time": datetime.now(UTC).isoformat(timespec="milliseconds"), "request": route} | entry
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as log:
        log.write(json.dumps(entry, ensure_ascii=False) + "\n")
