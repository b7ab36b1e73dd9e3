"""Flower's own Grid, whose nodes have no names until they are asked."""

from collections.abc import Collection

from flwr.app import Message
from flwr.serverapp import Grid

from silofit_common.errors import InputError
from silofit_common.statistics.request import Fault
from silofit_common.statistics.survey import Identify, Identity
from silofit_common.wire.envelope import parts_of, request_parts
from silofit_common.wire.flower import content
from silofit_server.grids.base import Relay


class FlowerGrid(Relay[Grid]):
    poll_seconds = 0.5

    def __init__(self, grid: Grid, timeout: float) -> None:
        super().__init__(grid)
        self._timeout = timeout
        self._names: dict[int, str] = {}
        self._under_way = False

    def connected(self) -> dict[str, int]:
        nodes = list(self._grid.get_node_ids())
        asked = content(request_parts(Identify()))
        messages = [Message(asked, node, Identify.route) for node in nodes if node not in self._names]
        for message in self._grid.send_and_receive(messages, timeout=self._timeout) if messages else ():
            try:
                self._names[message.metadata.src_node_id] = _name_in(message)
            except (ValueError, KeyError) as error:
                if not self._under_way:  # later, a stray node must not end the run
                    raise InputError(
                        f"A SuperNode cannot act as a site: {error}. Check its --node-config and its log."
                    ) from None
                self._names[message.metadata.src_node_id] = ""
        # A SuperNode that restarts gets a new id. The later one wins.
        present = set(nodes)
        return {name: node for node, name in self._names.items() if name and node in present}

    def fix_roster(self, names: Collection[str]) -> None:
        self._under_way = True


def _name_in(message: Message) -> str:
    if message.has_error():
        raise ValueError((message.error.reason or "it failed")[:300])
    if "fault" in (parts := parts_of(message)):
        raise ValueError(Fault.unpack(parts["fault"]).text)
    return Identity.unpack(parts["clear"]).name
