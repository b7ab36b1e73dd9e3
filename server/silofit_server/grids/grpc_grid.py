"""The gRPC server: its port, its TLS, and who may make which call."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Self

import grpc

from silofit_common.console import Say, stay_quiet
from silofit_common.crypto.kit import Kit
from silofit_common.errors import InputError
from silofit_common.limits import MAX_SITES
from silofit_common.wire import transport
from silofit_server.grids.admission import Admission, Caller, RefusedError
from silofit_server.grids.streams import Streams

MOST_CALLS = 2 * MAX_SITES + 8
DeskCall = Callable[[Caller, bytes], Iterable[bytes]]  # from the analyst and the request to the answer's parts


class GrpcGrid(Streams):
    """A context manager. Its own streams carry the runs, and those of `offices` a standing server's other requests."""

    def __init__(
        self,
        listen: str,
        kit: Kit | None,
        roster: Collection[str] | None = None,
        keepalive: float = transport.KEEPALIVE,
        say: Say = stay_quiet,
        desk: Mapping[str, DeskCall] | None = None,
    ) -> None:
        """Bind the port. `desk` has the calls that an analyst may make."""
        super().__init__(Admission(kit, roster), say, transport.STANDING if desk else "1")
        transport.split_address(listen)
        self.offices = Streams(self.admission, stay_quiet)
        methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            transport.JOIN: grpc.stream_stream_rpc_method_handler(self.join),
            transport.PROBE: grpc.unary_unary_rpc_method_handler(self._probe),
        }
        if desk:
            methods[transport.OFFICE] = grpc.stream_stream_rpc_method_handler(self.offices.join)
        for name, call in (desk or {}).items():
            methods[name] = grpc.unary_stream_rpc_method_handler(partial(self._serve_analyst, call))
        self._server = grpc.server(
            ThreadPoolExecutor(MOST_CALLS),
            [grpc.method_handlers_generic_handler(transport.SERVICE, methods)],
            options=[*transport.channel_options(keepalive), ("grpc.so_reuseport", 0)],
            maximum_concurrent_rpcs=MOST_CALLS,
        )
        try:
            if kit is None:
                self.port = self._server.add_insecure_port(listen)
            else:
                credentials = grpc.ssl_server_credentials(
                    [(kit.key_pem, kit.cert_pem)], kit.ca_pem, require_client_auth=True
                )
                self.port = self._server.add_secure_port(listen, credentials)
        except RuntimeError:
            raise InputError(
                f"Cannot listen on {listen}: the port is in use, or the address is not this machine's."
            ) from None

    def __enter__(self) -> Self:
        self._server.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
        self.offices.close()
        self._server.stop(grace=0.5).wait()

    def _probe(self, request: bytes, context: grpc.ServicerContext) -> bytes:
        try:
            self.admission.identify(context)
        except RefusedError as refusal:
            self._refuse(context, refusal)
        return b""

    def _serve_analyst(self, call: DeskCall, request: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        try:
            caller = self.admission.identify(context)
            if caller.role == "site":
                raise RefusedError(caller.name, "only an analyst's kit may submit studies or ask after them.")
        except RefusedError as refusal:
            self._refuse(context, refusal)
        try:
            yield from call(caller, request)
        except InputError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:1500])
        except OSError as error:
            self._say(f"Cannot write {error.filename or 'a file'}: {error.strerror}.")
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"It cannot write to its disk: {error.strerror}.")
