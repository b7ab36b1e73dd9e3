"""What our Grids share: node ids that follow from site names, and message ids."""

import itertools
from abc import abstractmethod
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Generic, TypeVar

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from silofit_common.wire import flower

# Codes of the error replies that a Grid makes on a site's behalf. Flower's own codes are below 100.
LOST = 101
MALFORMED = 102
Inner = TypeVar("Inner", bound=Grid)


class NamedGrid(Grid):
    """A Grid that knows its sites by name."""

    poll_seconds = 0.02  # between two looks for a site that is away
    in_one_process = False
    lane = 0  # from 1, if other analyses share its round trips
    round_trips = 0

    def __init__(self) -> None:
        self._run = flower.begin_run()
        self._serial = itertools.count(1)

    @abstractmethod
    def connected(self) -> dict[str, int]:
        """Return the node id of each site that can be reached now, in order of arrival."""

    def fix_roster(self, names: Collection[str]) -> None:
        """Refuse every other site from now on."""

    def alone(self) -> AbstractContextManager[None]:
        """Keep every other analysis from the sites while the block lasts."""
        return nullcontext()

    def set_run(self, run: flower.Run) -> None:
        self._run = run

    @property
    def run(self) -> flower.Run:
        return self._run

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> Iterable[int]:
        return list(self.connected().values())

    def _address(self, message: Message) -> str:
        flower.address(message, message_id := str(next(self._serial)))
        return message_id


class Relay(NamedGrid, Generic[Inner]):
    """It passes its messages on to another grid. A subclass says which sites it has."""

    def __init__(self, grid: Inner) -> None:
        self._grid = grid
        self._run = grid.run
        self.in_one_process = isinstance(grid, NamedGrid) and grid.in_one_process

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return self._grid.push_messages(messages)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return self._grid.pull_messages(message_ids)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        self.round_trips += 1
        return self._grid.send_and_receive(messages, timeout=timeout)
