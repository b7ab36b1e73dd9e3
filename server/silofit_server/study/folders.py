"""A study's output folder. Named analyses each have a folder in it. A single job's files lie in the folder itself."""

import hashlib
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import ClassVar

from pydantic import BaseModel, ValidationError

from silofit_common.errors import InputError, SilofitError
from silofit_common.files import FINISHED_FILES, read_text, refuse_finished_model, write_atomically
from silofit_common.limits import MAX_LANES
from silofit_common.migrations.formats import STUDY_FORMAT, versioned
from silofit_common.migrations.jobs import as_it_began
from silofit_common.names import listing
from silofit_common.results.loading import as_kind, load_result, parse_model
from silofit_common.results.model import ModelFile
from silofit_common.results.result import Result
from silofit_common.spec.job import Job
from silofit_common.spec.linking import source_of
from silofit_common.spec.strategies import is_own
from silofit_common.spec.study import UNNAMED, Study, check_name
from silofit_server.federation.federation import AbsenceError, ChangedError
from silofit_server.grids.base import NamedGrid
from silofit_server.grids.lanes import run_together
from silofit_server.rounds.own import own_strategy
from silofit_server.session.checkpoint import read_checkpoint
from silofit_server.session.clearance import Clearance
from silofit_server.session.lock import FolderLock
from silofit_server.session.progress import Named
from silofit_server.session.store import STUDY_FILE, Store, differences_between
from silofit_server.study.order import turns_of
from silofit_server.study.outcome import StudyOutcome
from silofit_server.study.run import RESUME_PATIENCE
from silofit_server.study.sites import ConnectedSites


class Folder(ABC):
    """It holds the folder's lock until it is closed. With no path, nothing is written."""

    noun: ClassVar[str]

    def __init__(self, path: Path | None, study: Study) -> None:
        self.path = path
        self.study = study
        self.earlier_versions: Sequence[Path] = ()  # their folders, the latest first

    @property
    @abstractmethod
    def roster(self) -> Sequence[str]:
        """The sites of the run that is being resumed, if any."""

    @abstractmethod
    def store(self, name: str) -> Store: ...

    @abstractmethod
    def has_finished(self, sites_may_wait: bool) -> bool:
        """Whether an earlier run of this very study left nothing to do. Sites on other machines may await its end."""

    @abstractmethod
    def run(self, connected: ConnectedSites, start_of: Callable[[Job], ModelFile | None]) -> StudyOutcome: ...

    @abstractmethod
    def close(self) -> None: ...

    def source_model(self, job: Job, results: Mapping[str, Result]) -> ModelFile | None:
        """The model that gives the job its propensity weights, or that it validates."""
        name = source_of(job.options)
        if name is None:
            return None
        if name in self.study.models:
            return parse_model(self.study.models[name], name)
        if name not in results:
            raise InputError(f"It needs '{name}', which did not finish.")
        return as_kind(ModelFile, results[name], f"'{name}' is no model.")

    def earlier_outcome(self) -> StudyOutcome:
        results = {name: load_result((self.path or Path()) / name) for name in self.study.analyses}
        return StudyOutcome(self.study, results, was_finished=True)


def open_folder(path: Path | None, study: Study, resume: bool = False, overwrite: bool = False) -> Folder:
    for job in study.analyses.values():
        if is_own(job.options.strategy):
            own_strategy(job.options.strategy)  # a fault in it shows before any site is kept waiting
    if path and resume:
        jobs = {name: _resumed(job, path / name, overwrite) for name, job in study.analyses.items()}
        study = replace(study, analyses=jobs)
    return (JobFolder if study.only_job else StudyFolder)(path, study, resume, overwrite)


def _resumed(job: Job, path: Path, overwrite: bool) -> Job:
    found = read_checkpoint(path / "checkpoint.json") if job.is_exact_by_default else None
    return as_it_began(job, found.job) if found and not (found.finished and overwrite) else job


class JobFolder(Folder):
    noun = "run"

    def __init__(self, path: Path | None, study: Study, resume: bool = False, overwrite: bool = False) -> None:
        super().__init__(path, study)
        self._store = Store(path, study.analyses[UNNAMED], resume, overwrite)

    @property
    def roster(self) -> Sequence[str]:
        return self._store.checkpoint.invited

    def store(self, name: str) -> Store:
        return self._store

    def has_finished(self, sites_may_wait: bool) -> bool:
        checkpoint = self._store.checkpoint
        return checkpoint.sites_told if sites_may_wait else checkpoint.finished

    def run(self, connected: ConnectedSites, start_of: Callable[[Job], ModelFile | None]) -> StudyOutcome:
        start = self.source_model(self._store.job, {}) or start_of(self._store.job)
        result = connected.analyse(UNNAMED, self._store, start, self.study.labels)
        return StudyOutcome(self.study, {UNNAMED: result}, stores={UNNAMED: self._store})

    def close(self) -> None:
        self._store.close()


