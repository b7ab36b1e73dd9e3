"""The pooled answer, from Gram matrices, gradients and trial losses. Every site is in every sum."""

from functools import partial

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.errors import InputError
from silofit_common.model import Validation
from silofit_common.names import counted
from silofit_common.protocol.plan import Plan
from silofit_common.protocol.request import symmetric
from silofit_common.protocol.training import Gram
from silofit_server.session import Fit, Session
from silofit_server.solvers.validation import least_squares, squared_error, validate_least_squares
from silofit_server.solvers.whitening import find_basis
from silofit_server.strategies.exact_robust import RobustFit
from silofit_server.survey.survey import Survey


def fit_exactly(session: Session, survey: Survey) -> Fit:
    job, ask, plan, rows = session.job, session.federation.ask, survey.standardised(), survey.rows
    session.federation.stage = "the exact fit"
    if job.fraction < 1 or job.min_sites:
        session.note("The exact strategy uses every site, so --fraction and --min-sites have no effect.")
    check_enough_rows(session, plan, rows)
    total = ask(Gram(plan=plan, folds=job.cv if job.cv and job.loss == "mse" else 1))
    grams = np.array([symmetric(each) for each in total["gram"]])
    basis, validation = None, None
    if job.penalised:
        gram = grams.sum(axis=0) / rows
        weights, validation = penalised_least_squares(session, survey, plan, grams, total["rows"])
    else:
        basis = find_basis(
            grams[0] / rows,
            column_sizes(survey, plan),
            lambda t: symmetric(ask(Gram(plan=plan.but(rotation=t)))["gram"][0]) / rows,
        )
        plan, gram, weights = plan.but(rotation=basis.rotation), basis.gram, basis.least_squares()
    spread, delta = squared_error(gram, weights) ** 0.5, None
    if job.loss != "mse":
        weights, delta, validation = RobustFit(job, ask, survey, plan, gram).fit(weights)
    return Fit(plan, weights, spread, dict.fromkeys(session.federation.roster, 1), 1, delta, None, basis, validation)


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
