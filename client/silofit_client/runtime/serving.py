"""A site's part in one run over gRPC, or in a standing server's studies."""

from collections.abc import Sequence
from functools import partial

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import Mod

from silofit_client.app import client_app, handle
from silofit_client.gate.gate import Gate
from silofit_client.runtime.connection import Connection, Dial, Office
from silofit_common.console import Say
from silofit_common.statistics.request import Request
from silofit_common.statistics.screening import Propose
from silofit_common.statistics.standing import AskForExport, AskForMark, Deliver
from silofit_common.statistics.survey import Finish


def office_of(gate: Gate) -> Office:
    """Return the app for a second gate, with its own copy of the table. It gives no sum."""

    def answer(kind: type[Request], message: Message, context: Context) -> Message:
        reply = handle(lambda _: gate, (), kind, message, context)
        if kind in (Propose, AskForExport):
            gate.site.let_go_if_large()
        return reply

    gate.is_office = True
    app = ClientApp()
    for kind in (Propose, AskForMark, AskForExport, Deliver):
        app.query(kind.route.partition(".")[2])(partial(answer, kind))
    return Office(app, lambda: gate.site.finished is not None)


def serve_one_run(gate: Gate, dial: Dial, tell: Say, mods: Sequence[Mod] = (), office: Gate | None = None) -> Finish:
    def outcome() -> Finish | None:
        return gate.site.finished or (office.site.finished if office else None)

    connection = Connection(client_app(lambda context: gate, mods), dial, tell, office_of(office) if office else None)
    connection.serve(lambda: outcome() is not None)
    return outcome() or Finish(status=1)
