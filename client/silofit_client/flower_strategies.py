"""Answers in the shape that Flower's own strategies expect, so that a user's strategy can drive a site.

The config must hold the `silofit-job` entry that `silofit.flower.federation` provides. The policy applies as ever.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from flwr.app import Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp.typing import Mod
from pydantic import ValidationError

from silofit_client.gate.gate import Gate
from silofit_common.errors import first_problem
from silofit_common.statistics.request import Fault, FaultError, Request
from silofit_common.statistics.training import JOB_ENTRY, Measure, Train
from silofit_common.wire.arrays import laid_out_as, weights_in
from silofit_common.wire.flower import Parts

# Entries of the config that override the job, as Flower's strategies and examples spell them.
OVERRIDES = {
    "server-round": "round",
    "lr": "step",
    "proximal-mu": "mu",
    "local-epochs": "epochs",
    "batch-size": "batch_size",
}


def answer_flower_strategy(gate: Gate, message: Message) -> Message:
    route = message.metadata.message_type
    request = None

    def unpacked() -> tuple[Request, Parts]:
        nonlocal request
        request = _request_in(message)
        return request, {}

    parts = gate.release(route, unpacked)
    if "fault" in parts or request is None:
        return Message(Error(0, Fault.unpack(parts["fault"]).text), reply_to=message)
    sums = request.split(np.frombuffer(parts["sums"][0], "<f8"))
    rows = int(sums["rows"])
    loss = float(sums["loss"] / sums["rows"])
    aliases = ["train_loss"] * ("coefficients" in sums)  # as QFedAvg names it
    content = RecordDict(
        {"metrics": MetricRecord({"num-examples": rows, "loss": loss, **dict.fromkeys(aliases, loss)})}
    )
    if "coefficients" in sums:
        content["arrays"] = laid_out_as(next(iter(message.content.array_records.values())), sums["coefficients"] / rows)
    return Message(content, reply_to=message)


def _request_in(message: Message) -> Request:
    arrays = list(message.content.array_records.values())
    records = message.content.config_records.values()
    config: dict[str, Any] = {name: value for record in records for name, value in record.items()}
    if len(arrays) != 1 or JOB_ENTRY not in config:
        raise FaultError("input", "it needs one ArrayRecord, and `sites.config` as train_config and evaluate_config")
    job = Train.unpack(config[JOB_ENTRY])
    try:
        changes = {field: config[name] for name, field in OVERRIDES.items() if name in config}
        train = job.but(coefficients=weights_in(arrays[0], job.plan.width), by_own_strategy=True, **changes)
    except ValueError as error:
        raise FaultError("input", first_problem(error) if isinstance(error, ValidationError) else str(error)) from None
    if decay := config.get("lr-decay"):
        train = train.but(step=train.step / (1 + decay * max(train.round - 1, 0)))
    if message.metadata.message_type == "train":
        return train
    return Measure(plan=train.plan, coefficients=train.coefficients, loss=train.loss)


def with_clipping(mods: Sequence[Mod]) -> list[Mod]:
    """Flower's client-side wrappers only ask for clipping. Unless one of these mods clips, add one that does."""

    def clipping_mod(message: Message, context: Context, call_next: Callable[[Message, Context], Message]) -> Message:
        if not any("clipping_norm" in record for record in message.content.config_records.values()):
            return call_next(message, context)
        from flwr.clientapp.mod import adaptiveclipping_mod  # it clips as the fixed one does, and says whether it did

        return adaptiveclipping_mod(message, context, call_next)

    clips = any(getattr(mod, "__name__", "") in ("fixedclipping_mod", "adaptiveclipping_mod") for mod in mods)
    return [*mods] if clips else [*mods, clipping_mod]
