"""Answers in the shape that Flower's own strategies expect, so that a user's strategy can drive a site.

The config must hold the `silofit-job` entry that `silofit.flower.federation` provides. The policy applies as ever.
"""

from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict

from silofit_client.handling import answer_parts
from silofit_client.site import Site
from silofit_common.protocol.training import JOB_ENTRY, Measure, Train

# Entries of the config that override the job, as Flower's strategies and examples spell them.
OVERRIDES = {
    "server-round": "round",
    "lr": "step",
    "proximal-mu": "mu",
    "local-epochs": "epochs",
    "batch-size": "batch_size",
}


def answer_stock(site: Site, message: Message) -> Message:
    [arrays] = message.content.array_records.values()
    [record] = message.content.config_records.values()
    config: dict[str, Any] = dict(record.items())
    [weights] = arrays.to_numpy_ndarrays()
    changes = {field: config[name] for name, field in OVERRIDES.items() if name in config}
    train = Train.unpack(config[JOB_ENTRY]).but(weights=weights, **changes)
    measure = Measure(plan=train.plan, weights=train.weights, loss=train.loss, delta=train.delta)
    request = train if message.metadata.message_type == "train" else measure
    sums = request.split(np.frombuffer(answer_parts(site, request, masked=False)["sums"][0], "<f8"))
    rows = int(sums["rows"])
    content = RecordDict({"metrics": MetricRecord({"num-examples": rows, "loss": float(sums["loss"]) / rows})})
    if request is train:
        content["arrays"] = ArrayRecord([sums["weights"] / rows])
    return Message(content, reply_to=message)
