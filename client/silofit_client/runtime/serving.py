"""A site's part in one run over gRPC."""

from collections.abc import Sequence

from flwr.clientapp.typing import Mod

from silofit_client.app import client_app
from silofit_client.gate.gate import Gate
from silofit_client.runtime.connection import Connection, Dial
from silofit_common.console import Say
from silofit_common.statistics.survey import Finish


def serve_one_run(gate: Gate, dial: Dial, tell: Say, mods: Sequence[Mod] = ()) -> Finish:
    Connection(client_app(lambda context: gate, mods), dial, tell).serve(lambda: gate.site.finished is not None)
    return gate.site.finished or Finish(status=1)
