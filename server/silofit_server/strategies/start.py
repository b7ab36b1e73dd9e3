"""The weights that training starts from."""

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.errors import InputError
from silofit_common.names import key, level_key
from silofit_common.protocol.plan import Plan
from silofit_common.seeds import generator
from silofit_server.session import Session
from silofit_server.survey.survey import Survey


def starting_weights(session: Session, survey: Survey, plan: Plan) -> Floats:
    """Zero weights are the target's mean, which the plan takes off the target."""
    job, model = session.job, session.setup.start
    if job.init == "random":
        return generator(job.seed, "start").normal(0.0, survey.target_size / np.sqrt(plan.width), plan.width)
    if model is None:
        return np.zeros(plan.width)
    if key(model.target) != key(job.target):
        raise InputError(f"--init predicts '{model.target}', not '{job.target}'.")
    effects = {
        (key(t.column), t.level and level_key(t.level)): model.coefficients[name] for name, t in model.terms.items()
    }
    # The two may use different reference levels, so each level is restated against this run's.
    bases = {column: effects.get((key(column), level_key(level)), 0.0) for column, level in survey.references.items()}
    slopes = np.array(
        [
            effects.get((key(t.column), t.level and level_key(t.level)), 0.0) - bases.get(t.column, 0.0)
            for t in plan.terms
        ]
    )
    used = {key(term.column) for term in plan.terms}
    unused = sum(model.coefficients[name] * t.mean for name, t in model.terms.items() if key(t.column) not in used)
    intercept = model.intercept + unused + sum(bases.values()) + slopes @ plan.centre - plan.offset
    weights = np.concatenate([[intercept] * plan.intercepts, slopes * plan.scale])
    return weights if plan.rotation is None else np.linalg.lstsq(plan.rotation, weights)[0]
