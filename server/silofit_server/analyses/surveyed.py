"""Analyses of rows that have the same columns at every site. Those of one session share one survey."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from silofit_common.design.plan import Cleaning, Plan, Selection
from silofit_common.errors import InputError
from silofit_common.job import Job
from silofit_common.losses.loss import Loss
from silofit_common.meaning import meaning_of
from silofit_common.protocol.request import Request
from silofit_common.protocol.survey import Declaration, Declare, Hello, Verify
from silofit_server.analyses.analysis import Analysis, Result, manifest_of
from silofit_server.federation.federation import RefusalError, Stage, describe
from silofit_server.federation.mask_decision import smallest_group
from silofit_server.session.session import Session
from silofit_server.survey.columns import Catalogue
from silofit_server.survey.disagreements import report_disagreements
from silofit_server.survey.selection import select
from silofit_server.survey.survey import (
    Survey,
    check_rows_per_term,
    count_terms,
    outline,
    report_rows,
    survey_requests,
    survey_terms,
)


@dataclass(frozen=True)
class Surveyed(Analysis[Result]):
    job: Job
    loss: Loss

    @abstractmethod
    def asks_after_survey(self, plan: Plan) -> list[Request]: ...

    @abstractmethod
    def run_on(self, session: Session, survey: Survey) -> Result: ...

    def asks(self, plan: Plan) -> list[Request]:
        opening = (
            Hello(anchor=self.job.outcome_columns[0], secure=self.job.secure != "off"),
            Declare(selection=plan.selection),
        )
        return [*opening, *survey_requests(self.job, plan), *self.asks_after_survey(plan)]

    def run(self, session: Session, others: Sequence[Analysis[Any]] = ()) -> Result:
        return self.run_on(session, self.survey(session, others))

    def survey(self, session: Session, others: Sequence[Analysis[Any]] = ()) -> Survey:
        checkpoint, federation = session.checkpoint, session.federation
        if checkpoint.survey is None:
            checkpoint.survey = self._take_survey(session, others)
            checkpoint.roster, checkpoint.smallest_group = federation.roster, federation.smallest_group
            session.save()
        elif not federation.courier.digests:
            rejoin(session, checkpoint.survey)
        return checkpoint.survey

    def _take_survey(self, session: Session, others: Sequence[Analysis[Any]]) -> Survey:
        selection, declared = declare(session, self.job, [self, *others])
        return survey_terms(self.job, self.loss, session.federation.ask, selection, declared, session.note)


def declare(session: Session, job: Job, analyses: Sequence[Analysis[Any]]) -> tuple[Selection, dict[str, Declaration]]:
    """Agree on the columns, and have every site accept what the analyses will ask."""
    federation, why = session.federation, session.checkpoint.secure_reason or ""
    federation.stage, federation.courier.digests = Stage("the survey"), {}
    hello = Hello(
        anchor=job.outcome_columns[0],
        cleaning=Cleaning.of(job),
        secure=not why,
        why_unmasked=why,
        job=job.in_words(),
        meaning=meaning_of(job),
    )
    greetings = federation.ask(hello).clear
    catalogue = Catalogue(greetings)
    catalogue.check_named(job)
    selection = select(job, catalogue, job.features, job.target, session.note)
    declared = federation.ask(
        Declare(selection=selection, manifest=manifest_of(analyses, outline(job, selection)))
    ).clear
    if not selection.describes:
        check_rows_per_term(job, greetings, declared, count_terms(job, selection, declared))
    federation.roster = report_rows(declared, session.note, selection.imputes)
    report_disagreements(job, selection, declared, session.note)
    federation.courier.digests = {site: each.digest for site, each in declared.items()}
    if federation.secure:
        federation.smallest_group = smallest_group(job, {site: greetings[site].min_group for site in federation.roster})
    return selection, declared


def rejoin(session: Session, survey: Survey) -> None:
    """Pick up from the checkpoint, once the sites that are here have shown that their data is the same."""
    checkpoint, federation = session.checkpoint, session.federation
    federation.roster, federation.smallest_group = checkpoint.roster, checkpoint.smallest_group
    courier = federation.courier
    courier.digests = {site: each.digest for site, each in survey.declared.items()}
    request = Verify(
        selection=survey.plan.selection,
        secure=federation.secure,
        why_unmasked=checkpoint.secure_reason or "",
        meaning=meaning_of(session.job),
    )
    _, faults = courier.exchange({site: request for site in courier.present() if site in federation.roster})
    if refused := {site: fault for site, fault in faults.items() if fault.kind == "refused"}:
        raise RefusalError(refused)
    if changed := {site: fault for site, fault in faults.items() if fault.kind in ("changed", "input")}:
        raise InputError(f"Cannot resume. {describe(changed)} Restore the data, or start over with --overwrite alone.")
    courier.exchanges, courier.traffic = checkpoint.exchanges, checkpoint.traffic
    if not checkpoint.finished:
        session.say(f"Resuming after round {checkpoint.training.round if checkpoint.training else 0}.")
