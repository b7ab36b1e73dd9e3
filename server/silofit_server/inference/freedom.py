"""The degrees of freedom of a mixed model. With few sites, what varies between them is known only roughly."""

import math
from collections.abc import Collection

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.plan import INTERCEPT, Plan
from silofit_common.results.freedom import Freedom


def satterthwaite(covariance: Floats, slopes: Floats, hessian: Floats, residual_df: int) -> Freedom:
    """For a linear model. `slopes` are the covariance's derivatives in θ, and `hessian` is the REML criterion's.

    Both are along the best residual variance for each θ, so what is left of that variance's error is independent.
    """
    curvatures, directions = np.linalg.eigh(hessian)
    known = curvatures > 1e-8  # as in lmerTest
    changes = np.tensordot((directions[:, known] * np.sqrt(2 / curvatures[known])).T, slopes, axes=1)
    return Freedom(changes=[*changes.tolist(), (covariance * math.sqrt(2 / residual_df)).tolist()])


def by_the_number_of_sites(plan: Plan, random: Collection[str], sites: int, varies: Floats) -> Freedom:
    """For a family. A term that has a random effect, or is constant within each site, rests on the sites alone.

    `varies` counts the sites within which each feature varies.
    """
    constant = {name for name, count in zip(plan.selection.features, varies, strict=True) if not count}
    of_sites = [term.name for term in plan.terms if all(column in constant for column, _ in term.reads)]
    own_parts = {
        term.name: ":".join(part.name for part in term.factors if part.reads[0][0] not in constant)
        for term in plan.terms
    }
    left = max(sites - 1 - len(of_sites), 1)
    between = [INTERCEPT in random, *((own_parts[term.name] or INTERCEPT) in random for term in plan.terms)]
    return Freedom(most=[left if each else None for each in between])
