"""The Flower ClientApp. Every runtime runs this one."""

from collections.abc import Callable
from functools import cache, partial

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp

from silofit_client import audit
from silofit_client.answers import ANSWERS
from silofit_client.handling import answer_parts, check_protocol, fault_for
from silofit_client.masking import Masker, offer_key
from silofit_client.memory import Memory
from silofit_client.site import Site
from silofit_client.stock import answer_stock
from silofit_common.protocol.envelope import parts_of
from silofit_common.protocol.flower import RECORD, reply
from silofit_common.protocol.masking import Group
from silofit_common.protocol.request import Request

Handler = Callable[[Message, Context], Message]


def client_app(site_of: Callable[[Context], Site]) -> ClientApp:
    def guard_mod(message: Message, context: Context, call_next: Handler) -> Message:
        """No error leaves as it is, and nothing leaves unrecorded."""
        site = site_of(context)
        site.memory = Memory(context.state)
        try:
            answer = call_next(message, context)
        except Exception as error:
            fault = fault_for(site, error)
            ours = message.has_content() and RECORD in message.content
            answer = (
                reply({"fault": fault.pack()}, message) if ours else Message(Error(0, fault.text), reply_to=message)
            )
        if site.audit is not None:
            audit.record(site.audit, message, answer)
        return answer

    def masking_mod(message: Message, context: Context, call_next: Handler) -> Message:
        parts = parts_of(message)
        check_protocol(parts)
        if "group" not in parts:
            return call_next(message, context)
        site = site_of(context)
        masker = Masker(site, Group.unpack(parts["group"]), parts["request"])
        answer = parts_of(call_next(message, context))
        answer["masked"] = masker.mask(answer.pop("sums")[0]).pack()
        answer["key"] = offer_key(site)
        return reply(answer, message)

    def handle(kind: type[Request], message: Message, context: Context) -> Message:
        parts = parts_of(message)
        return reply(answer_parts(site_of(context), kind.unpack(parts["request"]), "group" in parts), message)

    made = ClientApp(mods=[guard_mod])
    for kind in ANSWERS:
        category, action = kind.route.split(".")
        getattr(made, category)(action, mods=[masking_mod])(partial(handle, kind))
    for register in (made.train(), made.evaluate()):
        register(lambda message, context: answer_stock(site_of(context), message))
    return made


@cache
def _configured_site(settings: tuple[tuple[str, object], ...]) -> Site:
    return Site.from_settings(dict(settings))


# For a SuperNode, whose --node-config names the table, the kit and the policy.
app = client_app(lambda context: _configured_site(tuple(context.node_config.items())))
