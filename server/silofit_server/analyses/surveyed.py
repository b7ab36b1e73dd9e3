"""Analyses of sites that have the same columns. They begin with a survey, which the checkpoint keeps."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from silofit_common.console import Say
from silofit_common.design.plan import Plan
from silofit_common.design.selection import ROW_WEIGHTS, Selection
from silofit_common.errors import InputError
from silofit_common.results.fitted import fitted_weights
from silofit_common.spec.analyses import Analysis, Fitting
from silofit_common.spec.job import Job
from silofit_common.spec.meaning import meaning_of
from silofit_common.statistics.request import Request
from silofit_common.statistics.survey import Declaration, Declare, Hello, Verify
from silofit_server.analyses.procedure import Output, Procedure
from silofit_server.federation.federation import ChangedError, RefusalError, Stage, describe
from silofit_server.federation.mask_decision import smallest_group
from silofit_server.session.session import Session
from silofit_server.survey.columns import Catalogue
from silofit_server.survey.disagreements import report_disagreements
from silofit_server.survey.outcomes import check_named_levels, is_reversed
from silofit_server.survey.schema import check_schema
from silofit_server.survey.selection import select_model
from silofit_server.survey.survey import (
    Survey,
    check_rows_remain,
    report_rows,
    sites_with_few_rows,
    survey_requests,
    survey_terms,
)

Kind = TypeVar("Kind", bound=Fitting)


@dataclass(frozen=True)
class Surveyed(Procedure[Output], Generic[Kind, Output]):
    analysis: Kind

    @abstractmethod
    def asks_after_survey(self, plan: Plan) -> list[Request]: ...

    @abstractmethod
    def run_on(self, session: Session, survey: Survey) -> Output: ...

    def select(self, catalogue: Catalogue, note: Say) -> Selection:
        return select_model(self.analysis, catalogue, note)

    def outline(self, selection: Selection) -> Plan:
        return super().outline(selection).but(sites=("each site",) if self.analysis.model.site_effects else ())

    def check_levels(self, selection: Selection, declared: Mapping[str, Declaration]) -> None:
        check_named_levels(self.analysis, selection, declared)

    def asks(self, plan: Plan) -> list[Request]:
        return [
            *opening_requests(self.analysis, plan),
            *survey_requests(self.analysis, plan),
            *self.asks_after_survey(plan),
        ]

    def run(self, session: Session) -> Output:
        return self.run_on(session, self.survey(session))

    def survey(self, session: Session) -> Survey:
        checkpoint = session.checkpoint
        federation = session.federation
        if checkpoint.survey is None:
            selection, declared = _declarations(session, self)
            with_flow = federation.secure and any(each.min_count > 1 for each in declared.values())
            survey = survey_terms(self.analysis, federation.ask, selection, declared, session.note, with_flow=with_flow)
            report_rows(survey.declared, session.note, selection.imputes, checkpoint.hides_rows)
            checkpoint.survey = survey
            checkpoint.roster = federation.roster
            checkpoint.smallest_group = federation.smallest_group
            session.save()
        elif not federation.courier.digests:
            rejoin(session, checkpoint.survey)
        return checkpoint.survey


def opening_requests(analysis: Analysis, plan: Plan) -> list[Request]:
    """Return the requests that `declare` makes."""
    return [Hello(anchor=analysis.anchor, secure=analysis.secure != "off"), Declare(selection=plan.selection)]


def hello_for(job: Job, why_unmasked: str | None) -> Hello:
    analysis = job.analysis
    return Hello(
        anchor=analysis.anchor,
        cleaning=analysis.cleaning,
        secure=not why_unmasked,
        why_unmasked=why_unmasked or "",
        job=job.options.in_words(),
        meaning=meaning_of(analysis),
    )


def declare(session: Session, procedure: Procedure[Any]) -> tuple[Selection, dict[str, Declaration]]:
    """Agree on the columns, learn each site's levels and counts of rows, and tell of the rows that are left out."""
    selection, declared = _declarations(session, procedure)
    report_rows(declared, session.note, selection.imputes, session.checkpoint.hides_rows)
    return selection, declared


