"""What a site has worked out, before it is checked, masked and sent."""

from dataclasses import dataclass, field
from typing import Any

from silofit_common.protocol.packet import Packet


@dataclass(frozen=True)
class Answer:
    sums: dict[str, Any] = field(default_factory=dict)
    clear: Packet | None = None
    digest: str | None = None  # of the rows behind an answer without sums; `answer_parts` adds it to all sums
    offer_key: bool = False
