"""What a run is given, what its steps share, and what a strategy hands back."""

from dataclasses import dataclass, field

from silofit_common.arrays import Floats
from silofit_common.job import Job
from silofit_common.model import ModelFile, Validation
from silofit_common.protocol.plan import Plan
from silofit_server.federation.federation import Federation
from silofit_server.progress import Progress
from silofit_server.solvers.whitening import Basis
from silofit_server.store import Store


@dataclass(frozen=True)
class Setup:
    store: Store
    sites: int
    names: tuple[str, ...] = ()  # the roster, if it is known by name
    wait: float = 3600.0
    start: ModelFile | None = None  # what --init stands for
    score: ModelFile | None = None  # score with this vertical model instead of fitting
    stragglers: float = 0.0  # simulated, for `silofit compare`
    progress: Progress = field(default_factory=Progress)


@dataclass(frozen=True)
class Session:
    setup: Setup
    federation: Federation

    @property
    def job(self) -> Job:
        return self.setup.store.checkpoint.job

    def note(self, text: str) -> None:
        """Tell the user now, and keep it for the model and the report."""
        if text not in (notes := self.setup.store.checkpoint.notes):
            notes.append(text)
            self.setup.progress.say(text)

    def save(self, at_once: bool = True) -> None:
        checkpoint, courier = self.setup.store.checkpoint, self.federation.courier
        checkpoint.exchanges, checkpoint.traffic = courier.exchanges, courier.traffic
        self.setup.store.save(at_once)


@dataclass(frozen=True)
class Fit:
    plan: Plan
    weights: Floats
    spread: float  # roughly the size of a residual
    participation: dict[str, int]
    rounds: int = 1
    delta: float | None = None
    quorum: int | None = None  # the fewest sites that may evaluate it; None is all
    basis: Basis | None = None  # set by exact fits with no penalty
    validation: Validation | None = None
