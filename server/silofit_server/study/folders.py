"""Running a study in its output folder. Named analyses each have a folder in it.

A single job is a study of one analysis that has no name. Its files lie in the folder itself, so its checkpoint stands
for study.json, its report is the study's, and its failure is the run's.
"""

import hashlib
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from pydantic import BaseModel, ValidationError

from silofit_common.console import Say
from silofit_common.errors import InputError, RunError, SilofitError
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
from silofit_server.rounds.own import check_masks, own_strategy
from silofit_server.session.checkpoint import read_checkpoint
from silofit_server.session.progress import Named
from silofit_server.session.store import STUDY_FILE, Store, differences_between, locked
from silofit_server.study.sites import ConnectedSites


@dataclass
class StudyOutcome:
    """What came of each analysis."""

    study: Study
    results: dict[str, Result] = field(default_factory=dict)
    failures: dict[str, SilofitError] = field(default_factory=dict)
    stores: Mapping[str, Store] = field(default_factory=dict)  # with each analysis's history

    def error(self, way_on: str = "--resume") -> SilofitError | None:
        """Return one error for all the analyses that failed, if any did."""
        if not self.failures:
            return None
        kind = InputError if any(each.status == InputError.status for each in self.failures.values()) else RunError
        names = listing(f"'{name}'" for name in self.failures)
        reasons = "".join(f"\n  {name}: {error}" for name, error in self.failures.items())
        opening = f"{len(self.failures)} of the {len(self.study.analyses)} analyses did not finish"
        return kind(
            f"{opening}. The others are kept, and {way_on} tries these again.{reasons}",
            for_sites=f"{opening}: {names}.",
            can_pass=any(each.can_pass for each in self.failures.values()),
        )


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


