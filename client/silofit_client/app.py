"""The Flower ClientApp. Every runtime runs this one."""

from collections.abc import Callable, Sequence
from functools import cache, partial

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import Mod

from silofit_client.answers import ANSWERS
from silofit_client.gate.approval import Custodian
from silofit_client.gate.gate import Gate
from silofit_client.gate.steps import OWN_REQUESTS
from silofit_client.memory import Memory
from silofit_client.mods import train_within
from silofit_client.settings import SiteSettings
from silofit_common.statistics.request import Request
from silofit_common.wire.flower import content, parts_in, reply


def handle(
    gate_of: Callable[[Context], Gate], mods: Sequence[Mod], kind: type[Request], message: Message, context: Context
) -> Message:
    gate = gate_of(context)
    gate.site.memory = Memory(context.state)
    gate.site.around_training = partial(train_within, mods, message, context)
    return reply(content(gate.answer(kind, parts_in(message) or {})), message)


def client_app(gate_of: Callable[[Context], Gate], mods: Sequence[Mod] = ()) -> ClientApp:
    """Make the app. `mods` wrap a site's local training, after the gate has passed the request."""
    made = ClientApp()
    for kind in (*ANSWERS, *OWN_REQUESTS):
        category, action = kind.route.split(".")
        getattr(made, category)(action)(partial(handle, gate_of, mods, kind))
    return made


@cache
def _configured_gate(config: tuple[tuple[str, object], ...]) -> Gate:
    settings = SiteSettings.from_node_config(dict(config))
    gate = settings.open()
    if settings.study:
        gate.custodian = Custodian()
    return gate


# For a SuperNode that needs no approvals. `silofit.supernode` has the one that takes them.
app = client_app(lambda context: _configured_gate(tuple(context.node_config.items())))
