"""A gRPC server in this process, and a client process for each site, over mutual TLS on loopback."""

import json
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from silofit.launch.sandbox import HOST, sandbox
from silofit_client.release.policy import Policy
from silofit_client.tables.reading import Source
from silofit_common.crypto.kit import Kit

if TYPE_CHECKING:
    from silofit_server.grids.base import NamedGrid

# Loopback does not fail silently, and a busy machine may be slow to answer a ping.
KEEPALIVE = 300.0


@contextmanager
def grpc_grid(
    sources: Mapping[str, Source], policy: Policy, complaints: list[str], mods: Sequence[Any] = ()
) -> Iterator["NamedGrid"]:
    with sandbox() as box:
        clients = box.start([sys.executable, "-P", "-m", "silofit.launch.clients"], stdin=subprocess.PIPE)
        from silofit_server.grids.grpc_grid import GrpcGrid

        sites = box.prepare(sources, policy)
        try:
            with GrpcGrid(f"{HOST}:0", Kit.load(box.folder / "server", site=False), sources.keys(), KEEPALIVE) as grid:
                assert clients.stdin is not None
                order = {
                    "address": f"{HOST}:{grid.port}",
                    "keepalive": KEEPALIVE,
                    "sites": [each.model_dump(mode="json") for each in sites],
                    "mods": [f"{mod.__module__}:{mod.__name__}" for mod in mods],
                    "folder": str(box.folder),
                }
                clients.stdin.write(json.dumps(order).encode() + b"\n")
                clients.stdin.flush()
                yield grid
        finally:
            complaints += box.complaints()
