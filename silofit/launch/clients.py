"""Starts one client process for each site of a local run. It imports once and then forks, which is much quicker.

It reads its orders from a pipe, and ends the clients at an empty line or when the pipe closes, so they never outlive
the server. A signal handler would not do: it prints a traceback during a fork, and is missed just before a read.
"""

import contextlib
import gc
import json
import multiprocessing
import shutil
import signal
import sys
from importlib import import_module
from pkgutil import resolve_name
from typing import IO, Any

from silofit.launch.process import begin_command, settle_arrow
from silofit_client.runtime.connection import Dial
from silofit_client.runtime.serving import serve_one_run
from silofit_client.settings import SiteSettings
from silofit_common.console import stay_quiet
from silofit_common.design.plan import Plan
from silofit_common.design.selection import Selection
from silofit_common.errors import SilofitError
from silofit_common.formula.tree import Expr
from silofit_common.statistics.masking import Group
from silofit_common.statistics.survey import Columns, Declaration, Declare, Hello, Means, Spread


def run_site(settings: dict[str, Any], address: str, keepalive: float, mods: list[str]) -> None:
    gate = SiteSettings.model_validate(settings).open()
    with contextlib.suppress(SilofitError):  # the server reports it
        serve_one_run(
            gate, Dial(address, gate.site.name, gate.site.kit, 60.0, keepalive), stay_quiet, [*map(resolve_name, mods)]
        )


def _do_what_every_site_would() -> None:
    """Import and build once, before the fork, what each site would otherwise do on its first request."""
    settle_arrow()
    for name in ("grpc._channel", "silofit_client.tables.batches", "silofit_client.tables.typed"):
        import_module(name)
    for kind in (Expr, Selection, Plan, Group, Hello, Columns, Declare, Declaration, Means, Spread):
        kind.model_rebuild()


def main(orders: IO[bytes]) -> None:
    _do_what_every_site_would()
    if not (line := orders.readline().strip()):
        return
    order = json.loads(line)
    if any(not each["data"].lower().endswith((".parquet", ".silofit-table")) for each in order["sites"]):
        import_module("silofit_client.tables.delimited")
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    clients = [
        context.Process(target=run_site, args=(each, order["address"], order["keepalive"], order["mods"]))
        for each in order["sites"]
    ]
    gc.freeze()  # or a collection in a client would copy every page
    gc.enable()
    try:
        for client in clients:
            client.start()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it stays to reap the clients, which must not inherit this
        if not orders.readline():
            shutil.rmtree(order["folder"], ignore_errors=True)  # the server was killed, and cannot remove the kits
    finally:
        for client in multiprocessing.active_children():
            client.kill()
            client.join()


if __name__ == "__main__":
    begin_command()
    main(sys.stdin.buffer)
