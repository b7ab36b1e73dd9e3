"""The site's record of each request, and of what its answer held. It holds no values."""

import errno
import json
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from silofit_common.protocol.request import Fault, FaultError, Says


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
    line = (json.dumps(entry, ensure_ascii=False) + "\n").encode()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab", buffering=0) as log:
            if (written := log.write(line)) < len(line):
                log.truncate(log.tell() - written)
                raise OSError(errno.ENOSPC, "there is no room for the whole line")
    except OSError as error:
        raise FaultError(
            "error",
            "it cannot write its audit log, so it sends nothing",
            f"Cannot write the audit log {path}: {error.strerror}.",
        ) from None
