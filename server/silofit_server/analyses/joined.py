"""Analyses of parties that hold different columns, and are joined by id. Each party has a survey of its own."""

from abc import abstractmethod
from dataclasses import dataclass

from silofit_common.design.plan import Plan, Selection
from silofit_common.job import Job
from silofit_common.losses.loss import Loss
from silofit_common.protocol.request import Request
from silofit_common.protocol.survey import Declaration, Declare
from silofit_common.results.model import ModelFile
from silofit_server.analyses.analysis import Analysis, manifest_of
from silofit_server.federation.matching import matching_requests
from silofit_server.session.session import Session
from silofit_server.survey.disagreements import report_disagreements
from silofit_server.survey.survey import Survey, outline, report_rows, survey_requests, survey_terms


@dataclass(frozen=True)
class Joined(Analysis[ModelFile]):
    job: Job
    loss: Loss

    @abstractmethod
    def asks_after_survey(self, plan: Plan) -> list[Request]: ...

    def asks(self, plan: Plan) -> list[Request]:
        opening = *matching_requests(plan.selection), Declare(selection=plan.selection)
        return [*opening, *survey_requests(self.job, plan), *self.asks_after_survey(plan)]

    def survey_party(self, session: Session, party: str, selection: Selection) -> Survey:
        ask, manifest = session.federation.alone(party), manifest_of([self], outline(self.job, selection))
        declared: dict[str, Declaration] = ask(Declare(selection=selection, manifest=manifest)).clear
        report_rows(declared, session.note)
        report_disagreements(self.job, selection, declared, session.note)
        return survey_terms(self.job, self.loss, ask, selection, declared, session.note)
