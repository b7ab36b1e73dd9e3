"""Our sites under a Flower strategy of the user's own."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp.strategy import Strategy

from silofit.launch.local import local_grid, starting_model
from silofit.launch.order import SiteCode
from silofit.predict.model import Model
from silofit_client.gate.policy import Policy
from silofit_client.tables.reading import Source
from silofit_common.errors import InputError
from silofit_common.names import joined_by_and
from silofit_common.results.model import ModelFile
from silofit_common.spec.job import Job
from silofit_common.spec.options import flag
from silofit_common.spec.parsing import OF_OUR_STRATEGIES
from silofit_common.spec.strategies import OWN
from silofit_common.spec.study import UNNAMED, Study
from silofit_server.analyses.lookup import training_procedure
from silofit_server.grids.base import Relay
from silofit_server.rounds import BUILT_IN
from silofit_server.rounds.grid import SummingGrid
from silofit_server.rounds.loop import fit_of, take_weights
from silofit_server.rounds.own import check_masks, grid_for_flower, seeded, takes_only_a_mean, train_with
from silofit_server.rounds.strategy import RoundStrategy
from silofit_server.session.fit import Fit
from silofit_server.session.session import Session
from silofit_server.session.store import Store
from silofit_server.study.sites import ConnectedSites
from silofit_server.survey.survey import Survey


def _as_local_work(job: Job) -> Job:
    """Return the job as FedProx, with a proximal term only if the user gave one, or a strategy that has one."""
    options = job.options
    has_mu = "mu" in options.model_fields_set or "mu" not in job.unused
    return job.but(
        strategy="fedprox", mu=(0.1 if options.mu == "adaptive" else options.mu) if has_mu else 0.0, aggregate="mean"
    )


@dataclass(frozen=True)
class _Surveyed:
    """The sites after a survey, which has settled whether their sums are masked."""

    session: Session
    grid: SummingGrid
    is_built_in: bool


class _CurrentGrid(Relay[SummingGrid]):
    """The one Grid that a user holds, whichever survey is the latest."""

    def __init__(self, sites: "Sites") -> None:
        self._sites = sites

    @property
    def _grid(self) -> SummingGrid:  # type: ignore[override]
        return self._sites.surveyed().grid

    @property
    def run(self) -> Any:
        return self._grid.run

    def connected(self) -> dict[str, int]:
        return self._grid.connected()

    def get_node_ids(self) -> Iterable[int]:
        return self._grid.get_node_ids()


class Sites:
    """Sites that are ready for `run(strategy)`, or for `strategy.start(sites.grid, sites.arrays, ...)`."""

    def __init__(self, connected: ConnectedSites, job: Job, start: ModelFile | None) -> None:
        self.grid = _CurrentGrid(self)
        self._connected = connected
        self._job = job
        self._start = start
        self._latest: _Surveyed | None = None
        self._first_config = ConfigRecord()
        self._config: ConfigRecord | None = None
        self._arrays: ArrayRecord | None = None

    def _survey(self, job: Job) -> tuple[Session, Survey]:
        connected = self._connected
        connected.convene(Study.of(job))
        session = connected.seat(connected.session(UNNAMED, Store(None, job), self._start))
        return session, training_procedure(job).survey(session)

    def _for_flower(self, may_mask: bool) -> _Surveyed:
        job = _as_local_work(self._job if may_mask else self._job.but(secure="off"))
        session, survey = self._survey(job)
        grid, self._first_config = grid_for_flower(session, training_procedure(job).analysis, survey)
        if self._latest and self._latest.is_built_in:  # its arrays were of another basis
            self._arrays = None
        self._latest = _Surveyed(session, grid, is_built_in=False)
        return self._latest

    def surveyed(self) -> _Surveyed:
        """Nothing is known of a strategy that is started by hand, so it gets masks only if the job insists."""
        return self._latest or self._for_flower(may_mask=self._job.analysis.secure == "on")

    @property
    def count(self) -> int:
        return len(self.surveyed().grid.connected())

    @property
    def arrays(self) -> ArrayRecord:
        if self._arrays is None:
            self._arrays = ArrayRecord([self.surveyed().grid.state.coefficients])
        return self._arrays

    @arrays.setter
    def arrays(self, arrays: ArrayRecord) -> None:
        self._arrays = arrays

    @property
    def config(self) -> ConfigRecord:
        """Flower's strategies write in their config, so one that has been used gives way to a fresh one."""
        self.surveyed()
        if self._config is None or "server-round" in self._config:
            self._config = ConfigRecord(dict(self._first_config))
        return self._config

    def strategy(self) -> Strategy:
        """Return the job's strategy as one of Flower's. Call it before reading `arrays`, whose basis it may change."""
        if "rounds" in self._job.unused:
            raise InputError("The exact strategy has no rounds, so it is no Flower Strategy. Use silofit.fit.")
        session, survey = self._survey(self._job)
        analysis = training_procedure(self._job).analysis
        strategy = BUILT_IN[analysis.strategy](SummingGrid(session, analysis, survey))
        strategy.sites.begin(strategy.first_state(self._start))
        self._latest = _Surveyed(session, strategy.sites, is_built_in=True)
        self._arrays = None
        return strategy

    def run(self, strategy: Strategy) -> Model:
        """Run it for the job's rounds. The sums are masked if the job's would be, and it takes only their mean."""
        if not isinstance(strategy, RoundStrategy):
            check_masks(strategy, self._job.analysis.secure)
            self._for_flower(may_mask=takes_only_a_mean(strategy))
        latest = self.surveyed()
        return self._evaluated(
            train_with(strategy, latest.session, latest.grid, self.arrays, ConfigRecord(dict(self.config)))
        )

    def model(self, arrays: ArrayRecord) -> Model:
        """Return the model that these weights stand for, evaluated at the sites."""
        grid = self.surveyed().grid
        take_weights(grid, arrays)
        options = self._job.options
        if "rounds" in options.model_fields_set and grid.rounds != options.rounds:
            self.surveyed().session.note(f"The strategy ran {grid.rounds} rounds, and not the job's {options.rounds}.")
        return self._evaluated(fit_of(grid))

    def _evaluated(self, fit: Fit) -> Model:
        latest = self.surveyed()
        session = latest.session
        given = self._job.options.model_fields_set
        if idle := [flag(name) for name in OF_OUR_STRATEGIES if name in given and not latest.is_built_in]:
            session.note(f"Under a Flower strategy, {joined_by_and(idle)} can have no effect.")
        model = training_procedure(session.job).evaluate(session, latest.grid.survey, fit)
        job = model.job | {"rounds": fit.rounds} | ({} if latest.is_built_in else {"strategy": OWN})
        changes = {
            "job": job,
            "exchanges": session.federation.courier.exchanges,
            "notes": list(session.checkpoint.notes),
        }
        return Model(model.model_copy(update=changes), list(session.setup.store.history()))


@contextmanager
def hosted(
    runtime: str, sources: Mapping[str, Source], job: Job, policy: Policy, mods: Sequence[Any] = ()
) -> Iterator[Sites]:
    if job.is_exact_by_default:
        job = job.but(strategy="fedavg")
    training_procedure(_as_local_work(job))  # it refuses what a Flower strategy cannot do, before any site starts
    start = starting_model(job)
    with seeded(job.analysis.seed), local_grid(runtime, sources, policy, SiteCode.of([job], mods)) as grid:
        yield Sites(ConnectedSites(grid, len(sources), tuple(sources), wait=20.0 + len(sources)), job, start)
