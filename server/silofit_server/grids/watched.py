"""The Grid that a user's own Flower strategy gets. It keeps count, and lets no round fail in silence."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable

from flwr.app import Message

from silofit_common.errors import InputError
from silofit_common.wire.flower import to_bytes
from silofit_server.grids.base import NamedGrid, PartOfAGrid


class WatchedGrid(PartOfAGrid):
    def __init__(
        self, grid: NamedGrid, picked: Callable[[int], Collection[str]] | None, roster: Collection[str]
    ) -> None:
        """Wrap the grid. With `picked`, only those sites train in a round, whomever the strategy addresses."""
        super().__init__(grid)
        self._picked = picked
        self._roster = roster
        self.last_trained: list[str] = []
        self.rounds = self.exchanges = self.bytes_down = self.bytes_up = 0
        self.participation = Counter[str]()

    def connected(self) -> dict[str, int]:
        """Return the roster's connected sites in order, so that a seeded draw among them repeats."""
        return {site: node for site, node in sorted(self._grid.connected().items()) if site in self._roster}

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        messages = list(messages)
        names = {node: site for site, node in self.connected().items()}
        if not messages:
            return []
        trains = messages[0].metadata.message_type.startswith("train")
        if trains and self._picked and len(messages) == len(names):
            picked = self._picked(self.rounds + 1)
            messages = [each for each in messages if names[each.metadata.dst_node_id] in picked]
        self.bytes_down += sum(len(to_bytes(each)) for each in messages)
        replies = list(self._grid.send_and_receive(messages, timeout=timeout))
        if replies and all(each.has_error() for each in replies):
            raise InputError(f"No site can answer this strategy: {replies[0].error.reason}.")
        self.rounds = self.rounds + trains
        self.exchanges = self.exchanges + 1
        self.bytes_up += sum(len(to_bytes(each)) for each in replies)
        if trains:
            self.last_trained = sorted(names[each.metadata.src_node_id] for each in replies if each.has_content())
            self.participation.update(self.last_trained)
        return replies
