"""Several analyses on one grid, sharing their round trips.

Each runs in a *lane*, which is a thread, until it needs the sites. When all have come that far, their messages travel
together. Only one thread runs at a time, and always in the same order, so nothing depends on timing.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from flwr.app import Message

from silofit_server.grids.base import NamedGrid, Relay

Work = Callable[[NamedGrid], None]


class _Abandoned(BaseException):
    """It unwinds a lane whose study has ended."""


class _Lane(Relay[NamedGrid]):
    def __init__(self, grid: NamedGrid, number: int, work: Work) -> None:
        super().__init__(grid)
        self.lane = number
        self.messages: list[Message] | None = None  # None once it has ended
        self.replies: list[Message] = []
        self.timeout = 0.0
        self.error: BaseException | None = None
        self._is_alone = self._is_abandoned = False
        self._may_run, self._has_stopped = threading.Semaphore(0), threading.Semaphore(0)
        self._thread = threading.Thread(target=self._live, args=(work,), daemon=True)
        self._thread.start()

    def _live(self, work: Work) -> None:
        try:
            self._await_turn()
            work(self)
        except BaseException as error:
            self.error = error
        self.messages = None
        self._has_stopped.release()

    def _await_turn(self) -> None:
        self._may_run.acquire()
        if self._is_abandoned:
            raise _Abandoned

    def take_turn(self) -> None:
        """Run the lane until it needs the sites again, or ends. Its error is raised here."""
        self._may_run.release()
        self._has_stopped.acquire()
        if self.error:
            raise self.error

    def abandon(self) -> None:
        self._is_abandoned = True
        self._may_run.release()
        self._thread.join(5.0)

    def connected(self) -> dict[str, int]:
        if self._is_abandoned:
            raise _Abandoned
        return self._grid.connected()

    @contextmanager
    def alone(self) -> Iterator[None]:
        before, self._is_alone = self._is_alone, True
        try:
            yield
        finally:
            self._is_alone = before

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        if self._is_alone:
            return super().send_and_receive(messages, timeout=timeout)
        self.messages, self.timeout = list(messages), timeout or 0.0
        self._has_stopped.release()
        self._await_turn()
        return self.replies


def run_together(grid: NamedGrid, works: Sequence[Work]) -> None:
    """Run each work in a lane of its own. An error in one ends them all."""
    if len(works) == 1:
        works[0](grid)
        return
    lanes = running = [_Lane(grid, number, work) for number, work in enumerate(works, 1)]
    try:
        while running:
            for lane in running:
                lane.take_turn()
            if running := [lane for lane in running if lane.messages is not None]:
                _exchange(grid, running)
    finally:
        for lane in lanes:
            lane.abandon()


def _exchange(grid: NamedGrid, lanes: Sequence[_Lane]) -> None:
    """Send all the lanes' messages at once. A site answers one after the other, so their timeouts add up."""
    messages = [message for lane in lanes for message in lane.messages or ()]
    replies = grid.send_and_receive(messages, timeout=sum(lane.timeout for lane in lanes) or None)
    by_id = {reply.metadata.reply_to_message_id: reply for reply in replies}
    for lane in lanes:
        asked = (message.metadata.message_id for message in lane.messages or ())
        lane.replies = [by_id[each] for each in asked if each in by_id]
