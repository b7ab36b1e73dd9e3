"""What a run is given, and what its analyses share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from silofit_common.errors import InputError
from silofit_common.results.model import ModelFile
from silofit_common.results.provenance import Provenance
from silofit_common.spec.analyses import Analysis
from silofit_common.spec.job import Job
from silofit_common.statistics.survey import Columns
from silofit_server.federation.courier import Courier
from silofit_server.federation.federation import Federation
from silofit_server.session.checkpoint import Checkpoint, Training
from silofit_server.session.progress import Progress
from silofit_server.session.store import Store

Watch = Callable[[Training, Courier], None]  # called after each round
Greetings = dict[str, dict[str, Columns]]  # for the JSON of a Hello, each site's answer


@dataclass(frozen=True, kw_only=True)
class Setup:
    store: Store
    start: ModelFile | None = None  # what --init, --propensity or --validate stands for
    labels: Mapping[str, str] = field(default_factory=dict)  # the study's own
    stragglers: float = 0.0  # simulated, for `silofit compare`
    watch: Watch | None = None
    analysis: str | None = None  # its name, if it is one of several for which the sites stay
    is_submitted: bool = False  # to a standing server, which gives the sites their copies when the study has ended
    provenance: Provenance | None = None
    progress: Progress = field(default_factory=Progress)


@dataclass(frozen=True)
class Session:
    setup: Setup
    federation: Federation
    screened_digests: dict[str, str] = field(default_factory=dict)  # what each site's rows were at the screening
    greetings: Greetings = field(default_factory=dict)  # the screening's, good for one use

    @property
    def checkpoint(self) -> Checkpoint:
        return self.setup.store.checkpoint

    @property
    def job(self) -> Job:
        return self.setup.store.job

    @property
    def facts(self) -> dict[str, Any]:
        """What every result records of its run."""
        reason = self.checkpoint.secure_reason
        return {
            "job": self.job.options.model_dump(mode="json"),
            "secure": reason is None,
            "secure_reason": reason,
            "guarded": self.checkpoint.guarded,
            "refused": self.checkpoint.refused,
            "blurred": self.checkpoint.protection.is_blurred or None,
        }

    @property
    def earlier_model(self) -> ModelFile:
        if self.setup.start is None:
            raise InputError("This analysis rests on an earlier one, so it can run only in a study.")
        return self.setup.start

    def for_companion(self, analysis: Analysis) -> "Session":
        """Return a session with the same sites and masks. It stores nothing, so a resumed run repeats its work."""
        store = Store(None, replace(self.job, analysis=analysis))
        store.checkpoint.secure_reason = self.checkpoint.secure_reason
        for name in ("guarded", "protection", "is_protected_late"):
            setattr(store.checkpoint, name, getattr(self.checkpoint, name))
        return Session(replace(self.setup, store=store, progress=Progress()), self.federation)

    def say(self, text: str) -> None:
        self.setup.progress.say(text)

    def note(self, text: str) -> None:
        """Tell the user now, and keep it for the model and the report."""
        if text not in self.checkpoint.notes:
            self.checkpoint.notes.append(text)
            self.say(text)

    def save(self, at_once: bool = True) -> None:
        courier = self.federation.courier
        self.checkpoint.needs_every_site = self.federation.needs_every_site
        self.checkpoint.exchanges = courier.exchanges
        self.checkpoint.traffic = courier.traffic
        self.setup.store.save(at_once)
