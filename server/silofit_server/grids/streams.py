"""A Grid over one gRPC stream for each site, carrying Flower's own Message protobuf."""

import contextlib
import queue
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

import grpc
from flwr.app import Error, Message

from silofit_common.console import Say
from silofit_common.wire import flower, transport
from silofit_server.grids.admission import Admission, Caller, RefusedError
from silofit_server.grids.base import LOST, MALFORMED, NamedGrid


@dataclass
class _Link:
    caller: Caller
    cancel: Callable[[], object]
    outbox: queue.SimpleQueue[list[str] | None] = field(default_factory=queue.SimpleQueue)
    refusal: RefusedError | None = None


class _Asked(NamedTuple):
    message: Message
    link: _Link
    unanswered: set[str]  # the ids of all that were sent with it, and that are still awaited


class Streams(NamedGrid):
    """A site answers its messages in order, so a late answer is never taken for a later one."""

    def __init__(self, admission: Admission, say: Say, welcome: str = "1") -> None:
        super().__init__()
        self.admission = admission
        self._say = say
        self._welcome = welcome
        self._changed = threading.Condition()
        self._links: dict[int, _Link] = {}
        self._waiting: dict[str, _Asked] = {}
        self._replies: dict[str, Message] = {}
        self._closing = False
        self._last_refusal = ""

    def close(self) -> None:
        with self._changed:
            self._closing = True
            for link in list(self._links.values()):
                self._drop(link)

    def interrupt(self, sites: Collection[str]) -> None:
        """Break the stream of each of these sites that owes an answer. It then stops that work, and dials again."""
        with self._changed:
            for link in [each.link for each in self._waiting.values() if each.link.caller.name in sites]:
                self._drop(link)
                link.cancel()

    def connected(self) -> dict[str, int]:
        self.admission.refresh()
        with self._changed:
            for link in list(self._links.values()):
                try:
                    self.admission.check(link.caller)
                except RefusedError as refusal:
                    link.refusal = refusal
                    self._drop(link)
            return {link.caller.name: node for node, link in self._links.items()}

    def callers(self) -> dict[str, Caller]:
        """Return each connected site's Caller, which is a new one whenever it has dialled again."""
        self.connected()
        with self._changed:
            return {link.caller.name: link.caller for link in self._links.values()}

    def fix_roster(self, names: Collection[str]) -> None:
        self.admission.roster = frozenset(names)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        ids = []
        unanswered: set[str] = set()
        for_each_site: dict[int, list[str]] = {}
        with self._changed:
            for message in messages:
                ids.append(message_id := self._address(message))
                if link := self._links.get(message.metadata.dst_node_id):
                    self._waiting[message_id] = _Asked(message, link, unanswered)
                    unanswered.add(message_id)
                    for_each_site.setdefault(message.metadata.dst_node_id, []).append(message_id)
                else:
                    self._replies[message_id] = Message(Error(LOST, "it is not connected"), reply_to=message)
            for node, own in for_each_site.items():
                self._links[node].outbox.put(own)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        with self._changed:
            return [self._replies.pop(each) for each in message_ids if each in self._replies]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        self.round_trips += 1
        ids = list(self.push_messages(messages))
        with self._changed:
            self._changed.wait_for(lambda: self._waiting.keys().isdisjoint(ids), timeout)
            for message_id in ids:
                self._waiting.pop(message_id, None)
            return self.pull_messages(ids)

    def join(self, answers: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        link = self._admit(context)
        try:
            context.send_initial_metadata(((transport.WELCOME, self._welcome),))
            while (ids := link.outbox.get()) is not None:
                # A message's round may have ended while the site was busy.
                sent = {each: waiting.message for each in ids if (waiting := self._waiting.get(each))}
                yield from map(flower.to_bytes, sent.values())
                for message_id, message in sent.items():
                    self._settle(message_id, self._parse(next(answers), message))
        except (grpc.RpcError, StopIteration):
            pass  # the stream broke, or a message was over the limit
        finally:
            self._drop(link)
        if link.refusal is not None:
            self._refuse(context, link.refusal)

    def _admit(self, context: grpc.ServicerContext) -> _Link:
        try:
            link = _Link(self.admission.identify(context), context.cancel)
            name = link.caller.name
            if link.caller.role != "site":
                raise RefusedError(name, "only a site's kit may serve a table.")
            node = flower.node_id(link.caller.name)
            with self._changed:
                if self._closing:
                    context.abort(grpc.StatusCode.UNAVAILABLE, "the server is stopping")
                if twin := self._links.get(node):
                    if not link.caller.process or twin.caller.process != link.caller.process:
                        reason = f"a site named '{name}' is already connected."
                        raise RefusedError(name, reason, grpc.StatusCode.ALREADY_EXISTS)
                    self._drop(twin)
                self._links[node] = link
        except RefusedError as refusal:
            self._refuse(context, refusal)
        if not context.add_callback(lambda: self._drop(link)):
            self._drop(link)
        return link

    def _refuse(self, context: grpc.ServicerContext, refusal: RefusedError) -> NoReturn:
        if (text := f"Refused '{refusal.name}': {refusal.reason}") != self._last_refusal:
            self._last_refusal = text
            self._say(text)
        context.abort(refusal.code, refusal.reason)

    @staticmethod
    def _parse(data: bytes, asked: Message) -> Message:
        with contextlib.suppress(ValueError):
            answer = flower.from_bytes(data)
            claims = answer.metadata.reply_to_message_id, answer.metadata.src_node_id
            if claims == (asked.metadata.message_id, asked.metadata.dst_node_id):
                return answer
        return Message(Error(MALFORMED, "its answer was malformed"), reply_to=asked)

    def _settle(self, message_id: str, answer: Message) -> None:
        with self._changed:
            if asked := self._waiting.pop(message_id, None):
                self._replies[message_id] = answer
                asked.unanswered.discard(message_id)
                if not asked.unanswered:
                    self._changed.notify_all()

    def _drop(self, link: _Link) -> None:
        with self._changed:
            if self._links.get(node := flower.node_id(link.caller.name)) is link:
                del self._links[node]
            link.outbox.put(None)
            for message_id, (message, holder, _) in list(self._waiting.items()):
                if holder is link:
                    self._settle(message_id, Message(Error(LOST, "its connection closed"), reply_to=message))
