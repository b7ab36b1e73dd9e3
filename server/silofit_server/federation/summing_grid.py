"""The Grid that our strategies talk to. It wraps the federation, and replies to many messages with one: their total."""

from collections.abc import Iterable, Sequence

import numpy as np
from flwr.app import Message

from silofit_common.protocol import flower
from silofit_common.protocol.envelope import parts_of, request_parts
from silofit_common.protocol.flower import content, reply
from silofit_common.protocol.request import Request, Sums
from silofit_common.protocol.training import Measure, Train
from silofit_server.federation.federation import Federation
from silofit_server.federation.totals import Total, add
from silofit_server.grids.base import NamedGrid

_REQUESTS: dict[str, type[Request]] = {kind.route: kind for kind in (Measure, Train)}


def messages_for(request: Request, sites: Iterable[str]) -> list[Message]:
    return flower.copies(Message(content(request_parts(request)), 0, request.route), map(flower.node_id, sites))


def sums_in(request: Request, replies: Iterable[Message]) -> Sums:
    return request.split(add([np.frombuffer(parts_of(each)["sums"][0], "<f8") for each in replies]))


class SummingGrid(NamedGrid):
    def __init__(self, federation: Federation, quorum: int) -> None:
        self._federation, self._quorum = federation, quorum
        self._run = federation.courier.grid.run
        self._sites = {flower.node_id(site): site for site in federation.roster}
        self._reply: list[Message] = []
        self.standby: Sequence[str] = ()  # in the order in which they would step in
        self.total = Total({}, {})  # the last one, with who was in it

    def connected(self) -> dict[str, int]:
        return {site: node for node, site in self._sites.items()}

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        messages = list(messages)
        request = _REQUESTS[messages[0].metadata.message_type].unpack(parts_of(messages[0])["request"])
        sites = {self._sites[message.metadata.dst_node_id] for message in messages}
        standby = [site for site in self.standby if site not in sites]
        self.total = self._federation.ask(request, sorted(sites), min(self._quorum, len(sites)), standby)
        self._reply = [reply({"sums": [request.flatten(self.total.sums).astype("<f8").tobytes()]}, messages[0])]
        return ["total"]

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return self._reply

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        return self.pull_messages(self.push_messages(messages))
