"""Flower's client mods, around a site's local training. They run inside the gate, so what they return is then masked.

A mod sees a message as any Flower ClientApp would get it: the weights as `arrays`, and a `config`.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp.typing import ClientAppCallable, Mod

from silofit_client.training.descent import Trained
from silofit_common.statistics.request import FaultError
from silofit_common.statistics.training import CONFIG_FIELDS, Train
from silofit_common.wire import flower
from silofit_common.wire.arrays import weights_in

OUR_METRICS = ("num-examples", "loss", "train_loss")


def train_within(
    mods: Sequence[Mod], carrier: Message, context: Context, request: Train, train: Callable[[Train], Trained]
) -> Trained:
    """Train as the mods would have it. `carrier` is the message that brought the request."""
    mods = _with_clipping(mods, request)
    if not mods:
        return train(request)
    results: list[Trained] = []

    def innermost(message: Message, context: Context) -> Message:
        config = message.content.config_records["config"]
        changes = {field: config[name] for name, field in CONFIG_FIELDS.items() if name in config}
        weights = weights_in(message.content.array_records["arrays"], request.shape)
        results.append(trained := train(request.but(coefficients=weights, **changes)))
        mean_loss = trained.loss / trained.rows
        metrics = MetricRecord(dict(zip(OUR_METRICS, (trained.rows, mean_loss, mean_loss), strict=True)))
        return flower.reply(RecordDict({"arrays": ArrayRecord([trained.coefficients]), "metrics": metrics}), message)

    def wrapped(inner: ClientAppCallable, mod: Mod) -> ClientAppCallable:
        return lambda message, context: mod(message, context, inner)

    entries: dict[str, Any] = {name: getattr(request, field) for name, field in CONFIG_FIELDS.items()}
    content = RecordDict(
        {"arrays": ArrayRecord([request.coefficients]), "config": ConfigRecord(entries | (request.config or {}))}
    )
    core: ClientAppCallable = innermost
    reply = reduce(wrapped, reversed(mods), core)(flower.retyped(carrier, content, "train"), context)
    if reply.has_error() or not results:
        raise FaultError(
            "input", "one of its Flower mods did not let it train", reply.error.reason if reply.has_error() else None
        )
    added = {
        name: value
        for record in reply.content.metric_records.values()
        for name, value in record.items()
        if name not in OUR_METRICS
    }
    [arrays] = reply.content.array_records.values()
    return results[-1]._replace(coefficients=weights_in(arrays, request.shape), metrics=added or None)


def _with_clipping(mods: Sequence[Mod], request: Train) -> Sequence[Mod]:
    """Flower's client-side wrappers only ask for clipping. Unless one of these mods clips, add one that does."""
    clips = any(getattr(mod, "__name__", "") in ("fixedclipping_mod", "adaptiveclipping_mod") for mod in mods)
    if clips or "clipping_norm" not in (request.config or ()):
        return mods
    from flwr.clientapp.mod import adaptiveclipping_mod  # it clips as the fixed one does, and says whether it did

    return [*mods, adaptiveclipping_mod]
