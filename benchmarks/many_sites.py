"""a round of ten among 100, 1,000 and 10,000 simulated sites, beside Flower's simulation engine, and their set-up"""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

from benchmarks.federations import JOB, module_command
from benchmarks.measure import Clock, report, shown
from silofit.launch.local import launch_model
from silofit.launch.order import Launch
from silofit_client.tables.reading import Source
from silofit_common.spec.job import make_job
from support.isolation import can_isolate, run_on_loopback_alone

ROWS, FEATURES, PICKED = 20, 5, 10


def shard(number):
    random = np.random.default_rng(number)
    x = random.normal(size=(ROWS, FEATURES))
    return x, x @ np.linspace(-1, 1, FEATURES) + random.normal(size=ROWS)


def ours(count):
    """Print the seconds before the first round ends, the mean round over a whole cycle, and the megabytes."""
    shards = map(shard, range(count))
    sources = {
        f"s{n}": Source({f"x{j}": each for j, each in enumerate(x.T)} | {"y": y}) for n, (x, y) in enumerate(shards)
    }
    job = make_job(rounds=max(count // PICKED, 100) + 1, fraction=PICKED / count, **JOB)
    clock, start = Clock(), time.perf_counter()
    launch_model(sources, job, Launch(runtime="inline", progress=clock))
    mean_round = np.diff(clock.times[:-1]).mean()  # with the evaluations, but for the last one
    print(json.dumps([clock.times[0] - start, mean_round, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000]))


def flowers(count):
    """Print the median round of a plain Flower app with the same local work, and no evaluation."""
    from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
    from flwr.clientapp import ClientApp
    from flwr.serverapp import ServerApp
    from flwr.serverapp.strategy import FedAvg
    from flwr.simulation import run_simulation

    client, server, times = ClientApp(), ServerApp(), []

    @client.train()
    def train(message, context):
        x, y = shard(context.node_config["partition-id"])
        z, [weights] = np.column_stack([np.ones(ROWS), x]), message.content["arrays"].to_numpy_ndarrays()
        weights = weights - JOB["lr"] * 2 * (z @ weights - y) @ z / ROWS
        content = {"arrays": ArrayRecord([weights]), "metrics": MetricRecord({"num-examples": ROWS})}
        return Message(RecordDict(content), reply_to=message)

    @server.main()
    def run(grid, context):
        strategy = FedAvg(fraction_train=PICKED / count, fraction_evaluate=0, min_available_nodes=count)
        strategy.start(
            grid, ArrayRecord([np.zeros(FEATURES + 1)]), 40, evaluate_fn=lambda *_: times.append(time.perf_counter())
        )

    run_simulation(server, client, count, backend_config={"client_resources": {"num_cpus": 1, "num_gpus": 0}})
    print("seconds", statistics.median(np.diff(times)))


def main():
    found = {}
    for count in (100, 1000, 10_000):
        printed = subprocess.check_output(module_command("many_sites", "ours", str(count)))
        set_up, found[count], megabytes = json.loads(printed)
        print(
            f"  {count:,} sites: set-up {shown(set_up)}, a round {shown(found[count])}, {megabytes:,.0f} MB", flush=True
        )
    report("a round among 10,000", found[10_000], "among 100", found[100], at_most=2)
    if not can_isolate():
        print("  Flower's engine is left out: Ray needs a network namespace of its own here.")
        return
    with tempfile.TemporaryDirectory() as home:
        printed = run_on_loopback_alone(module_command("many_sites", "flowers", "1000"), home)
    theirs = next(float(line.split()[1]) for line in printed.splitlines() if line.startswith("seconds "))
    report("a round among 1,000", found[1000], "Flower's simulation engine", theirs, at_least=20)


if __name__ == "__main__":
    {"ours": ours, "flowers": flowers}[sys.argv[1]](int(sys.argv[2]))
