"""A transfer run. The model that comes out predicts from the learner's columns alone."""

from dataclasses import replace

import numpy as np

from silofit_common.console import Say
from silofit_common.design.outcome import NumericOutcome
from silofit_common.design.plan import Plan
from silofit_common.design.selection import Selection
from silofit_common.errors import InputError
from silofit_common.formula.formula import formula_text, parse_formula
from silofit_common.names import listing
from silofit_common.results.model import ModelFile
from silofit_common.results.other_models import TransferModel
from silofit_common.results.sites import Metrics, SiteRecord
from silofit_common.spec.analyses import Transfer
from silofit_common.statistics.joined import Learn, Lesson, Teach, Teaching
from silofit_common.statistics.request import Request
from silofit_server.analyses.joined import Joining
from silofit_server.analyses.model_file import model_fields
from silofit_server.federation.crossing import cross_products, crossing_request
from silofit_server.federation.matching import match_ids
from silofit_server.session.fit import Fit
from silofit_server.session.session import Session
from silofit_server.survey.columns import Catalogue
from silofit_server.survey.selection import select_model


class FitByTransfer(Joining[Transfer]):
    def select(self, catalogue: Catalogue, note: Say) -> Selection:
        analysis = self.analysis
        [party] = catalogue.sites
        own = [name for name in analysis.features or () if catalogue.having(name)]
        formula = parse_formula(formula_text(analysis.anchor, own or None))
        teaches = analysis.source in (None, party) and bool(catalogue.having(analysis.anchor))
        of_the_party = replace(analysis, model=replace(analysis.model, formula=formula))
        return select_model(of_the_party, catalogue, note, with_outcome=teaches).with_join(match_ids=analysis.match_ids)

    def asks_after_survey(self, plan: Plan) -> list[Request]:
        """Return a party's requests. The source is the party whose rows have the target."""
        if plan.selection.target:
            return [Teach(plan=plan), crossing_request(plan)]
        teaching = Teaching(mean=0.0, norms=(1.0, 1.0))
        return [
            crossing_request(plan),
            Learn(plan=plan, target=self.analysis.anchor, teaching=teaching, cross=np.zeros(0)),
        ]

    def run(self, session: Session) -> ModelFile:
        analysis = self.analysis
        target = analysis.anchor
        federation = session.federation
        source = str(analysis.source)
        if len(federation.roster) != 2 or source not in federation.roster:
            raise InputError(
                f"--mode transfer needs two parties, with one named by --source. It has {listing(federation.roster)}."
            )
        [learner] = (party for party in federation.roster if party != source)
        greetings, everything = self.greet_parties(session)
        if source not in everything.having(everything.spelling(target)):
            raise InputError(
                f"The source, '{source}', has no column '{target}'. Name the party with the labels in --source."
            )
        selections = self.selections(greetings, session.note)
        overlap = match_ids(federation, selections)
        rows = overlap.rows
        for doubt in overlap.doubts(analysis):
            session.note(doubt)
        session.say(f"The parties share {rows:,} ids.")
        surveys = self.survey_parties(session, selections)
        if featureless := [party for party, each in surveys.items() if not each.plan.terms]:
            raise InputError(f"Transfer needs a feature at each party, and {listing(featureless)} has none.")
        plans = {party: each.standardised().but(intercept=False) for party, each in surveys.items()}

        teaching: Teaching = federation.alone(source)(Teach(plan=plans[source])).clear[source]
        # A standardised column's norm over all the party's rows bounds its norm over the overlap.
        norms = {
            source: np.array(teaching.norms),
            learner: np.full(plans[learner].width, surveys[learner].rows ** 0.5),
        }
        matched = {party: plan.but(selection=plan.selection.with_join(matched=True)) for party, plan in plans.items()}
        [cross] = cross_products(federation, matched, norms, rows, teacher=source).values()
        request = Learn(
            plan=plans[learner], target=target, teaching=teaching, cross=cross if source < learner else cross.T
        )
        lesson: Lesson = federation.alone(learner)(request).clear[learner]

        plan = plans[learner].but(
            intercept=True, selection=selections[learner].but(outcome=NumericOutcome(name=everything.spelling(target)))
        )
        survey = surveys[learner].but(target_mean=surveys[source].target_mean, target_sd=surveys[source].target_sd)
        coefficients = np.append(lesson.intercept, lesson.coefficients)
        fit = Fit(
            plan=plan,
            coefficients=coefficients,
            likelihood=analysis.model.likelihood,
            spread=0.0,
            participation={learner: 1},
        )
        owners = dict.fromkeys((term.name for term in plan.terms), learner)
        model = TransferModel(**model_fields(session, survey, fit), owners=owners, overlap=rows, trust=lesson.trust)
        taught = surveys[source].declared[source]
        model.sites[source] = SiteRecord(rows=taught.rows, dropped=taught.dropped, missing=taught.missing, rounds=1)
        model.no_inference_reason = "a transfer model is shrunk toward the source's, so they would not be valid"
        if not lesson.labels:
            session.note(
                f"'{learner}' has no labels that it may validate on, so the source is trusted fully and the "
                "error is unknown."
            )
        elif lesson.rmse is not None:
            model.test_metrics = Metrics(rows=lesson.labels, rmse=lesson.rmse)
            session.note(
                f"Leave-one-out RMSE on the {lesson.labels:,} labels of '{learner}': {lesson.rmse:.4g} with "
                "the source, and "
                f"{lesson.rmse_alone:.4g} for ridge alone. The source's weights count {lesson.trust:.2f} times."
            )
        loss = None if lesson.rmse is None else lesson.rmse**2
        session.setup.store.record({"round": 1, "sites": federation.roster, "loss": loss})
        return model