class StudyFolder:
    """It holds the folder's lock until it is closed. With no path, nothing is written."""

    def __init__(self, path: Path | None, study: Study, resume: bool = False, overwrite: bool = False) -> None:
        for job in study.analyses.values():
            if is_own(job.options.strategy):
                # A fault in it shows before any site is kept waiting.
                check_masks(own_strategy(job.options.strategy), job.analysis.secure)
        if path and resume:
            jobs = {name: _resumed(job, path / name, overwrite) for name, job in study.analyses.items()}
            study = replace(study, analyses=jobs)
        self.path = path
        self.study = study
        self.earlier_versions: Sequence[Path] = ()  # their folders, the latest first
        self._overwrite = overwrite
        self._state = _State()
        self._stores: dict[str, Store] = {}
        self._own_path = None if study.only_job else path  # for study.json and the study's own report
        with ExitStack() as stack:
            if study.only_job:
                store = self._stores[UNNAMED] = Store(path, study.only_job, resume, overwrite)
                self._state = _State(
                    sites=tuple(store.checkpoint.invited), finished=store.checkpoint.finished, begun=[UNNAMED]
                )
            elif path:
                stack.enter_context(locked(path))
                self._open(path, resume)
            self._lock = stack.pop_all()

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
        """Set the results of an older study aside, those of analyses that this one lacks too."""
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
        """Refuse an amendment that changes or drops what has finished, since the study's report is written anew."""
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
        for store in self._stores.values():
            store.close()
        self._lock.close()

    def _save(self) -> None:
        if self._own_path:
            write_atomically(self._own_path / STUDY_FILE, self._state.model_dump_json(indent=1).encode())

    @property
    def roster(self) -> Sequence[str]:
        """The sites of the run that is being resumed, if any."""
        return self._state.sites

    def store(self, name: str) -> Store:
        """Return the analysis's store. At its first opening, an older study's result there makes way."""
        if name not in self._stores:
            begun = name in self._state.begun
            folder = self.path and self.path / name
            self._stores[name] = Store(folder, self.study.analyses[name], begun, self._overwrite and not begun)
            if not begun:
                self._stores[name].set_aside()
                self._state.begun.append(name)
                self._save()
        return self._stores[name]

    def earlier_outcome(self, say: Say, sites_may_wait: bool = False) -> StudyOutcome | None:
        """Return the outcome of an earlier run of this very study, if that left nothing to do.

        Sites on other machines may still be waiting to hear of its end.
        """
        state = self._state
        names = self.study.analyses
        if not (self.path and state.finished) or state.failures or not set(names) <= set(state.begun):
            return None
        told = [self.store(name).checkpoint.sites_told for name in names]  # a store refuses a job that has changed
        outcome = StudyOutcome(self.study, {name: load_result(self.path / name) for name in names})
        self._write_report(outcome, only_missing=True)
        if sites_may_wait and not all(told):
            return None
        say(f"The {'run' if self.study.only_job else 'study'} in {self.path} has already finished.")
        return outcome

    def run(self, connected: ConnectedSites, start_of: Callable[[Job], ModelFile | None]) -> StudyOutcome:
        """Convene the sites, and run every analysis. `start_of` gives the model that a job's --init stands for.

        A named analysis that fails is recorded, and the others go on. Only a site that is away or changed ends all.
        """
        starts = {name: start_of(job) for name, job in self.study.analyses.items()}
        before = connected.grid.round_trips
        outcome = StudyOutcome(self.study, stores=self._stores)
        with connected.ending_on_error(stay_if_some_are_away=not self.study.only_job):
            lanes = self._convene(connected)
            self._take_over_finished_analyses(connected)
            for names in _turns_of(self.study, lanes):
                works = [partial(self._analyse, connected, outcome, name, starts[name]) for name in names]
                run_together(connected.grid, works)
        outcome.results = {name: outcome.results[name] for name in self.study.analyses if name in outcome.results}
        outcome.failures = {name: outcome.failures[name] for name in self.study.analyses if name in outcome.failures}
        self._state.exchanges += connected.grid.round_trips - before
        self._conclude(connected, outcome)
        return outcome

    def _convene(self, connected: ConnectedSites) -> int:
        """Convene the sites, and return how many analyses may run side by side.

        A resumed study must find the rows that it began with. A resumed job has its verdict in its checkpoint, and so
        may go on with a quorum.
        """
        state = self._state
        if self.study.only_job and (state.sites or state.finished):
            return 1
        # Only a fingerprint can tell that a site has come back with other rows, between two analyses.
        needs_digests = connected.may_restart and not self.study.only_job
        participants = connected.convene(self.study, state.sites, needs_digests)
        if changed := {
            site
            for name, earlier in state.digests.items()
            for site, digest in earlier.items()
            if name in state.begun and participants.digests.get(name, {}).get(site, digest) != digest
        }:
            raise ChangedError(sorted(changed))
        state.sites = connected.names
        state.finished = False
        state.digests |= participants.digests
        return MAX_LANES if participants.has_room else 1

    def _analyse(
        self, connected: ConnectedSites, outcome: StudyOutcome, name: str, start: ModelFile | None, grid: NamedGrid
    ) -> None:
        names = list(self.study.analyses)
        if name:
            connected.progress.say(f"Analysis {names.index(name) + 1} of {len(names)}: {name}")
        sites = replace(connected, grid=grid, progress=Named(connected.progress, name)) if grid.lane else connected
        try:
            start = self._source_model(self.study.analyses[name], outcome.results) or start
            outcome.results[name] = sites.analyse(name, self.store(name), start, self.study.labels)
        except (AbsenceError, ChangedError):
            raise
        except SilofitError as error:
            if not name or self._has_result(name):  # a report without that result would lose it
                raise
            outcome.failures[name] = error
            connected.progress.say(f"Analysis '{name}' did not finish. {error}")

    def _source_model(self, job: Job, results: Mapping[str, Result]) -> ModelFile | None:
        """Return the model that gives the job its propensity weights, or that it validates."""
        name = source_of(job.options)
        if name in self.study.models:
            return parse_model(self.study.models[name], name)
        if name not in self.study.analyses:
            return None
        if name not in results:
            raise InputError(f"It needs '{name}', which did not finish.")
        return as_kind(ModelFile, results[name], f"'{name}' is no model.")

    def _take_over_finished_analyses(self, connected: ConnectedSites) -> None:
        """Copy each result of an earlier version that is of the same options, the same sites and the same rows."""
        state = self._state
        state.models = {name: hashlib.sha256(text).hexdigest() for name, text in self.study.models.items()}
        for folder in self.earlier_versions:
            try:
                earlier = _State.model_validate_json(read_text(folder / STUDY_FILE))
            except ValueError:
                connected.progress.say(f"{folder / STUDY_FILE} is damaged, so nothing is taken over from there.")
                continue
            for name, job in self.study.analyses.items():
                target = (self.path or Path()) / name
                source = source_of(job.options) or ""
                if (
                    not target.exists()
                    and _is_whole_and_as_blurred(folder / name, name, connected)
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
        """Give a site that was away as an analysis ended its copy now."""
        for name in outcome.results:
            if self._own_path and not self._stores[name].checkpoint.sites_told:
                del self._stores[name]  # it was closed when its analysis ended
                with suppress(SilofitError):
                    connected.analyse(name, self.store(name))

    def _write_report(self, outcome: StudyOutcome, only_missing: bool = False) -> None:
        if self._own_path is None:
            return
        from silofit_server.report.files import study_files

        for name, data in study_files(self.study, outcome.results, outcome.failures).items():
            if not (only_missing and (self._own_path / name).exists()):
                write_atomically(self._own_path / name, data)


def _is_whole_and_as_blurred(folder: Path, name: str, connected: ConnectedSites) -> bool:
    """Return whether it holds a finished analysis. A blurred one does not stand for one that may now be exact."""
    protection = connected.participants.protections.get(name) if connected.participants else None
    with suppress(InputError):
        read_checkpoint(folder / "checkpoint.json")
        return not load_result(folder).blurred or bool(protection and protection.is_blurred)
    return False


def _resumed(job: Job, path: Path, overwrite: bool) -> Job:
    """Return the job with the strategy that its run began with, if the user named none."""
    found = read_checkpoint(path / "checkpoint.json") if job.is_exact_by_default else None
    return as_it_began(job, found.job) if found and not (found.finished and overwrite) else job


def _turns_of(study: Study, lanes: int) -> list[list[str]]:
    """Return the analyses that run side by side in each turn. One that rests on another has a later turn.

    One that trains by rounds shows its own progress, and one with noise must pay in order. Those run alone.
    """
    turns: list[list[str]] = []
    alone = {name for name, job in study.analyses.items() if job.analysis.noise or "rounds" not in job.unused}
    for name, job in study.analyses.items():
        source = source_of(job.options)
        first = next((place + 1 for place, names in enumerate(turns) if source in names), 0)
        with_room = (names for names in turns[first:] if len(names) < lanes and alone.isdisjoint([name, *names]))
        if (turn := next(with_room, None)) is None:
            turns.append(turn := [])
        turn.append(name)
    return turns
