"""The site's end of the gRPC runtime. The site dials out, and dials again whenever the stream breaks."""

import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import grpc
from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from silofit_client.interruption import is_awaited
from silofit_client.runtime.diagnosis import Diagnosis, Proxy, diagnose, hint_about_a_proxy
from silofit_common.console import Say, say
from silofit_common.crypto.kit import Kit
from silofit_common.errors import InputError, RunError
from silofit_common.limits import MAX_MESSAGE_BYTES
from silofit_common.wire import PROTOCOL, flower, transport

Answers = queue.SimpleQueue[bytes | None]
RETRY_SECONDS = 0.1
DIAGNOSE_EVERY = 10.0
_FINAL = (grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.FAILED_PRECONDITION)


@dataclass(frozen=True)
class Dial:
    address: str
    name: str
    kit: Kit | None
    wait: float = 3600.0  # 0 is forever
    keepalive: float = transport.KEEPALIVE
    stays: bool = False  # if this run's roster lacks the site, wait for the next run
    proxy: Proxy | None = None

    def channel(self) -> grpc.Channel:
        host, _ = transport.split_address(self.address)
        options: list[tuple[str, int | str]] = [
            *transport.channel_options(self.keepalive),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 30_000 if self.proxy else 2000),
            ("grpc.dns_min_time_between_resolutions_ms", 1000),
            ("grpc.enable_http_proxy", 0),
            ("grpc.service_config_disable_resolution", 1),
            ("grpc.enable_retries", 0),
        ]
        target = f"dns:///{self.proxy or self.address}"
        if self.proxy:  # gRPC's own option would take a URL, which it may log, and would yield to no_proxy
            options += [("grpc.http_connect_server", self.address), ("grpc.ssl_target_name_override", host)]
            options += [("grpc.http_connect_headers", f"{name}:{text}") for name, text in self.proxy.headers.items()]
        if self.kit is None:
            return grpc.insecure_channel(target, options)
        credentials = grpc.ssl_channel_credentials(self.kit.ca_pem, self.kit.key_pem, self.kit.cert_pem)
        return grpc.secure_channel(target, credentials, options)

    def diagnosis(self) -> Diagnosis:
        return diagnose(self.address, self.kit, self.proxy)

    def metadata(self, process: str = "") -> tuple[tuple[str, str | bytes], ...]:
        name = (transport.NAME_KEY, self.name.encode())
        return (transport.PROTOCOL_KEY, str(PROTOCOL)), name, (transport.PROCESS_KEY, process)


def dial_for(name: str, kit: Kit | None, address: str | None, proxy: str | None, **how: Any) -> Dial:
    """Return how to dial the server, from what a user gave."""
    address = address or (kit.address if kit else None)
    if not address:
        raise InputError(f"Give --server HOST:PORT.{' This kit does not hold the address.' * bool(kit)}")
    transport.split_address(address)
    return Dial(address, name, kit, proxy=Proxy.of(proxy) if proxy else None, **how)


def probe(dial: Dial) -> None:
    """Raise RunError, with the cause and the cure, unless the server would admit this site."""
    with dial.channel() as channel:
        call: Any = channel.unary_unary(f"/{transport.SERVICE}/{transport.PROBE}")
        try:
            call(b"", metadata=dial.metadata(), timeout=10)
        except grpc.RpcError as error:
            raise RunError(refusal_in(dial, error) or dial.diagnosis().text) from None


def refusal_in(dial: Dial, error: grpc.RpcError) -> str | None:
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        return f"{dial.address} is a gRPC server, but not a silofit server of a compatible version."
    if error.code() in (*_FINAL, grpc.StatusCode.ALREADY_EXISTS, grpc.StatusCode.NOT_FOUND):
        return f"The server at {dial.address} refused '{dial.name}': {error.details()}"
    return None


class Office(NamedTuple):
    """What answers a standing server's second stream."""

    app: ClientApp
    done: Callable[[], bool]


