"""Ridge regression toward a given model, with leave-one-out validation in closed form.

It minimises ‖y − b − Xw‖² + λ·‖w − centre‖² on one machine. Transfer and `adapt` both rest on it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from silofit_common.arrays import Floats

STRENGTHS_PER_ROW = np.logspace(-4, 3, 29)


@dataclass(frozen=True)
class Candidate:
    strength: float
    intercept: float
    coefficients: Floats
    error: float  # leave-one-out mean squared error


def shrinkage_path(features: Floats, target: Floats, centre: Floats, intercept: bool = True) -> list[Candidate]:
    rows = len(target)
    rest = target - features @ centre
    means, offset = (features.mean(axis=0), float(rest.mean())) if intercept else (np.zeros_like(centre), 0.0)
    left, singular, right = np.linalg.svd(features - means, full_matrices=False)
    projected = left.T @ (rest - offset)
    squares = left * left
    path = []
    for strength in STRENGTHS_PER_ROW * rows:
        kept = singular**2 / (singular**2 + strength)
        leverage = squares @ kept + intercept / rows
        left_out = (rest - offset - left @ (kept * projected)) / (1 - leverage)
        change = right.T @ (singular / (singular**2 + strength) * projected)
        path.append(Candidate(strength, offset - float(means @ change), centre + change, float(np.mean(left_out**2))))
    return path


def blend(candidates: Sequence[Candidate], rows: int, prior: Floats | None = None) -> tuple[Candidate, Floats]:
    """Return the candidates averaged by their leave-one-out likelihood, and the share of each.

    With few rows, picking the single best one would mostly pick noise.
    """
    errors = np.array([each.error for each in candidates]) + 1e-300
    shares = (errors / errors.min()) ** (-rows / 2) * (1.0 if prior is None else prior)
    shares /= shares.sum()
    intercept = shares @ [each.intercept for each in candidates]
    coefficients = shares @ [each.coefficients for each in candidates]
    return Candidate(
        candidates[shares.argmax()].strength, float(intercept), coefficients, float(shares @ errors)
    ), shares


def ridge_from_gram(gram: Floats, cross: Floats, squares: float, rows: int) -> Floats:
    """Ridge on centred sums X'X, X'y and y'y, with the strength that generalised cross-validation prefers."""
    values, vectors = np.linalg.eigh(gram)
    values = np.maximum(values, 0.0)
    projected = vectors.T @ cross

    def score(strength: float) -> float:
        unexplained = squares - np.sum(projected**2 * (values + 2 * strength) / (values + strength) ** 2)
        freedom = rows - 1 - np.sum(values / (values + strength))
        return float(max(unexplained, 0.0) / freedom**2) if freedom >= 1 else np.inf

    best = min((STRENGTHS_PER_ROW * rows)[::-1], key=score)
    return np.asarray(vectors @ (projected / (values + best)))
