"""A gRPC server in this process, and a client process for each site, over mutual TLS on loopback."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import IO, TYPE_CHECKING

from silofit.launch import process
from silofit.launch.order import SiteCode
from silofit.launch.sandbox import HOST, Sandbox
from silofit_client.gate.policy import Policy
from silofit_client.tables.reading import Source

if TYPE_CHECKING:
    from silofit_server.grids.base import NamedGrid

# Loopback does not fail silently, and a busy machine may be slow to answer a ping.
KEEPALIVE = 300.0


def _launch_clients(orders: IO[bytes]) -> None:
    from silofit.launch import clients  # while the first process imports the server

    clients.main(orders)


def _start_clients(box: Sandbox) -> IO[bytes]:
    """Start the clients' launcher. A fork saves its imports, but is safe only in our command, before gRPC's threads."""
    if process.is_command and sys.platform == "linux" and "grpc" not in sys.modules:
        for name in ("flwr.app", "numpy.ma"):  # both sides need these
            import_module(name)

        return box.fork(_launch_clients)
    pipe = box.start([sys.executable, "-P", "-m", "silofit.launch.clients"], stdin=subprocess.PIPE).stdin
    assert pipe is not None
    return pipe


@contextmanager
def grpc_grid(
    sources: Mapping[str, Source], policy: Policy, complaints: list[str], code: SiteCode
) -> Iterator["NamedGrid"]:
    with Sandbox() as box:
        orders = _start_clients(box)
        from silofit_common.crypto.kit import Kit
        from silofit_server.grids.grpc_grid import GrpcGrid

        sites = box.prepare(sources, policy, code.rule)
        try:
            with GrpcGrid(f"{HOST}:0", Kit.load(box.folder / "server", "server"), sources.keys(), KEEPALIVE) as grid:
                order = {
                    "address": f"{HOST}:{grid.port}",
                    "keepalive": KEEPALIVE,
                    "sites": sites,
                    "mods": [f"{mod.__module__}:{mod.__name__}" for mod in code.mods],
                    "folder": str(box.folder),
                }
                orders.write(json.dumps(order, default=os.fspath).encode() + b"\n")
                orders.flush()
                yield grid
        finally:
            with suppress(OSError):  # the launcher may be gone
                os.write(orders.fileno(), b"\n")
            complaints += box.complaints()
