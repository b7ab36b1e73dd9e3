import json
import signal
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

import silofit
from silofit_client.runtime.connection import Connection, Dial
from silofit_common.console import stay_quiet
from silofit_server.grids.grpc_grid import GrpcGrid
from support.processes import PATIENCE, free_address, wait_until
from support.tables import make_sites


@pytest.mark.parametrize(
    "job",
    [
        {"fraction": 0.5, "loss": "huber", "strategy": "fedprox"},
        {"fraction": 0.75, "backend": "numba"},
        {"strategy": "exact"},
    ],
)
def test_grpc_and_inline_give_the_same_bits(files, job):
    remote, inline = (silofit.fit(files, "y", rounds=10, runtime=each, **job) for each in ("grpc", "inline"))
    assert (remote.intercept, remote.coefficients) == (inline.intercept, inline.coefficients)
    assert remote.secure


@pytest.mark.slow
def test_superlink_gives_the_same_bits():
    job = {"rounds": 2, "fraction": 0.5, "lr": 0.05}
    remote, inline = (silofit.fit(make_sites(2), "y", runtime=each, **job) for each in ("superlink", "inline"))
    assert (remote.intercept, remote.coefficients) == (inline.intercept, inline.coefficients)


def test_flowers_stock_fedavg_and_a_plain_client_app_run_over_our_grid():
    def plain_app(value, rows):
        app = ClientApp()

        @app.train()
        def train(message, context):
            arrays = ArrayRecord([message.content["arrays"].to_numpy_ndarrays()[0] + value])
            return Message(
                RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": rows})}), reply_to=message
            )

        return app

    done = threading.Event()
    with GrpcGrid("127.0.0.1:0", None) as grid:
        for name, value, rows in (("a", 1.0, 10), ("b", 5.0, 30)):
            connection = Connection(plain_app(value, rows), Dial(f"127.0.0.1:{grid.port}", name, None), stay_quiet)
            threading.Thread(target=connection.serve, args=(done.is_set,), daemon=True).start()
        result = FedAvg(fraction_evaluate=0).start(grid, ArrayRecord([np.zeros(2)]), num_rounds=3)
        done.set()
    np.testing.assert_allclose(result.arrays.to_numpy_ndarrays()[0], [12, 12])


def test_a_fork_that_is_ended_while_it_starts_says_nothing():
    script = """
import os, signal, time
from silofit.launch.sandbox import Sandbox
signal.signal(signal.SIGTERM, signal.default_int_handler)  # as the command does
begun, tell = os.pipe()
with Sandbox() as box:
    box.fork(lambda orders: (os.write(tell, b"."), time.sleep(60)))
    os.read(begun, 1)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr == ""


@pytest.mark.parametrize("moment", ["before", "after_in_parent", "after_in_child"])
def test_a_launcher_that_is_ended_while_it_forks_a_site_says_nothing(files, tmp_path, moment):
    script = f"""
import os, signal, sys
from silofit.launch import clients
os.register_at_fork({moment}=lambda: os.killpg(0, signal.SIGTERM))
clients.main(sys.stdin.buffer)
"""
    site = {"data": str(files[0]), "name": "site0"}
    order = {"address": free_address(), "keepalive": 1, "sites": [site], "mods": [], "folder": str(tmp_path / "kits")}
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], text=True, start_new_session=True, **pipes) as launcher:
        print(json.dumps(order), end="\n\n", file=launcher.stdin, flush=True)
        launcher.wait(PATIENCE)  # with the pipe still open, as a fork of the user's program would keep it
        assert launcher.stderr.read() == ""


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)])
def test_fit_leaves_no_process_behind(processes, files, tmp_path, monkeypatch, sent, status):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    interruptible = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    fit = processes.start("fit", *files, "--target", "y", "--rounds", 5000, "--out", processes.out, **interruptible)
    processes.await_round(2)
    children = psutil.Process(fit.pid).children(recursive=True)
    assert len(children) > len(files)
    fit.send_signal(sent)
    fit.ends_with(status)

    def is_gone(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(is_gone, children)), "the clients to end")
    assert not (processes.out / "model.json").exists()
    wait_until(lambda: not list(scratch.iterdir()), "the throwaway kits to go")


def test_vertical_fit_and_joint_scoring_across_processes(processes, tmp_path):
    import pandas as pd

    from support.tables import write_sites
    from support.views import split_by_columns

    parties, _ = split_by_columns(make_sites(1)["site0"], {"bank": ["age", "y"], "shop": ["dose", "ward"]})
    files, kits = write_sites(tmp_path / "data", parties), processes.provision(parties)
    for party in parties:
        (tmp_path / party).mkdir()
        (tmp_path / party / "policy.toml").write_text("allow_scoring = true")
    own = "--keep-serving", "--predictions", "scores.csv"
    bank, _ = (
        processes.client(path, *own, "--policy", f"{path.stem}/policy.toml", "--out", path.stem, kits=kits)
        for path in files
    )
    processes.server("--sites", 2, "--target", "y", "--mode", "vertical", "--id-column", "id", kits=kits).ends_with(0)
    assert silofit.load(tmp_path / "shop") == silofit.load(processes.out)
    parties["bank"].assign(age=parties["bank"].age + 10).to_csv(files[0], index=False)  # read anew for the next run
    processes.server("--score", processes.out / "model.json", kits=kits).ends_with(0)
    np.testing.assert_allclose(
        pd.read_csv(tmp_path / "scores.csv").prediction, silofit.load(processes.out).predict(files), atol=1e-8
    )
    assert bank.poll() is None
