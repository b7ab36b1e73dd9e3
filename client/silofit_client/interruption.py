"""Long work stops when nobody waits for its answer, as after a withdrawal."""

from collections.abc import Callable
from contextvars import ContextVar

from silofit_common.statistics.request import FaultError

is_awaited: ContextVar[Callable[[], bool]] = ContextVar("is_awaited", default=lambda: True)


def stop_unless_awaited() -> None:
    if not is_awaited.get()():
        raise FaultError("lost", "the server no longer waited for this answer, so the site stopped its work")
