"""Several analyses while the sites stay connected: those of a study, or those that a notebook asks for one by one."""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from silofit_common.errors import InputError, RunError, SilofitError
from silofit_common.files import read_text, refuse_finished_model, write_atomically
from silofit_common.job import Job
from silofit_common.names import listing
from silofit_common.protocol.survey import Finish
from silofit_common.results.description import Finding, load_result
from silofit_common.results.model import ModelFile, versioned
from silofit_common.study import Study, check_name
from silofit_server.federation.courier import Courier
from silofit_server.federation.federation import AbsenceError, Federation
from silofit_server.grids.base import NamedGrid
from silofit_server.run import FAREWELL_SECONDS, RESUME_PATIENCE, run
from silofit_server.session.lock import FolderLock
from silofit_server.session.progress import Progress
from silofit_server.session.session import Setup
from silofit_server.session.store import STUDY_FILE, Store

STUDY_FORMAT = 1


@dataclass
class Sitting:
    grid: NamedGrid
    sites: int
    names: tuple[str, ...] = ()
    wait: float = 3600.0
    progress: Progress = field(default_factory=Progress)

    def gather(self, patience: float | None = None) -> None:
        federation = Federation(Courier(self.grid, FAREWELL_SECONDS), self.wait, self.progress.say)
        self.names = tuple(federation.gather(self.sites, self.names, patience))

    def analyse(self, name: str, store: Store, start: ModelFile | None = None) -> Finding:
        setup = Setup(
            store=store,
            sites=self.sites,
            names=self.names,
            wait=self.wait,
            start=start,
            progress=self.progress,
            analysis=name,
        )
        return run(self.grid, setup)

    def end(self, status: Literal[0, 1, 2] = 0, message: str = "") -> None:
        """Let the sites go."""
        courier = Courier(self.grid, FAREWELL_SECONDS)
        courier.exchange(dict.fromkeys(courier.present(), Finish(status=status, message=message)))


class _State(BaseModel):
    """study.json. Each analysis keeps its own state in its own folder."""

    format: int = STUDY_FORMAT
    sites: tuple[str, ...] = ()
    finished: bool = False
    begun: list[str] = []  # the analyses that this study has started, so that an older study's are not taken for them
    failures: dict[str, str] = {}


@dataclass
class StudyRun:
    study: Study
    results: dict[str, Finding] = field(default_factory=dict)
    failures: dict[str, SilofitError] = field(default_factory=dict)

    def error(self) -> SilofitError | None:
        if not self.failures:
            return None
        kind = InputError if any(each.status == InputError.status for each in self.failures.values()) else RunError
        names = listing(f"'{name}'" for name in self.failures)
        reasons = "".join(f"\n  {name}: {error}" for name, error in self.failures.items())
        opening = f"{len(self.failures)} of the {len(self.study.analyses)} analyses did not finish"
        return kind(
            f"{opening}. The others are kept, and --resume tries these again.{reasons}",
            for_sites=f"{opening}: {names}.",
        )


class StudyFolder:
    """A study's output folder, which it holds the lock of. With no path, nothing is written."""

    def __init__(self, path: Path | None, study: Study, resume: bool = False, overwrite: bool = False) -> None:
        self.path, self.study, self.overwrite, self.state = path, study, overwrite, _State()
        self._lock = FolderLock(path)
        try:
            if path is not None and not overwrite:
                refuse_finished_model(path)
            if path is not None and (path / STUDY_FILE).exists() and (resume or not overwrite):
                self._reopen(path, resume)
            elif path is not None and (path / STUDY_FILE).exists():
                self._clear(path)
        except BaseException:
            self.close()
            raise

    def _clear(self, path: Path) -> None:
        """The results of an older study make way, those of analyses that this one lacks too."""
        with suppress(ValueError):
            for name in _State.model_validate_json(read_text(path / STUDY_FILE)).begun:
                with closing(
                    Store(path / check_name(name), next(iter(self.study.analyses.values())), overwrite=True)
                ) as old:
                    old.set_aside()

    def _reopen(self, path: Path, resume: bool) -> None:
        if not resume:
            raise InputError(f"{path} holds a study. Continue it with --resume, or start over with --overwrite.")
        try:
            state = _State.model_validate(
                versioned(read_text(path / STUDY_FILE), str(path / STUDY_FILE), "study", STUDY_FORMAT)
            )
        except ValidationError:
            raise InputError(f"{path / STUDY_FILE} is damaged. Start over with --overwrite alone.") from None
        if not (state.finished and self.overwrite):
            self.state = state

    def close(self) -> None:
        self._lock.close()

    def save(self) -> None:
        if self.path is not None:
            write_atomically(self.path / STUDY_FILE, self.state.model_dump_json(indent=1).encode())

    def store(self, name: str) -> Store:
        begun = name in self.state.begun
        store = Store(self.path and self.path / name, self.study.analyses[name], begun, self.overwrite and not begun)
        if not begun:
            store.set_aside()
            self.state.begun.append(name)
            self.save()
        return store

    def finished_run(self) -> StudyRun | None:
        """What an earlier run of this very study left, if there is nothing more to do."""
        if (
            self.path is None
            or not self.state.finished
            or self.state.failures
            or not set(self.study.analyses) <= set(self.state.begun)
        ):
            return None
        for name in self.study.analyses:
            self.store(name).close()  # it refuses a job that has changed
        return StudyRun(
            self.study, {name: load_result(self.path / name, job) for name, job in self.study.analyses.items()}
        )


def run_study(sitting: Sitting, folder: StudyFolder, start_of: Callable[[Job], ModelFile | None]) -> StudyRun:
    """An analysis that fails is recorded, and the next one runs. Only sites that stay away end the study."""
    state, outcome = folder.state, StudyRun(folder.study)
    if state.sites and (sitting.sites != len(state.sites) or not set(sitting.names) <= set(state.sites)):
        raise InputError(f"Cannot resume with other sites. The study began with {listing(state.sites)}.")
    sitting.names = state.sites or sitting.names
    sitting.gather(RESUME_PATIENCE if state.sites else None)
    state.sites, state.finished = sitting.names, False
    for number, (name, job) in enumerate(folder.study.analyses.items(), 1):
        sitting.progress.say(f"Analysis {number} of {len(folder.study.analyses)}: {name}")
        try:
            outcome.results[name] = sitting.analyse(name, folder.store(name), start_of(job))
        except AbsenceError:
            raise
        except SilofitError as error:
            outcome.failures[name] = error
            sitting.progress.say(f"Analysis '{name}' did not finish. {error}")
    if folder.path is not None:
        from silofit_server.report.study_page import study_files

        for name, data in study_files(folder.study, outcome.results, outcome.failures).items():
            write_atomically(folder.path / name, data)
    failure = outcome.error()
    sitting.end(failure.status if failure else 0, failure.for_sites or "" if failure else "")
    state.finished, state.failures = True, {name: str(error) for name, error in outcome.failures.items()}
    folder.save()
    return outcome
