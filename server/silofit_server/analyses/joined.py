"""Analyses of parties that hold different columns, and are joined by id. Each party has a survey of its own."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from silofit_common.console import Say
from silofit_common.design.plan import Plan
from silofit_common.design.selection import Selection
from silofit_common.errors import InputError
from silofit_common.fields import by_column
from silofit_common.names import key, listing
from silofit_common.results.model import ModelFile
from silofit_common.spec.analyses import Joined
from silofit_common.statistics.request import Request
from silofit_common.statistics.survey import Columns, Declare
from silofit_server.analyses.procedure import Procedure
from silofit_server.federation.matching import greet, matching_requests
from silofit_server.session.session import Session
from silofit_server.survey.columns import Catalogue
from silofit_server.survey.disagreements import report_disagreements
from silofit_server.survey.survey import Survey, check_rows_remain, report_rows, survey_requests, survey_terms

JoinedKind = TypeVar("JoinedKind", bound=Joined)


@dataclass(frozen=True)
class Joining(Procedure[ModelFile], Generic[JoinedKind]):
    """Its `select` takes the catalogue of one party."""

    analysis: JoinedKind

    @abstractmethod
    def asks_after_survey(self, plan: Plan) -> list[Request]: ...

    def asks(self, plan: Plan) -> list[Request]:
        opening = *matching_requests(plan.selection), Declare(selection=plan.selection)
        return [*opening, *survey_requests(self.analysis, plan), *self.asks_after_survey(plan)]

    def greet_parties(self, session: Session) -> tuple[dict[str, Columns], Catalogue]:
        """Return each party's columns, and those of all of them together."""
        greetings = greet(session.federation, session.job)
        everything = Catalogue(greetings)
        everything.check_named(self.analysis)
        for party in by_column(self.analysis.party_ids):
            if party not in map(key, greetings):
                raise InputError(f"--party-id names '{party}', and the parties are {listing(greetings)}.")
        return greetings, everything

    def selections(self, greetings: Mapping[str, Columns], note: Say) -> dict[str, Selection]:
        return {party: self.select(Catalogue({party: columns}), note) for party, columns in greetings.items()}

    def survey_parties(self, session: Session, selections: Mapping[str, Selection]) -> dict[str, Survey]:
        """Survey each party. Every party accepts its manifest before any sends a sum."""
        analysis = self.analysis
        requests = {party: Declare(selection=each, manifest=self.manifest(each)) for party, each in selections.items()}
        declared = {party: {party: each} for party, each in session.federation.ask_each(requests).clear.items()}
        for party, selection in selections.items():
            check_rows_remain(declared[party])
            report_rows(declared[party], session.note)
            report_disagreements(analysis, selection, declared[party], session.note)
        surveys = {}
        has_constant = analysis.model.intercept
        for party, selection in selections.items():
            ask = session.federation.alone(party)
            surveys[party] = survey_terms(analysis, ask, selection, declared[party], session.note, has_constant)
            has_constant = has_constant or bool(selection.categorical)  # the first category took all its levels
        return surveys
