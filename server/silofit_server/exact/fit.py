"""The pooled answer, from Gram matrices, gradients and trial losses. Every site is in every sum."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.errors import InputError
from silofit_common.job import Job
from silofit_common.losses.family import Family
from silofit_common.losses.loss import Loss
from silofit_common.maths.triangles import symmetric
from silofit_common.maths.whitening import find_basis
from silofit_common.names import counted
from silofit_common.protocol.request import Request
from silofit_common.protocol.training import NARROW_FROM, Gram, Irls
from silofit_common.results.model import Validation
from silofit_server.exact.iterated import IteratedFit, iterated_requests
from silofit_server.exact.validation import least_squares, squared_error, validate_least_squares
from silofit_server.federation.federation import Stage
from silofit_server.federation.totals import Ask
from silofit_server.session.method import Fit, Method
from silofit_server.session.session import Session
from silofit_server.survey.survey import Survey


@dataclass(frozen=True)
class Exactly(Method):
    job: Job
    loss: Loss

    def asks(self, plan: Plan) -> list[Request]:
        first = [] if isinstance(self.loss, Family) else [self._gram(plan)]
        return [*first, *(() if self.loss.quadratic else iterated_requests(self.job, self.loss, plan))]

    def _grams(self, ask: Ask, survey: Survey, plan: Plan) -> tuple[Floats, Floats]:
        """For each fold, with its rows. A family's first step is least squares too, on its working response."""
        if not isinstance(loss := self.loss, Family):
            narrow = plan.width > NARROW_FROM and plan.rotation is None and 1e-4 < survey.target_size < 1e7
            total = ask(self._gram(plan).but(narrow=narrow))
            return np.array([symmetric(each) for each in total["gram"]]), total["rows"]
        total = ask(Irls(plan=plan, weights=np.zeros(plan.width), loss=loss, guess=survey.flat_mean))
        pull, usual = -total["gradient"], loss.usual_curvature(survey.flat_mean, 1.0)
        return np.block([[symmetric(total["hessian"]), pull[:, None]], [pull, 0.0]])[None] / usual, total["rows"][None]

    def _gram(self, plan: Plan) -> Gram:
        return Gram(plan=plan, folds=self.job.cv if self.job.cv and self.loss.quadratic else 1)

    def fit(self, session: Session, survey: Survey) -> Fit:
        job, loss, ask, plan, rows = self.job, self.loss, session.federation.ask, survey.standardised(), survey.rows
        session.federation.stage = Stage("the exact fit")
        check_enough_rows(session, plan, rows)
        grams, counts = self._grams(ask, survey, plan)
        basis, validation = None, None
        if job.penalised:
            gram = grams.sum(axis=0) / rows
            weights, validation = penalised_least_squares(session, survey, plan, grams, counts)
        else:
            basis = find_basis(
                grams[0] / rows,
                column_sizes(survey, plan),
                lambda t: self._grams(ask, survey, plan.but(rotation=t))[0][0] / rows,
            )
            plan, gram, weights = plan.but(rotation=basis.rotation), basis.gram, basis.least_squares()
        spread, runaway, gap = squared_error(gram, weights) ** 0.5 if loss.of_residual else survey.target_sd, None, None
        if not loss.quadratic:
            start = weights if loss.of_residual or isinstance(loss, Family) else survey.flat_weights(loss, plan)
            iterated = IteratedFit(job, loss, ask=ask, survey=survey, plan=plan, gram=gram)
            weights, loss, validation = iterated.fit(start)
            runaway, gap = iterated.runaway, iterated.gap
        return Fit(
            plan=plan,
            weights=weights,
            loss=loss,
            spread=spread,
            rows=rows,
            participation=dict.fromkeys(session.federation.roster, 1),
            basis=basis,
            validation=validation,
            runaway=runaway,
            gap=gap,
        )


def check_enough_rows(session: Session, plan: Plan, rows: int) -> None:
    job = session.job
    if plan.width > rows and not job.penalised:
        raise InputError(
            f"There are more terms ({plan.width}) than rows ({rows}), so no single fit is best. Add a "
            "penalty with --l2, "
            "--l1 or --cv, or use fewer --features."
        )
    if job.cv and (rows < 2 * job.cv or not plan.terms):
        raise InputError(f"--cv {job.cv} needs a feature and {2 * job.cv} rows. There are {counted(rows, 'row')}.")


def column_sizes(survey: Survey, plan: Plan) -> Floats:
    return np.concatenate([np.ones(plan.intercepts), np.hypot(survey.sd, plan.fill) / plan.scale])


def penalised_least_squares(
    session: Session, survey: Survey, plan: Plan, grams: Floats, counts: Floats
) -> tuple[Floats, Validation | None]:
    job, penalty_of = session.job, partial(survey.penalty, plan)
    validation = validate_least_squares(job, grams, counts, penalty_of) if len(grams) > 1 else None
    chosen = validation or job
    return least_squares(grams.sum(axis=0) / counts.sum(), penalty_of(chosen.l1, chosen.l2)), validation
