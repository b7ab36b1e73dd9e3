"""Least squares from noisy Gram matrices, in stages.

Bounds are wide beside most rows, so noise that is sized for them would drown the fit. Each stage whitens the rows by
the last one's matrix and clips their length, so that the next needs less noise.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.maths.accounting import cost_of
from silofit_common.maths.penalty import Penalty
from silofit_common.maths.triangles import symmetric
from silofit_common.statistics.noisy import NoisyGram
from silofit_server.private.budget import PrivacyBudget
from silofit_server.session.checkpoint import NoisyStage
from silofit_server.solvers.least_squares import least_squares, squared_error

STAGES = (0.1, 0.1, 0.15, 0.65)  # shares of μ²
TYPICAL_CLIP = 1.3  # times the number of columns, which is the mean of a white row's squared length
LAST_NOISE = 0.06  # where rows abound, the last stage clips less: with noise of this share of the residual sd at most


def last_clip(columns: int, rows: float, cost: float) -> float:
    """Return the last stage's clip. It grows ever more slowly with the rows, so noise ends up below sampling error."""
    worth = rows * math.sqrt(cost)
    return max(
        TYPICAL_CLIP * columns, min(LAST_NOISE * worth / math.sqrt(columns), columns * math.sqrt(math.sqrt(worth)))
    )


def floored(stage: NoisyStage) -> Floats:
    """Return the stage's Gram matrix, with no direction flatter than the noise could hide."""
    values, vectors = np.linalg.eigh(stage.gram)
    return np.asarray(vectors * np.maximum(values, stage.sd * math.sqrt(len(values) / 8)) @ vectors.T)


@dataclass(frozen=True)
class Stages:
    """Over a plan with an intercept, whose first entry counts the rows."""

    done: list[NoisyStage]

    @property
    def rows(self) -> float:
        return max(float(self.done[0].gram[0, 0]), self.done[0].sd)

    @property
    def whitening(self) -> Floats:
        """It is triangular, so its last column gives the residual."""
        last = self.done[-1]
        return np.asarray(last.mix @ np.linalg.inv(np.linalg.cholesky(floored(last) / self.rows)).T)

    @property
    def moments(self) -> Floats:
        """The mean of [z, y]'[z, y] over the rows, as the last stage weighted them."""
        back = np.linalg.inv(self.whitening)
        return np.asarray((products := back.T @ back) / products[0, 0])

    @property
    def sds(self) -> Floats:
        """Of the same columns."""
        moments = self.moments
        return np.asarray(np.sqrt(np.maximum(np.diag(moments) - moments[0] ** 2, 0.0)))


def run_stages(budget: PrivacyBudget, plan: Plan, reach: float, shares: Sequence[float], fits: bool) -> Stages:
    """Spend each share of the whole budget on a noisy Gram matrix. If it `fits`, the last does not only whiten."""
    stages = Stages(budget.state.stages)
    columns = plan.width + 1
    for index in range(len(stages.done), len(shares)):
        cost = budget.share(min(shares[index] / (1 - sum(shares[:index])), 1.0))
        if not index:
            mix = np.diag([*[1.0] * plan.width, 1 / reach])
            clip = float(columns)
        elif fits and index == len(shares) - 1:
            mix = stages.whitening
            clip = last_clip(columns, stages.rows, cost / budget.dilution)
        else:
            mix = stages.whitening
            clip = TYPICAL_CLIP * columns
        released = budget.ask(request := NoisyGram(plan=plan, cost=cost, mix=mix, clip=clip))
        gram = symmetric(released.sums["gram"] / request.weighting)
        stages.done.append(NoisyStage(mix=mix, gram=gram, sd=released.sd, clip=clip))
        budget.session.save()
    return stages


def fit_and_covariance(stages: Stages, used: slice, penalty: Penalty) -> tuple[Floats, Floats, float]:
    """Return the `used` columns' coefficients, their covariance from sampling and noise, and the residual sd."""
    moments = stages.moments
    last = stages.done[-1]
    kept = np.r_[used, -1]
    coefficients = least_squares(own := moments[np.ix_(kept, kept)], penalty)
    variance = squared_error(own, coefficients)
    rows = stages.rows
    # Noise E in the last Gram matrix moves the coefficients by inverse·mix⁻ᵀ·E·mix⁻¹·[w, −1].
    back = np.linalg.inv(last.mix)[:, kept]
    inverse = np.linalg.inv(own[:-1, :-1])
    residual = back @ np.append(coefficients, -1.0)
    spread = back[:, :-1] @ inverse / floored(last)[0, 0] * last.mix[0, 0] ** 2
    noise = last.sd**2 / 2 * (residual @ residual * spread.T @ spread + np.outer(residual @ spread, residual @ spread))
    return coefficients, variance * inverse / rows + noise, math.sqrt(variance)


def forecast(epsilon: float, delta: float, rows: int, terms: int, dilution: float = 1.0) -> tuple[float, float]:
    """Return the share that noise adds to an exact fit's MSE, and the factor by which it widens an interval.

    `dilution` is the number of sites over the number that share the noise.
    """
    columns = terms + 2
    cost = STAGES[-1] * cost_of(epsilon, delta) / dilution
    each = (last_clip(columns, rows, cost) / rows) ** 2 / cost  # of a white coefficient, in residual variances
    return (terms + 1) * each, math.sqrt(1 + rows * each)
