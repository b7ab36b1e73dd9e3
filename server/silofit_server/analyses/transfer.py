"""A transfer run. The model that comes out predicts from the learner's columns alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from silofit_common.design.plan import Plan
from silofit_common.errors import InputError
from silofit_common.names import listing
from silofit_common.protocol.joined import Learn, Lesson, Teach, Teaching
from silofit_common.protocol.request import Request
from silofit_common.results.model import Metrics, ModelFile, SiteRecord
from silofit_server.analyses.analysis import Analysis
from silofit_server.analyses.joined import Joined
from silofit_server.analyses.outcome import bare_model
from silofit_server.federation.crossing import cross_products, crossing_request
from silofit_server.federation.matching import greet, match_ids
from silofit_server.session.method import Fit
from silofit_server.session.session import Session
from silofit_server.survey.columns import Catalogue
from silofit_server.survey.selection import select


class Transfer(Joined):
    def asks_after_survey(self, plan: Plan) -> list[Request]:
        """The source is the party whose rows have the target."""
        if plan.selection.target:
            return [Teach(plan=plan), crossing_request(plan)]
        teaching = Teaching(mean=0.0, norms=(1.0, 1.0))
        return [crossing_request(plan), Learn(plan=plan, target=self.job.target, teaching=teaching, cross=np.zeros(0))]

    def run(self, session: Session, others: Sequence[Analysis[Any]] = ()) -> ModelFile:
        job, federation, source = session.job, session.federation, str(session.job.source)
        if len(federation.roster) != 2 or source not in federation.roster:
            raise InputError(
                f"--mode transfer needs two parties, with one named by --source. It has {listing(federation.roster)}."
            )
        [learner] = (party for party in federation.roster if party != source)
        greetings = greet(federation, job)
        everything = Catalogue(greetings)
        everything.check_named(job)
        if source not in everything.having(everything.spelling(job.target)):
            raise InputError(
                f"The source, '{source}', has no column '{job.target}'. Name the party with the labels in --source."
            )
        selections = {}
        for party, columns in greetings.items():
            own = [name for name in job.features or () if party in everything.having(name)] or None
            selections[party] = select(
                job, Catalogue({party: columns}), own, job.target if party == source else None, session.note
            )
        overlap = match_ids(federation, selections)
        rows = overlap.rows
        for doubt in overlap.doubts(job):
            session.note(doubt)
        session.say(f"The parties share {rows:,} ids.")
        surveys = self.survey_parties(session, greetings, selections, one_model=False)
        if featureless := [party for party, each in surveys.items() if not each.plan.terms]:
            raise InputError(f"Transfer needs a feature at each party, and {listing(featureless)} has none.")
        plans = {party: each.standardised().but(intercept=False) for party, each in surveys.items()}

        teaching: Teaching = federation.alone(source)(Teach(plan=plans[source])).clear[source]
        # A standardised column's norm over all the party's rows bounds its norm over the overlap.
        norms = {
            source: np.array(teaching.norms),
            learner: np.full(plans[learner].width, surveys[learner].rows ** 0.5),
        }
        matched = {party: plan.but(selection=plan.selection.but(matched=True)) for party, plan in plans.items()}
        [cross] = cross_products(federation, matched, norms, rows, teacher=source).values()
        request = Learn(
            plan=plans[learner], target=job.target, teaching=teaching, cross=cross if source < learner else cross.T
        )
        lesson: Lesson = federation.alone(learner)(request).clear[learner]

        plan = plans[learner].but(
            intercept=True, selection=selections[learner].but(target=everything.spelling(job.target))
        )
        survey = surveys[learner].but(target_mean=surveys[source].target_mean, target_sd=surveys[source].target_sd)
        weights = np.append(lesson.intercept, lesson.weights)
        model = bare_model(
            session, survey, Fit(plan=plan, weights=weights, loss=self.loss, spread=0.0, participation={learner: 1})
        )
        taught = surveys[source].declared[source]
        model.sites[source] = SiteRecord(rows=taught.rows, dropped=taught.dropped, missing=taught.missing, rounds=1)
        model.owners, model.overlap, model.trust = dict.fromkeys(model.terms, learner), rows, lesson.trust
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
