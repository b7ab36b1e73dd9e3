"""Sites that stay connected while analyses follow each other: those of a study, or those that a notebook asks for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from silofit_common.errors import InputError
from silofit_common.results.model import ModelFile
from silofit_common.results.result import Result
from silofit_common.spec.study import Study
from silofit_common.statistics.screening import Propose
from silofit_common.statistics.survey import Finish
from silofit_server.federation.courier import Courier
from silofit_server.federation.federation import Federation
from silofit_server.grids.base import NamedGrid
from silofit_server.session.clearance import Clearance
from silofit_server.session.progress import Progress
from silofit_server.session.session import Setup, Watch
from silofit_server.session.store import Store
from silofit_server.study.clearing import Clearing
from silofit_server.study.farewell import FAREWELL_SECONDS
from silofit_server.study.run import run


@dataclass
class ConnectedSites:
    grid: NamedGrid
    count: int
    names: tuple[str, ...] = ()
    wait: float = 3600.0
    progress: Progress = field(default_factory=Progress)
    stragglers: float = 0.0  # simulated, for `silofit compare`
    watch: Watch | None = None
    may_restart: bool = True  # false for the sites of a local run
    clearance: Clearance | None = None  # of the study that they serve
    submitted: Propose | None = None  # how a standing server has proposed the study
    _has_analysed: bool = False

    def gather(self, patience: float | None = None) -> None:
        federation = Federation(Courier(self.grid, FAREWELL_SECONDS), self.wait, self.progress.say)
        self.names = tuple(federation.gather(self.count, self.names, patience))

    def clear(self, study: Study) -> Clearance:
        """The sites' verdict on the whole study. They leave if they refuse it."""
        clearing = Clearing(self.grid, self.names, self.wait, self.progress.say, self.may_restart, self.submitted)
        try:
            self.clearance = clearing.clear(study)
        except InputError as error:
            self.end(error.status, error.for_sites or str(error))
            raise
        return self.clearance

    def analyse(
        self, name: str, store: Store, start: ModelFile | None = None, labels: Mapping[str, str] | None = None
    ) -> Result:
        """After an analysis without a name, the sites leave."""
        setup = Setup(
            store=store,
            sites=self.count,
            names=self.names,
            wait=self.wait,
            start=start,
            labels=labels or {},
            progress=self.progress,
            stragglers=self.stragglers,
            watch=self.watch,
            analysis=name or None,
            clearance=self.clearance,
            is_submitted=self.submitted is not None,
            continues=self._has_analysed,
        )
        self._has_analysed = True
        return run(self.grid, setup)

    def end(self, status: Literal[0, 1, 2] = 0, message: str = "") -> None:
        """Let the sites go."""
        courier = Courier(self.grid, FAREWELL_SECONDS)
        courier.exchange(
            dict.fromkeys(courier.present(), Finish(status=status, message=message, stays=self.submitted is not None))
        )
