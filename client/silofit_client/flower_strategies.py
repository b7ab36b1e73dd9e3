"""Answers in the shape that Flower's own strategies expect, so that a user's strategy can drive a site.

The config must hold the `silofit-job` entry that `silofit.flower.federation` provides. The policy applies as ever.
"""

from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Error, Message, MetricRecord, RecordDict

from silofit_client.release.gate import Gate
from silofit_common.protocol.flower import Parts
from silofit_common.protocol.request import Fault, Request
from silofit_common.protocol.training import JOB_ENTRY, Measure, Train

# Entries of the config that override the job, as Flower's strategies and examples spell them.
OVERRIDES = {
    "server-round": "round",
    "lr": "step",
    "proximal-mu": "mu",
    "local-epochs": "epochs",
    "batch-size": "batch_size",
}


def answer_flower_strategy(gate: Gate, message: Message) -> Message:
    route, request = message.metadata.message_type, None

    def unpacked() -> tuple[Request, Parts]:
        nonlocal request
        request = _request_in(message)
        return request, {}

    parts = gate.release(route, unpacked)
    if "fault" in parts or request is None:
        return Message(Error(0, Fault.unpack(parts["fault"]).text), reply_to=message)
    sums = request.split(np.frombuffer(parts["sums"][0], "<f8"))
    rows = int(sums["rows"])
    content = RecordDict({"metrics": MetricRecord({"num-examples": rows, "loss": float(sums["loss"]) / rows})})
    if "weights" in sums:
        content["arrays"] = ArrayRecord([sums["weights"] / rows])
    return Message(content, reply_to=message)


def _request_in(message: Message) -> Request:
    [arrays] = message.content.array_records.values()
    [record] = message.content.config_records.values()
    config: dict[str, Any] = dict(record.items())
    [weights] = arrays.to_numpy_ndarrays()
    changes = {field: config[name] for name, field in OVERRIDES.items() if name in config}
    train = Train.unpack(config[JOB_ENTRY]).but(weights=weights, **changes)
    if message.metadata.message_type == "train":
        return train
    return Measure(plan=train.plan, weights=train.weights, loss=train.loss)
