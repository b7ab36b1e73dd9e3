"""Analyses of parties that hold different columns, and are joined by id. Each party has a survey of its own."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

from silofit_common.design.plan import Plan, Selection
from silofit_common.job import Job
from silofit_common.losses.loss import Loss
from silofit_common.protocol.request import Request
from silofit_common.protocol.survey import Columns, Declare
from silofit_common.results.model import ModelFile
from silofit_server.analyses.analysis import Analysis, manifest_of
from silofit_server.federation.matching import matching_requests
from silofit_server.session.session import Session
from silofit_server.survey.disagreements import report_disagreements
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
class Joined(Analysis[ModelFile]):
    job: Job
    loss: Loss

    @abstractmethod
    def asks_after_survey(self, plan: Plan) -> list[Request]: ...

    def asks(self, plan: Plan) -> list[Request]:
        opening = *matching_requests(plan.selection), Declare(selection=plan.selection)
        return [*opening, *survey_requests(self.job, plan), *self.asks_after_survey(plan)]

    def survey_parties(
        self, session: Session, greetings: Mapping[str, Columns], selections: Mapping[str, Selection], one_model: bool
    ) -> dict[str, Survey]:
        """Every party accepts its manifest before any sends a sum. With `one_model`, all their terms count for each."""
        job, federation = self.job, session.federation
        requests = {
            party: Declare(selection=selection, manifest=manifest_of([self], outline(job, selection)))
            for party, selection in selections.items()
        }
        declared = {party: {party: each} for party, each in federation.ask_each(requests).clear.items()}
        terms = {party: count_terms(job, selection, declared[party]) for party, selection in selections.items()}
        for party, selection in selections.items():
            check_rows_per_term(job, greetings, declared[party], sum(terms.values()) if one_model else terms[party])
            report_rows(declared[party], session.note)
            report_disagreements(job, selection, declared[party], session.note)
        return {
            party: survey_terms(job, self.loss, federation.alone(party), selection, declared[party], session.note)
            for party, selection in selections.items()
        }
