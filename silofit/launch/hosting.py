"""Our sites under a Flower strategy of the user's own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from flwr.app import ArrayRecord
from flwr.serverapp.strategy import Strategy

from silofit.launch.local import local_grid, starting_model
from silofit.predict.model import Model
from silofit_client.gate.policy import Policy
from silofit_client.tables.reading import Source
from silofit_common.errors import InputError
from silofit_common.names import joined_by_and
from silofit_common.spec.job import Job
from silofit_common.spec.options import flag
from silofit_common.spec.parsing import OF_OUR_OWN_LOOP
from silofit_common.spec.strategies import OWN
from silofit_common.spec.study import UNNAMED, Study
from silofit_server.analyses.lookup import training_procedure
from silofit_server.rounds import ALGORITHMS
from silofit_server.rounds.own import FlowerLoop, seeded
from silofit_server.rounds.strategy import AlgorithmStrategy
from silofit_server.session.session import Session
from silofit_server.session.store import Store
from silofit_server.study.sites import ConnectedSites


def _as_local_work(job: Job) -> Job:
    """Return the job as FedProx, with a proximal term only if the user gave one, or a strategy that has one."""
    options = job.options
    has_mu = "mu" in options.model_fields_set or "mu" not in job.unused
    return job.but(strategy="fedprox", mu=options.mu if has_mu else 0.0)


class Sites(FlowerLoop):
    """Surveyed sites, ready for `run(strategy)`, or for `strategy.start(sites.grid, sites.arrays, ...)`."""

    def __init__(self, session: Session) -> None:
        self._regression = training_procedure(_as_local_work(session.job))
        self._survey = self._regression.survey(session)
        super().__init__(session, self._regression.analysis, self._survey)
        courier = session.federation.courier
        self._ours = False
        self.spent = courier.exchanges, courier.bytes_up, courier.bytes_down  # on the survey

    def strategy(self) -> Strategy:
        """Return the job's strategy as one of Flower's. Call it before reading `arrays`, whose basis it may change."""
        federation = self._session.federation
        if "rounds" in self._session.job.unused:
            raise InputError("The exact strategy has no rounds, so it is no Flower Strategy. Use silofit.fit.")
        analysis = training_procedure(self._session.job).analysis
        algorithm = ALGORITHMS[analysis.strategy](analysis, self._survey)
        self.state = algorithm.start(federation.ask, self._session.setup.start)
        self._ours = True
        self.arrays = ArrayRecord([self.state.coefficients])
        return AlgorithmStrategy(algorithm, self.state, federation)

    def run(self, strategy: Strategy, watch: Callable[[], None] | None = None) -> Model:
        """Run it for the job's rounds. `watch` is called after each, when `state` has the new weights."""
        return self.model(self.train(strategy, watch))

    def model(self, arrays: ArrayRecord) -> Model:
        """Return the model that these weights stand for, evaluated at the sites."""
        session = self._session
        grid = self.grid
        fit = self.fit_of(arrays)
        given = session.job.options.model_fields_set
        if idle := [flag(name) for name in OF_OUR_OWN_LOOP if name in given and not self._ours]:
            session.note(f"Under a Flower strategy, {joined_by_and(idle)} can have no effect.")
        if "rounds" in given and grid.rounds != session.job.options.rounds:
            session.note(f"The strategy ran {grid.rounds} rounds, and not the job's {session.job.options.rounds}.")
        model = self._regression.evaluate(session, self._survey, fit)
        job = model.job | {"strategy": OWN, "rounds": grid.rounds}
        changes = {"job": job, "exchanges": model.exchanges + grid.exchanges, "notes": list(session.checkpoint.notes)}
        return Model(model.model_copy(update=changes))


@contextmanager
def hosted(
    runtime: str, sources: Mapping[str, Source], job: Job, policy: Policy, mods: Sequence[Any] = ()
) -> Iterator[Sites]:
    if job.analysis.secure == "on" or job.analysis.joined:
        raise InputError(
            'A Flower strategy sees each site\'s update, so it cannot go with secure="on" or another mode.'
        )
    job = job.but(secure="off")
    if job.is_exact_by_default:
        job = job.but(strategy="fedavg")
    training_procedure(_as_local_work(job))  # it refuses what a Flower strategy cannot do, before any site starts
    start = starting_model(job)
    with seeded(job.analysis.seed), local_grid(runtime, sources, policy, mods) as grid:
        connected = ConnectedSites(grid, len(sources), tuple(sources), wait=20.0 + len(sources))
        connected.convene(Study.of(job))
        yield Sites(connected.seat(connected.session(UNNAMED, Store(None, job), start)))
