"""Small secret errors in the products that a fit weighs, for a model with a rare pair of levels or a small level.

If one person alone has two levels, one entry of each Hessian is her weight, from which her other values would follow.
So each row counts there by a fresh factor near 1. Everybody has one, or it would show whose row had changed. The
standard errors then move a little.

Two exact gradients differ by the exact Hessian times the step between them, and a few such differences give that entry
back. So do a few exact values. Both get an error too, in proportion to the last step. It dies away with the steps, and
the coefficients stay exact.
"""

import hashlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from silofit_client.rows.blurring import weights_near_one
from silofit_client.rows.matrix import Design
from silofit_client.rows.selected import Rows
from silofit_client.site import Site
from silofit_client.uses.products import ProductsUse
from silofit_client.uses.use import UsedRows
from silofit_common.arrays import Flags, Floats
from silofit_common.design.plan import Plan
from silofit_common.likelihoods.loss import Loss
from silofit_common.maths.newton import Expansion
from silofit_common.seeds import generator

RARE_SD = 0.1  # of a rare person's factor
OTHERS_SD = 0.5  # of the total of all the others' at a site


def rare_rows(site: Site, part: Rows, of_residuals: bool) -> Flags:
    """Return, for each row of one part, whether the screening found its person to be rare."""
    use = ProductsUse.of(part.selection).but(of_residuals=of_residuals)
    return use.rare_rows(UsedRows(part, part.train[:0]), site.suppression)


def roughened(
    site: Site, plan: Plan, point: Floats, purpose: str, of_residuals: bool = False, by_size: bool = False
) -> Design | None:
    """Return the design with fresh factors for each point and purpose, or None if nobody is rare.

    With `by_size`, so is somebody whose cluster has a rare number of rows.
    """
    use = ProductsUse.of(plan.selection).but(of_residuals=of_residuals)
    if not (site.suppression.is_rare(use.anybody) or (by_size and site.suppression.is_rare(use.any_size))):
        return None
    design = site.design(plan)
    seed = seed_at(site, plan, point, purpose)
    share = min(OTHERS_SD / RARE_SD / max(len(design), 1) ** 0.5, 1.0)

    def factors(part: Rows) -> Floats:
        errors = weights_near_one(part, seed, RARE_SD) - 1
        return 1 + errors * np.where(rare_rows(site, part, of_residuals), 1.0, share)

    return replace(design, rows=design.rows.reweighted(factors))


def in_rough_parts(loss: Loss, coefficients: Floats, rough_for: Callable[[str], Design | None]) -> Floats:
    """Return a Hessian with other factors in each of its parts. One factor for all would cancel in their ratios."""
    total = np.zeros((coefficients.size, coefficients.size))
    for part in range(loss.hessian_parts):
        design = rough_for(f"part {part}")
        assert design is not None
        for block in design.blocks(as_built=True):
            total += loss.broad_hessian(block, coefficients, part)
    return total


def with_errors_of_a_step(found: Expansion, last_step: Floats, seed: str) -> Expansion:
    """Give the gradient and the value errors of about the size by which one person's part changed in that step.

    The value's is never negative, so that the next and shorter step is still seen to lead downhill.
    """
    values, vectors = np.linalg.eigh(found.hessian / max(found.rows, 1))
    root = vectors * np.sqrt(np.abs(values))
    length = float(np.linalg.norm(last_step @ root))
    random = generator(0, seed)
    gradient = found.gradient + root @ random.normal(0, OTHERS_SD, len(root)) * length
    return replace(found, gradient=gradient, value=found.value + random.uniform(0.5, 1.0) * OTHERS_SD * length**2)


def seed_at(site: Site, plan: Plan, point: Floats, purpose: str) -> str:
    """Return a secret seed that is the same when the same question is asked again, as after a resume."""
    question = hashlib.sha256(plan.wire + point.tobytes()).hexdigest()
    return f"{site.rows(plan.selection).secret_label} {purpose} {question}"
