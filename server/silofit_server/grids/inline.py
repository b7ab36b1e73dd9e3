"""A Grid that calls each site's ClientApp in this process."""

from collections.abc import Callable, Iterable, Mapping

from flwr.app import Context, Message, RecordDict

from silofit_common.wire import flower
from silofit_server.grids.base import NamedGrid

App = Callable[[Message, Context], Message]


class InlineGrid(NamedGrid):
    in_one_process = True

    def __init__(self, apps: Mapping[str, App]) -> None:
        super().__init__()
        self._nodes = {name: flower.node_id(name) for name in apps}
        self._apps = {
            node: (apps[name], Context(flower.RUN_ID, node, {"name": name}, RecordDict(), {}))
            for name, node in self._nodes.items()
        }
        self._replies: dict[str, Message] = {}

    def connected(self) -> dict[str, int]:
        return self._nodes

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        ids = []
        for message in messages:
            ids.append(self._address(message))
            app, context = self._apps[message.metadata.dst_node_id]
            self._replies[ids[-1]] = app(message, context)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return [self._replies.pop(each) for each in message_ids if each in self._replies]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        self.round_trips += 1
        return self.pull_messages(self.push_messages(messages))
