"""Runs a drawn study, with its sites inside this process."""

import io
import tempfile
from contextlib import ExitStack, closing, contextmanager, nullcontext, redirect_stderr
from pathlib import Path
from unittest import mock

from generated.studies import MAIN, Draw
from silofit_client import site
from silofit_client.gate.history import History
from silofit_client.gate.policy import Policy
from silofit_common.errors import SilofitError
from silofit_common.results.result import Result
from silofit_common.spec.study import study_of
from silofit_server.study.folders import StudyFolder
from silofit_server.study.sites import ConnectedSites
from support.layouts import SMALL_PARTS
from support.wiring import Wiring


def result_or_refusal(draw: Draw) -> Result | SilofitError:
    """Return the main analysis's result, or the error that a user would be shown. Any other exception is raised."""
    try:
        with redirect_stderr(io.StringIO()), history_of(draw), sites_of(draw) as wiring:
            study = study_of({"analysis": draw.analyses}, "study.toml", None, {})
            connected = ConnectedSites(wiring.grid, len(wiring.tables), tuple(wiring.tables), 0.3, wiring.heard)
            with closing(StudyFolder(None, study)) as folder:
                outcome = folder.run(connected, lambda job: None)
    except SilofitError as error:
        return error
    return next(iter(outcome.failures.values()), None) or outcome.results[MAIN]


def history_of(draw: Draw):
    """Stand in for an exact answer on an earlier export, if the draw has one."""
    if not draw.is_of_a_changed_table:
        return nullcontext()
    return mock.patch.object(History, "_change", lambda self: None if self.new[0].draw else "the table has changed")


@contextmanager
def sites_of(draw: Draw):
    policy = Policy() if draw.guarded else Policy.unrestricted()
    policy = policy.model_copy(update={"person": "patient" if draw.repeated else None})
    tables = {name: rows.drop(columns="site") for name, rows in draw.table.groupby("site", sort=False)}
    if not draw.repeated and any(rows.patient.duplicated().any() for rows in tables.values()):
        policy = policy.model_copy(update={"one_row_each": True})
    if not draw.stored_as:
        yield Wiring(tables, policy)
        return
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for module, name, size in SMALL_PARTS:
            stack.enter_context(mock.patch.object(module, name, size))
        stack.enter_context(mock.patch.object(site, "free_memory", lambda: 0))
        wiring = Wiring({name: saved(rows, folder / (name + draw.stored_as)) for name, rows in tables.items()}, policy)
        for each in wiring.sites.values():
            each.memory_limit = 1 if draw.limits_memory else None
        yield wiring


def saved(rows, path: Path) -> Path:
    (rows.to_csv if path.suffix == ".csv" else rows.to_parquet)(path, index=False)
    return path
