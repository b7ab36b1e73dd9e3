"""The sites that a server has at hand. It convenes them for a study, and then runs that study's analyses on them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from silofit_common.design.blur import Protection
from silofit_common.errors import InputError, SilofitError
from silofit_common.limits import MAX_SITES
from silofit_common.names import listing
from silofit_common.results.loading import as_kind, load_result
from silofit_common.results.model import ModelFile
from silofit_common.results.other_models import VerticalModel
from silofit_common.results.provenance import Provenance
from silofit_common.results.result import Result
from silofit_common.spec.job import Job
from silofit_common.spec.study import UNNAMED, Study
from silofit_common.statistics.joined import MAX_PARTIES
from silofit_common.statistics.screening import Propose
from silofit_common.statistics.survey import Finish
from silofit_server.analyses.scoring import Scoring
from silofit_server.analyses.surveyed import rejoin
from silofit_server.federation.courier import Courier
from silofit_server.federation.federation import AbsenceError, Federation
from silofit_server.federation.mask_decision import reason_not_to_mask
from silofit_server.grids.base import NamedGrid
from silofit_server.rounds.own import names_a_mean
from silofit_server.session.progress import Progress
from silofit_server.session.session import Session, Setup, Watch
from silofit_server.session.store import Store
from silofit_server.study.run import FAREWELL_SECONDS, analyse, farewell, handling_failure, with_restarts
from silofit_server.study.screening import Participants, await_approvals, proposal_of, screen_study

RESUME_PATIENCE = 30.0  # for every site to come back, before a resumed run settles for a quorum
LATE_FAREWELL_PATIENCE = 8.0


def model_to_score(model: ModelFile) -> VerticalModel:
    return as_kind(
        VerticalModel, model, f"--score is for vertical models. Score this {model.mode} one with `silofit predict`."
    )


@dataclass
class ConnectedSites:
    grid: NamedGrid
    count: int
    names: tuple[str, ...] = ()  # the roster, once it is known by name
    wait: float = 3600.0
    progress: Progress = field(default_factory=Progress)
    stragglers: float = 0.0  # simulated, for `silofit compare`
    watch: Watch | None = None
    may_restart: bool = True  # false for the sites of a local run
    submitted: Propose | None = None  # how a standing server has proposed the study
    provenance: Provenance | None = None  # of a submitted study
    participants: Participants | None = None  # in the study that they were last convened for
    _have_had_a_proposal: bool = False
    _need_an_end: bool = True

    def gather(self, earlier: Sequence[str] = (), noun: str = "study") -> None:
        """Wait for the sites, and fix the roster. What is resumed must have the `earlier` ones, or enough of them."""
        if earlier and (self.count != len(earlier) or not set(self.names) <= set(earlier)):
            raise InputError(f"Cannot resume with other sites. The {noun} began with {listing(earlier)}.")
        federation = self._federation(FAREWELL_SECONDS)
        self.names = tuple(federation.gather(self.count, earlier or self.names, RESUME_PATIENCE if earlier else None))

    def convene(self, study: Study, earlier: Sequence[str] = (), needs_digests: bool = False) -> Participants:
        """Gather the sites, and get their approval of the whole study and their verdict on it. No sum is opened."""
        if not 1 <= self.count <= MAX_SITES:
            raise InputError(f"A run takes 1 to {MAX_SITES:,} sites, not {self.count:,}.")
        analyses = [job.analysis for job in study.analyses.values()]
        for analysis in analyses:
            if analysis.joined and not 2 <= self.count <= MAX_PARTIES:
                raise InputError(f"{analysis.title} needs 2 to {MAX_PARTIES} parties, and has {self.count}.")
        self.gather(earlier)
        federation = self._federation(max(each.round_timeout for each in analyses))
        proposal = (self.submitted or proposal_of(study).but(sites=self.names)).but(continues=self._have_had_a_proposal)
        self._have_had_a_proposal = True
        approvals = await_approvals(federation, study, proposal, self.wait, self.progress.say)
        self.participants = screen_study(federation, study, approvals, needs_digests)
        if self.provenance:
            self.provenance = Provenance(ran=self.provenance.ran, exports=self.participants.exports)
        return self.participants

    def screen(self, study: Study) -> Participants:
        """Get the verdict on the study, and let the sites go."""
        participants = self.convene(study, needs_digests=True)
        self.end(0, "The study has passed the screening. Nothing was run.")
        return participants

    def session(
        self, name: str, store: Store, start: ModelFile | None = None, labels: Mapping[str, str] | None = None
    ) -> Session:
        """Return the session of one analysis, which `seat` must then give its sites."""
        setup = Setup(
            store=store,
            start=start,
            labels=labels or {},
            progress=self.progress,
            stragglers=self.stragglers,
            watch=self.watch,
            analysis=name or None,
            is_submitted=self.submitted is not None,
            provenance=self.provenance,
        )
        self._need_an_end &= name != UNNAMED  # the end of a single job lets the sites go
        return Session(setup, self._federation(store.job.analysis.round_timeout))

    def seat(self, session: Session) -> Session:
        """Fix the analysis's roster, and decide on masking. A resumed one has both in its checkpoint."""
        checkpoint = session.checkpoint
        federation = session.federation
        participants = self.participants
        is_resumed = session.setup.store.resumed
        self.gather(checkpoint.invited if is_resumed else (), "run")
        federation.roster = list(self.names)
        if not is_resumed:
            assert participants, "the sites have not been convened"
            hides_from_nobody = self.grid.in_one_process and not participants.any_guard
            checkpoint.invited = list(self.names)
            checkpoint.guarded = participants.all_guard
            checkpoint.secure_reason = reason_not_to_mask(
                session.job.analysis, self.count, hides_from_nobody, participants.allow_pairs, names_a_mean(session.job)
            )
        federation.analysis = session.setup.analysis or UNNAMED
        if participants:
            if not checkpoint.survey and not checkpoint.is_protected_late:
                checkpoint.protection = participants.protections.get(federation.analysis, Protection())
            federation.roster = list(participants.roster)
            checkpoint.refused = sorted(set(checkpoint.invited) - set(participants.roster) | set(checkpoint.refused))
            # A standing server waits for a site that is away, and never goes on without it.
            checkpoint.needs_every_site |= participants.needs_every_site or self.submitted is not None
            session.screened_digests.update(participants.digests.get(session.setup.analysis or UNNAMED, {}))
            session.greetings.update(participants.greetings)
            for note in participants.notes:
                session.note(note)
        federation.needs_every_site = checkpoint.needs_every_site
        federation.secure = checkpoint.secure_reason is None
        if checkpoint.secure_reason:
            self.progress.say(f"Secure aggregation is off: {checkpoint.secure_reason}.")
        return session

    def analyse(
        self, name: str, store: Store, start: ModelFile | None = None, labels: Mapping[str, str] | None = None
    ) -> Result:
        """Run one analysis of the convened study, or go on from its checkpoint. This closes the store."""
        with closing(store):
            session = self.session(name, store, start, labels)
            with handling_failure(session):
                if store.checkpoint.finished:
                    return _finished_result(session)
                result = analyse(self.seat(session))
            farewell(session, result)
            return result

    def score(self, model: VerticalModel) -> None:
        """Score jointly with this model. The predictions stay with the party that has the labels."""
        self.names = self.names or tuple(model.sites)
        self.count = self.count or len(self.names)
        job = Job.of(model.options)
        with self.ending_on_error():
            self.convene(Study.of(job))
        session = self.session(UNNAMED, Store(None, job))
        with handling_failure(session):
            rows = with_restarts(self.seat(session), Scoring(model))
            session.say(f"Scored {rows:,} shared rows. The predictions are at '{model.label_holder}'.")
        farewell(session, None)

    @contextmanager
    def ending_on_error(self, analysis: str | None = None, stay_if_some_are_away: bool = False) -> Iterator[None]:
        """Tell the sites of an error in the block. They leave, unless it ends only this named analysis."""
        try:
            yield
        except SilofitError as error:
            if not (stay_if_some_are_away and isinstance(error, AbsenceError)):
                self.end(error.status, error.for_sites or str(error), analysis)
            raise

    def end(self, status: Literal[0, 1, 2] = 0, message: str = "", analysis: str | None = None) -> None:
        """Let the sites go, or tell them only that this analysis has ended."""
        if self._need_an_end:
            finish = Finish(status=status, message=message, analysis=analysis, stays=self.submitted is not None)
            courier = Courier(self.grid, FAREWELL_SECONDS)
            courier.exchange(dict.fromkeys(courier.present(), finish))

    def _federation(self, timeout: float) -> Federation:
        federation = Federation(Courier(self.grid, timeout), self.wait, self.progress.say)
        federation.roster = list(self.names)
        return federation


def _finished_result(session: Session) -> Result:
    """Load the result, and tell the sites if the last server died between writing it and telling them."""
    checkpoint = session.checkpoint
    federation = session.federation
    result = load_result(session.setup.store.folder or Path())
    if session.setup.analysis and checkpoint.survey:  # the rest of its study must be of the same rows
        federation.gather(len(checkpoint.invited), checkpoint.invited, patience=0.0)
        federation.secure = checkpoint.secure_reason is None
        rejoin(session, checkpoint.survey)
    if not checkpoint.sites_told:
        federation.gather(len(checkpoint.invited), checkpoint.invited, patience=LATE_FAREWELL_PATIENCE)
        farewell(session, result, last_try=True)
    return result