class _State(BaseModel):
    """study.json. Each analysis keeps its own state in its own folder."""

    format: int = STUDY_FORMAT
    sites: tuple[str, ...] = ()
    finished: bool = False
    begun: list[str] = []  # the analyses that this study has started, so that an older study's are not taken for them
    failures: dict[str, str] = {}
    digests: dict[str, dict[str, str]] = {}  # of each analysis's rows at each site, when the study was screened
    exchanges: int = 0  # the round trips to the sites, which analyses may share
    models: dict[str, str] = {}  # a hash of each stored model that it validates


class StudyFolder(Folder):
    noun = "study"

    def __init__(self, path: Path | None, study: Study, resume: bool = False, overwrite: bool = False) -> None:
        super().__init__(path, study)
        self._overwrite = overwrite
        self._state = _State()
        self._lock = FolderLock(path)
        try:
            if path is not None:
                self._open(path, resume)
        except BaseException:
            self.close()
            raise

    def _open(self, path: Path, resume: bool) -> None:
        if not self._overwrite:
            refuse_finished_model(path)
        if not (path / STUDY_FILE).exists():
            return
        if resume:
            self._reopen(path / STUDY_FILE)
        elif self._overwrite:
            self._clear(path)
        else:
            raise InputError(f"{path} holds a study. Continue it with --resume, or start over with --overwrite.")

    def _clear(self, path: Path) -> None:
        """The results of an older study make way, those of analyses that this one lacks too."""
        any_job = next(iter(self.study.analyses.values()))
        with suppress(ValueError):
            for name in _State.model_validate_json(read_text(path / STUDY_FILE)).begun:
                with closing(Store(path / check_name(name), any_job, overwrite=True)) as old:
                    old.set_aside()

    def _reopen(self, file: Path) -> None:
        try:
            state = _State.model_validate(versioned(read_text(file), str(file), "study", STUDY_FORMAT))
        except ValidationError:
            raise InputError(f"{file} is damaged. Start over with --overwrite alone.") from None
        if not (state.finished and self._overwrite):
            self._state = state.model_copy(update={"format": STUDY_FORMAT})
            self._check_finished_analyses(file.parent)

    def _has_result(self, name: str) -> bool:
        if self.path is None or name not in self._state.begun:
            return False
        return any((self.path / check_name(name) / each).exists() for each in FINISHED_FILES)

    def _check_finished_analyses(self, path: Path) -> None:
        """The study's report is written anew, so an amendment must not change or drop what has finished."""
        for name in self._state.begun:
            if not self._has_result(name):
                continue
            job = self.study.analyses.get(name)
            earlier = load_result(path / name).options
            if job is None:
                trouble = f"The study no longer has the analysis '{name}', which has finished."
            elif not (differences := differences_between(earlier, job.options)):
                continue
            elif self.study.same_rows and list(differences) == ["complete"]:
                trouble = (
                    f"You changed the models, and same_rows is on, so the finished analysis '{name}' would now use "
                    "other rows."
                )
            else:
                trouble = f"The analysis '{name}' has finished, and now differs: {'; '.join(differences.values())}."
            raise InputError(
                f"{trouble} Nothing in {path} was changed. Run the amended study beside it, as with --out {path}-2."
            )

    def close(self) -> None:
        self._lock.close()

    def _save(self) -> None:
        if self.path is not None:
            write_atomically(self.path / STUDY_FILE, self._state.model_dump_json(indent=1).encode())

    @property
    def roster(self) -> Sequence[str]:
        return self._state.sites

    def store(self, name: str) -> Store:
        begun = name in self._state.begun
        store = Store(self.path and self.path / name, self.study.analyses[name], begun, self._overwrite and not begun)
        if not begun:
            store.set_aside()
            self._state.begun.append(name)
            self._save()
        return store

    def has_finished(self, sites_may_wait: bool) -> bool:
        state = self._state
        if not state.finished or state.failures or not set(self.study.analyses) <= set(state.begun):
            return False
        all_told = True
        for name in self.study.analyses:
            with closing(self.store(name)) as store:  # it refuses a job that has changed
                all_told &= store.checkpoint.sites_told
        self._write_report(self.earlier_outcome(), only_missing=True)
        return all_told or not sites_may_wait

    def run(self, connected: ConnectedSites, start_of: Callable[[Job], ModelFile | None]) -> StudyOutcome:
        """An analysis that fails is recorded, and the others go on. Only a site that is away or changed ends all."""
        before = connected.grid.round_trips
        self._gather(connected)
        lanes = MAX_LANES if self._screen(connected).has_room else 1
        self._take_over_finished_analyses(connected)
        outcome = StudyOutcome(self.study)
        try:
            for names in turns_of(self.study, lanes):
                works = [partial(self._analyse, connected, start_of, outcome, name) for name in names]
                run_together(connected.grid, works)
        except AbsenceError:
            raise
        except SilofitError as error:
            connected.end(error.status, error.for_sites or str(error))
            raise
        outcome.results = {name: outcome.results[name] for name in self.study.analyses if name in outcome.results}
        outcome.failures = {name: outcome.failures[name] for name in self.study.analyses if name in outcome.failures}
        self._state.exchanges += connected.grid.round_trips - before
        self._conclude(connected, outcome)
        return outcome

    def _analyse(
        self,
        connected: ConnectedSites,
        start_of: Callable[[Job], ModelFile | None],
        outcome: StudyOutcome,
        name: str,
        grid: NamedGrid,
    ) -> None:
        names = list(self.study.analyses)
        job = self.study.analyses[name]
        connected.progress.say(f"Analysis {names.index(name) + 1} of {len(names)}: {name}")
        sites = replace(connected, grid=grid, progress=Named(connected.progress, name)) if grid.lane else connected
        try:
            start = self.source_model(job, outcome.results) or start_of(job)
            outcome.stores[name] = self.store(name)
            outcome.results[name] = sites.analyse(name, outcome.stores[name], start, self.study.labels)
        except (AbsenceError, ChangedError):
            raise
        except SilofitError as error:
            if self._has_result(name):  # a report without it would lose it
                raise
            outcome.failures[name] = error
            connected.progress.say(f"Analysis '{name}' did not finish. {error}")

    def _gather(self, connected: ConnectedSites) -> None:
        state = self._state
        if state.sites and (connected.count != len(state.sites) or not set(connected.names) <= set(state.sites)):
            raise InputError(f"Cannot resume with other sites. The study began with {listing(state.sites)}.")
        connected.names = state.sites or connected.names
        connected.gather(RESUME_PATIENCE if state.sites else None)
        state.sites = connected.names
        state.finished = False

    def _screen(self, connected: ConnectedSites) -> Clearance:
        """A resumed study must find the rows that it began with."""
        state = self._state
        clearance = connected.clear(self.study)
        digests = clearance.digests
        changed = {
            site
            for name, earlier in state.digests.items()
            for site, digest in earlier.items()
            if name in state.begun and digests.get(name, {}).get(site, digest) != digest
        }
        if changed:
            error = ChangedError(sorted(changed))
            connected.end(error.status, str(error))
            raise error
        state.digests |= digests
        return clearance

    def _take_over_finished_analyses(self, connected: ConnectedSites) -> None:
        """An earlier version's result stands, if it is of the same options, the same sites and the same rows."""
        state = self._state
        state.models = {name: hashlib.sha256(text).hexdigest() for name, text in self.study.models.items()}
        for folder in self.earlier_versions:
            earlier = _State.model_validate_json(read_text(folder / STUDY_FILE))
            for name, job in self.study.analyses.items():
                target = (self.path or Path()) / name
                source = source_of(job.options) or ""
                if (
                    not target.exists()
                    and any((folder / name / each).exists() for each in FINISHED_FILES)
                    and earlier.sites == state.sites
                    and all(earlier.digests.get(each) == state.digests.get(each) for each in (name, source))
                    and earlier.models.get(source) == state.models.get(source)
                    and all(self._has_the_options_of(folder, each) for each in {name, source} & {*self.study.analyses})
                ):
                    state.begun = list(dict.fromkeys([*state.begun, name]))
                    self._save()
                    draft = target.with_name(f".{name}.tmp")
                    shutil.copytree(folder / name, draft, dirs_exist_ok=True)
                    draft.rename(target)
                    connected.progress.say(f"Analysis '{name}' is as in {folder.name}, so it is not run again.")

    def _has_the_options_of(self, folder: Path, name: str) -> bool:
        with suppress(InputError):
            return not differences_between(load_result(folder / name).options, self.study.analyses[name].options)
        return False

    def _conclude(self, connected: ConnectedSites, outcome: StudyOutcome) -> None:
        self._write_report(outcome)
        self._tell_again(connected, outcome)
        if failure := outcome.error():
            connected.end(failure.status, failure.for_sites or "")
        else:
            connected.end()
        self._state.finished = True
        self._state.failures = {name: str(error) for name, error in outcome.failures.items()}
        self._save()

    def _tell_again(self, connected: ConnectedSites, outcome: StudyOutcome) -> None:
        """A site that was away as an analysis ended gets its copy now."""
        for name in outcome.results:
            if self.path is not None and not outcome.stores[name].checkpoint.sites_told:
                with suppress(SilofitError):
                    connected.analyse(name, self.store(name))

    def _write_report(self, outcome: StudyOutcome, only_missing: bool = False) -> None:
        if self.path is None:
            return
        from silofit_server.report.files import study_files

        for name, data in study_files(self.study, outcome.results, outcome.failures).items():
            if not (only_missing and (self.path / name).exists()):
                write_atomically(self.path / name, data)
