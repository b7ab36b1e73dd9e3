"""A live connection, for a notebook: the sites stay while one analysis follows another."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from silofit.api import as_users_meet
from silofit.launch.local import local_sites, starting_model
from silofit.launch.order import Launch
from silofit.launch.sources import by_site_column, site_sources
from silofit.predict.model import Model
from silofit_client.tables.options import ReadOptions
from silofit_common.crypto.kit import Kit
from silofit_common.errors import InputError
from silofit_common.names import listing, site_name
from silofit_common.results.loading import load_model, results_of_kind
from silofit_common.results.model import ModelFile
from silofit_common.results.result import Result
from silofit_common.results.studies import options_of
from silofit_common.spec.job import Job, make_job
from silofit_common.spec.linking import source_of
from silofit_common.spec.study import Study, check_name, linked_job
from silofit_common.wire.transport import KEEPALIVE
from silofit_server.grids.grpc_grid import GrpcGrid
from silofit_server.session.store import Store
from silofit_server.study.sites import ConnectedSites


class LiveSites:
    def __init__(
        self, connected: ConnectedSites, how: Launch, defaults: dict[str, Any], site_column: str | None
    ) -> None:
        self._connected = connected
        self._how = how
        self._defaults = defaults
        self._site_column = site_column
        self._count = 0
        self._jobs: dict[str, Job] = {}  # by name, for a later analysis that rests on one
        self._models: dict[str, ModelFile] = {}
        self._history: list[dict[str, Any]] = []  # of the latest analysis
        self._open = True
        self._turn = threading.Lock()  # a site answers one analysis at a time

    @property
    def names(self) -> tuple[str, ...]:
        return self._connected.names

    def fit(self, target: str | None = None, *, name: str | None = None, **job: Any) -> Model:
        """Fit a model. The options are those of `silofit.fit`, and the first may also be a formula."""
        first = {} if target is None else {"formula" if "~" in target else "target": target}
        if "describe" in job:
            raise InputError("fit returns a model. Use describe.")
        result = self._analyse(name, first | job)
        model: Model = Model(result, self._history) if isinstance(result, ModelFile) else as_users_meet(result)
        return model

    def describe(
        self, columns: Sequence[str] | str, *, name: str | None = None, layout: str = "tidy", **job: Any
    ) -> Any:
        """Describe the columns, as `silofit.describe` does."""
        return as_users_meet(self._analyse(name, {"describe": columns} | job), layout)

    def _analyse(self, name: str | None, own: dict[str, Any]) -> Result:
        overwrite = own.pop("overwrite", self._how.overwrite)
        job = linked_job(self._defaults, own, self._jobs, lambda path: options_of(load_model(path)))
        job = by_site_column(job, self._site_column)
        source = source_of(job.options)
        start = self._models.get(source) or load_model(source) if source else starting_model(job)
        with self._turn, threadpool_limits(1):
            if not self._open:
                raise InputError("The connection is closed. Use the sites inside the `with` block.")
            self._count += 1
            folder = check_name(name or f"analysis-{self._count}")
            with closing(Store(self._how.out and self._how.out / folder, job, overwrite=overwrite)) as store:
                with self._connected.ending_on_error(folder):
                    self._connected.convene(Study({folder: job}))
                result = self._connected.analyse(folder, store, start)
            self._history = list(store.history())
            for each, model in results_of_kind(ModelFile, {folder: result}).items():
                self._jobs[each] = job
                self._models[each] = model
            return result

    def close(self) -> None:
        with self._turn:
            self._open = False
            self._connected.end()

    def __repr__(self) -> str:
        return f"<silofit sites: {listing(self.names)}>"


@contextmanager
def serve(
    data: Any = None,
    *,
    listen: str | None = None,
    sites: int | Sequence[str] | None = None,
    kit: Path | str | None = None,
    insecure: bool = False,
    wait: float = 3600.0,
    out: Path | str | None = None,
    overwrite: bool = False,
    site_column: str | None = None,
    runtime: str = "inline",
    policy: Path | str | None = None,
    read: dict[str, Any] | None = None,
    verbose: bool = False,
    **defaults: Any,
) -> Iterator[LiveSites]:
    """Wait on `listen` for `sites`, a count or a list of names. Or start a site for each table in `data`.

    Other keywords are defaults for every analysis. With `out`, each is also saved in a folder of its name,
    and `overwrite` replaces what is there.
    """
    if isinstance(data, str) and sites is not None and listen is None:
        data, listen = None, data
    if (data is None) == (listen is None):
        raise InputError('Give either tables, or listen="HOST:PORT" with sites.')
    how = Launch.of(runtime=runtime, out=out, overwrite=overwrite, policy=policy, verbose=verbose)
    with ExitStack() as stack:
        if listen is None:
            sources = site_sources(
                data, Study.of(make_job(None, describe=["(all)"])), site_column, ReadOptions.of(read)
            )
            connected = stack.enter_context(local_sites(sources, how, []))
        else:
            if policy or read or site_column:
                raise InputError("policy, read and site_column are for tables on this machine. Each site has its own.")
            if not sites or (kit is None) != insecure:
                raise InputError(
                    "Give sites, and either kit, from `silofit provision`, or insecure=True for plain text."
                )
            names = (
                () if isinstance(sites, int) else tuple(map(site_name, [sites] if isinstance(sites, str) else sites))
            )
            grid = GrpcGrid(
                listen, Kit.load(Path(kit), "server") if kit else None, names or None, KEEPALIVE, how.progress.say
            )
            connected = ConnectedSites(
                stack.enter_context(grid), sites if isinstance(sites, int) else len(names), names, wait, how.progress
            )
        connected.gather()
        yield stack.enter_context(closing(LiveSites(connected, how, defaults, site_column)))
