"""What a site has worked out, before it is masked and sent."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from silofit_client.answers.footprint import Footprint
from silofit_client.site import Site
from silofit_common.packet import Packet
from silofit_common.statistics.request import Request

Asked = TypeVar("Asked", bound=Request)


@dataclass(frozen=True)
class Answer:
    sums: dict[str, Any] = field(default_factory=dict)
    clear: Packet | None = None
    digest: str | None = None  # of the rows behind an answer without sums; the gate adds it to all sums
    offer_key: bool = False
    is_rough: bool = False  # its weighted products have random errors


ANSWERS: dict[type[Request], Callable[[Site, Any], Answer]] = {}


FOOTPRINTS: dict[type[Request], Callable[[Site, Any], Footprint]] = {}


def answers(
    kind: type[Asked], footprint: Callable[[Site, Asked], Footprint]
) -> Callable[[Callable[[Site, Asked], Answer]], Callable[[Site, Asked], Answer]]:
    """Registers the function that answers a kind of request, with the one that says what stands behind the answer."""

    def register(function: Callable[[Site, Asked], Answer]) -> Callable[[Site, Asked], Answer]:
        ANSWERS[kind] = function
        FOOTPRINTS[kind] = footprint
        return function

    return register