class Connection:
    def __init__(self, app: ClientApp, dial: Dial, tell: Say = say, office: Office | None = None) -> None:
        self._app = app
        self._office = office
        self._office_thread: threading.Thread | None = None
        self._call: Any = None  # the stream of the runs
        self._dial = dial
        self._tell = tell
        self._process = secrets.token_hex(16)
        self._context = Context(flower.RUN_ID, flower.node_id(dial.name), {}, RecordDict(), {})
        self._alone_since = self._diagnosed_at = time.monotonic()
        self._trouble = ""
        self._has_joined = False

    def serve(self, done: Callable[[], bool]) -> None:
        """Answer the server until `done`. Raises RunError if it refuses the site or stays away for too long."""
        flower.begin_run()
        self._alone_since = time.monotonic()
        self._diagnosed_at = self._alone_since - DIAGNOSE_EVERY
        with self._dial.channel() as channel:
            while not done():
                try:
                    self._stream(channel, done)
                except grpc.RpcError as error:
                    if not done():
                        self._judge(error)
                if not done():
                    time.sleep(RETRY_SECONDS)

    def _stream(self, channel: grpc.Channel, done: Callable[[], bool]) -> None:
        welcome = None
        try:
            with self._opened(channel, transport.JOIN) as (self._call, answers):
                if welcome := dict(self._call.initial_metadata() or ()).get(transport.WELCOME):
                    self._trouble = ""
                    self._has_joined = True
                    self._tell(f"Joined {self._dial.address} as '{self._dial.name}'.")
                if welcome == transport.STANDING and not (self._office_thread and self._office_thread.is_alive()):
                    self._office_thread = threading.Thread(target=self._keep_office, args=[channel], daemon=True)
                    self._office_thread.start()
                self._answer_all(self._call, answers, self._app, self._context, done)
        finally:
            if welcome:
                self._alone_since = self._diagnosed_at = time.monotonic()
                if not done():
                    self._tell("The connection broke. Dialling again.")

    @contextmanager
    def _opened(self, channel: grpc.Channel, method: str) -> Iterator[tuple[Any, Answers]]:
        answers: Answers = queue.SimpleQueue()
        join: Any = channel.stream_stream(f"/{transport.SERVICE}/{method}")
        call = join(iter(answers.get, None), metadata=self._dial.metadata(self._process))
        token = is_awaited.set(call.is_active)
        try:
            yield call, answers
        finally:
            is_awaited.reset(token)
            answers.put(None)
            call.cancel()

    def _answer_all(
        self, call: Any, answers: Answers, app: ClientApp, context: Context, done: Callable[[], bool]
    ) -> None:
        for data in call:
            answers.put(self._answer(data, app, context))
            if done():
                answers.put(None)

    def _keep_office(self, channel: grpc.Channel) -> None:
        """Answer the second stream. The first one finds out why a connection fails, and when to give up."""
        office = self._office
        context = Context(flower.RUN_ID, self._context.node_id, {}, RecordDict(), {})
        while office and not office.done():
            try:
                with self._opened(channel, transport.OFFICE) as (call, answers):
                    self._answer_all(call, answers, office.app, context, office.done)
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                    return
            except ValueError:  # the channel has been closed
                return
            except RunError as error:
                self._tell(str(error))
            time.sleep(2 * RETRY_SECONDS)
        if office:
            self._call.cancel()

    def _answer(self, data: bytes, app: ClientApp, context: Context) -> bytes:
        try:
            message = flower.from_bytes(data)
        except ValueError:
            raise RunError(f"The server at {self._dial.address} sent something that is not a Flower message.") from None
        try:
            answer = flower.to_bytes(app(message, context))
            if len(answer) > MAX_MESSAGE_BYTES:
                raise ValueError("the answer is over the message limit")
        except ValueError as error:  # also how a ClientApp rejects a type of message that it has no function for
            self._tell(f"Could not answer the server: {str(error)[:200]}")
            return flower.to_bytes(Message(Error(0, "it could not answer the request"), reply_to=message))
        return answer

    def _judge(self, error: grpc.RpcError) -> None:
        """Raise if dialling again cannot help."""
        dial = self._dial
        now = time.monotonic()
        patience = dial.wait if dial.wait and not (dial.stays and self._has_joined) else float("inf")
        if dial.stays and error.code() == grpc.StatusCode.NOT_FOUND:
            if self._trouble != (trouble := f"{refusal_in(dial, error)} Waiting for the next run."):
                self._tell(trouble)
            self._trouble = trouble
            self._alone_since = now
            time.sleep(1.0)
            return
        if error.code() == grpc.StatusCode.ALREADY_EXISTS:
            # The twin may be this site's last process, dead without a goodbye. The server's keepalive settles that.
            patience = min(patience, 3 * dial.keepalive + 1)
        out_of_time = now - self._alone_since > patience
        if refusal := refusal_in(dial, error):
            trouble = refusal
            final = error.code() != grpc.StatusCode.ALREADY_EXISTS
        elif out_of_time or now - self._diagnosed_at >= min(max(DIAGNOSE_EVERY, (now - self._alone_since) / 4), 300):
            self._diagnosed_at = now
            finding = dial.diagnosis()
            trouble = finding.text
            final = finding.final
        else:
            return
        if final or out_of_time:
            raise RunError(trouble if final or refusal else f"Gave up after {dial.wait:g} s. {trouble}")
        if trouble != self._trouble:
            self._trouble = trouble
            about_a_proxy = f" {trouble}" if dial.proxy else hint_about_a_proxy()
            self._tell(
                f"{refusal} Trying again for a moment." if refusal else f"Waiting for the server.{about_a_proxy}"
            )
