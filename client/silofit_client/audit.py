"""The site's record of each request, and of the kind and size of each answer. It holds no values."""

import json
from datetime import UTC, datetime
from pathlib import Path

from flwr.app import Message

from silofit_client.answers import ANSWERS
from silofit_common.protocol.envelope import parts_of, size_of
from silofit_common.protocol.flower import RECORD
from silofit_common.protocol.request import Fault

_SENDS = {request.route: request.sends for request in ANSWERS}


def record(path: Path, request: Message, answer: Message) -> None:
    route = request.metadata.message_type
    entry: dict[str, object] = {"time": datetime.now(UTC).isoformat(timespec="milliseconds"), "request": route}
    if answer.has_error():
        entry |= {"kind": "error", "sent": answer.error.reason, "bytes": len(answer.error.reason or "")}
    elif RECORD not in answer.content:
        size = sum(part.count_bytes() for part in answer.content.values())
        entry |= {"kind": "sums", "sent": "weights or a loss, and a row count, for a Flower strategy", "bytes": size}
    elif "fault" in (parts := parts_of(answer)):
        fault = Fault.unpack(parts["fault"])
        entry |= {"kind": fault.kind, "sent": fault.text, "bytes": size_of(parts)}
    else:
        kind = "masked sums" if "masked" in parts else "sums" if "sums" in parts else "clear fields"
        entry |= {"kind": kind, "sent": _SENDS[route], "bytes": size_of(parts)}
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as log:
        log.write(json.dumps(entry, ensure_ascii=False) + "\n")