def _declarations(session: Session, procedure: Procedure[Any]) -> tuple[Selection, dict[str, Declaration]]:
    federation = session.federation
    analysis = session.job.analysis
    federation.stage = Stage("the survey")
    federation.courier.digests = {}
    hello = hello_for(session.job, session.checkpoint.secure_reason)
    greetings = session.greetings.pop(hello.model_dump_json(), None) or federation.ask(hello).clear
    catalogue = Catalogue(greetings)
    catalogue.check_named(analysis)
    selection = session.checkpoint.protection.applied_to(procedure.select(catalogue, session.note))
    if unfitted := selection.propensity_weights:
        weights = fitted_weights(unfitted, session.earlier_model, treats_the_other_level(session))
        selection = selection.with_tree(ROW_WEIGHTS, weights)
    if unfitted or session.checkpoint.is_protected_late:  # the sites judge what is new
        federation.screen_late(procedure.manifest(selection), federation.roster)
    request = Declare(selection=selection, manifest=procedure.manifest(selection), secure=federation.secure)
    declared = federation.ask(request).clear
    if changed := [
        site for site, each in declared.items() if each.digest != session.screened_digests.get(site, each.digest)
    ]:
        raise ChangedError(changed)
    federation.courier.digests = {site: each.digest for site, each in declared.items()}
    # A site without rows still counts in each sum if it was screened for this roster, and adds zeros.
    with_rows = [site for site, each in declared.items() if each.rows]
    keeps_roster = federation.secure and session.checkpoint.guarded and analysis.sums_every_site(len(declared))
    if federation.secure and with_rows:
        remaining = federation.roster if keeps_roster else with_rows
        federation.smallest_group = smallest_group(analysis, {site: greetings[site].min_group for site in remaining})
    if not keeps_roster:
        federation.roster = with_rows
    check_schema(analysis, selection, declared)
    if with_rows:
        procedure.check_levels(selection, declared)
    if selection.where and not procedure.outline(selection).sites and (federation.secure or not selection.outcome):
        session.checkpoint.hides_rows = sites_with_few_rows(
            declared
        )  # any other site has passed alone, with many or none
    check_rows_remain(declared, session.checkpoint.hides_rows)
    report_disagreements(analysis, selection, declared, session.note)
    return selection, declared


def treats_the_other_level(session: Session) -> bool:
    """Return whether the treated are those without the event of the propensity model."""
    propensity = session.job.analysis.propensity
    assert propensity
    model = session.earlier_model
    return is_reversed(propensity, model.outcome_words, model.event_is_stated)


def rejoin(session: Session, survey: Survey) -> None:
    """Pick up from the checkpoint, once the sites that are here have shown that their data is the same."""
    checkpoint = session.checkpoint
    federation = session.federation
    federation.roster = checkpoint.roster
    federation.smallest_group = checkpoint.smallest_group
    courier = federation.courier
    courier.digests = {site: each.digest for site, each in survey.declared.items()}
    request = Verify(
        selection=survey.plan.selection,
        secure=federation.secure,
        why_unmasked=checkpoint.secure_reason or "",
        meaning=meaning_of(session.job.analysis),
    )
    _, faults = courier.exchange({site: request for site in courier.present() if site in federation.roster})
    if refused := {site: fault for site, fault in faults.items() if fault.kind == "refused"}:
        raise RefusalError(refused)
    if changed := {site: fault for site, fault in faults.items() if fault.kind in ("changed", "input")}:
        raise InputError(f"Cannot resume. {describe(changed)} Restore the data, or start over with --overwrite alone.")
    courier.exchanges = checkpoint.exchanges
    courier.traffic = checkpoint.traffic
    if not checkpoint.finished:
        session.say(f"Resuming after round {checkpoint.training.round if checkpoint.training else 0}.")
