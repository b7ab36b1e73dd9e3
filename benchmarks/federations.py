"""The job whose rounds are timed: FedAvg, 200 rows and 20 features at each site, E = 1 and B = 32."""

import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from benchmarks.measure import SILOFIT, Clock, answering_all, table
from silofit.launch.local import launch_model
from silofit.launch.order import Launch
from silofit_client.tables.reading import Source
from silofit_common.spec.job import make_job
from silofit_common.spec.study import Study
from silofit_server.grids.grpc_grid import GrpcGrid
from silofit_server.study.folders import StudyFolder
from silofit_server.study.sites import ConnectedSites

JOB = {"target": "y", "local_epochs": 1, "lr": 0.02, "backend": "numpy"}


@contextmanager
def site_files(count):
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder) / f"site{number}.csv" for number in range(count)]
        for number, path in enumerate(paths):
            table(200, 20, number % 10).to_csv(path, index=False)
        yield paths


@contextmanager
def running(commands):
    with ExitStack() as stack:
        for words in commands:
            process = stack.enter_context(
                subprocess.Popen(list(map(str, words)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            )
            stack.callback(process.kill)
        yield


def plain_round(paths, rounds):
    """With `silofit client` processes, no TLS and no masks. The server writes its history and checkpoints."""
    clock, job = Clock(), make_job(rounds=rounds, secure="off", **JOB)
    with GrpcGrid("127.0.0.1:0", None) as grid, tempfile.TemporaryDirectory() as out:
        clients = (
            [*SILOFIT, "client", path, "--server", f"127.0.0.1:{grid.port}", *answering_all(out)] for path in paths
        )
        with running(clients), closing(StudyFolder(Path(out), Study.of(job))) as folder:
            folder.run(ConnectedSites(grid, len(paths), wait=120, progress=clock), lambda job: None)
    return clock.median_round()


def local_round(paths, rounds, runtime="grpc", **job):
    """As `silofit fit` runs it, with TLS."""
    clock = Clock()
    launch_model(
        {path.stem: Source(path) for path in paths},
        make_job(rounds=rounds, **JOB | job),
        Launch(runtime=runtime, progress=clock),
    )
    return clock.median_round()


def module_command(name, *arguments):
    return [sys.executable, "-m", f"benchmarks.{name}", *arguments]
