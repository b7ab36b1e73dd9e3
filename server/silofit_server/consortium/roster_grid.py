"""The part of a standing server's grid that one study may use."""

from collections.abc import Callable, Collection, Iterable

from flwr.app import Message

from silofit_server.grids.base import NamedGrid


class WithdrawnError(Exception):
    """The analyst has withdrawn the study that is running."""


class RosterGrid(NamedGrid):
    def __init__(self, grid: NamedGrid, roster: Collection[str], is_withdrawn: Callable[[], bool]) -> None:
        self._grid = grid
        self._roster = roster
        self._is_withdrawn = is_withdrawn
        self._run = grid.run

    def connected(self) -> dict[str, int]:
        if self._is_withdrawn():
            raise WithdrawnError
        return {site: node for site, node in self._grid.connected().items() if site in self._roster}

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return self._grid.push_messages(messages)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return self._grid.pull_messages(message_ids)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        return self._grid.send_and_receive(messages, timeout=timeout)
