import gc
import os

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")

import pytest

import silofit_common  # noqa: F401  (switches off Flower's telemetry)
from silofit_client import site
from silofit_client.tables import typed
from support.layouts import SMALL_PARTS, Layout, reading_each_text_once
from support.processes import Processes
from support.tables import make_sites, write_sites


def pytest_collection_finish():
    gc.freeze()  # or every collection would search all that torch and pandas have imported, and Flower asks for many


def pytest_itemcollected(item):
    if "processes" in item.fixturenames or item.path.parent.name == "deployment":
        item.add_marker(pytest.mark.thorough)


@pytest.fixture
def sites():
    return make_sites()


LAYOUTS = {"in memory": (False, 1), "streamed": (True, 1), "several rows": (False, 4), "both": (True, 4)}


@pytest.fixture
def quick_reading(monkeypatch):
    monkeypatch.setattr(typed, "interpret", reading_each_text_once(typed.interpret))


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.thorough] * (name != "in memory")) for name in LAYOUTS])
def layout(request, tmp_path, monkeypatch, quick_reading):
    """Runs a test of the guards on each way in which a table can hold its people."""
    layout = Layout(tmp_path, *LAYOUTS[request.param])
    if layout.is_streamed:
        monkeypatch.setattr(site, "free_memory", lambda: 0)
        for module, name, size in SMALL_PARTS:
            monkeypatch.setattr(module, name, size * layout.copies)
    return layout


@pytest.fixture
def files(tmp_path, sites):
    return write_sites(tmp_path / "data", sites)


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as started:
        yield started


@pytest.fixture
def cli(capfd):
    """Runs a command in this process, and returns its status, its standard output and its standard error."""
    from silofit.cli import status_of

    def run(*arguments):
        capfd.readouterr()
        status = status_of([str(each) for each in arguments])
        return status, *capfd.readouterr()

    return run
