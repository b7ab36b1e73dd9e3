"""Chained equations from pooled sums. Each step draws a model of one feature from its posterior, for every chain.

A number follows a normal linear model, and a category or a 0/1 column a linear discriminant, as `norm` and `lda` do in
R's mice. Both need only a Gram matrix.
"""

import math
from dataclasses import dataclass

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.plan import Draw, Imputed, Plan
from silofit_common.design.terms import Level, Number, Term
from silofit_common.errors import InputError
from silofit_common.likelihoods.links import LOG
from silofit_common.maths.triangles import symmetric
from silofit_common.seeds import generator
from silofit_common.spec.analyses import Fitting
from silofit_common.statistics.imputation import Chained, columns_of
from silofit_server.federation.totals import Ask
from silofit_server.survey.moments import pooled_moments
from silofit_server.survey.shapes import is_binary
from silofit_server.survey.survey import Survey

CYCLES = 10
RIDGE = 1e-8
FEWEST_ROWS_PER_TERM = 10


@dataclass(frozen=True)
class Chains:
    base: Plan
    draws: tuple[Draw, ...]
    cycles: int

    def imputed(self, chain: int) -> Imputed:
        own = (each.but(coefficients=each.coefficients[[chain]], sd=each.sd[[chain]]) for each in self.draws)
        return Imputed(base=self.base, draws=tuple(own), chain=chain)


def run_chains(analysis: Fitting, chains: int, ask: Ask, survey: Survey) -> Chains | None:
    """Draw that many chains. Returns None if no cell is missing."""
    loss = analysis.model.loss
    selection = survey.plan.selection
    rows = survey.rows
    levels = survey.plan.levels
    gaps = {name: sum(each.filled.get(name, 0) for each in survey.declared.values()) for name in selection.features}
    terms: list[Term] = [Number(column=name) for name in selection.features if name not in selection.categorical]
    terms += [Level(column=name, level=level) for name, each in levels.items() for level in each[1:]]
    if not (
        wanted := [
            name
            for name in sorted(gaps, key=gaps.__getitem__)
            if gaps[name] and (name in levels or name not in selection.categorical)
        ]
    ):
        return None
    mean, sd, _ = pooled_moments(ask, base := Plan.unscaled(selection, tuple(terms), levels), rows)
    base = base.but(fill=mean[:-1], centre=mean[:-1], scale=np.where(sd > 0, sd, 1.0)[:-1], target_centre=mean[-1])
    base = base.but(
        mean_weight=survey.plan.mean_weight, predicts_by=loss.outcome.predicts_by if loss.link is LOG else "value"
    )
    for name in wanted:
        if rows - gaps[name] < base.width + 10:
            raise InputError(f"Column '{name}' has too few values to impute the rest from. Leave it out.")
    draws = list[Draw]()
    cycles = CYCLES if len(wanted) > 1 else 1
    random = generator(analysis.seed, "imputation")
    for name in wanted * cycles:
        own = columns_of(base, name)
        classes = name in levels or is_binary(mean[own[0] - 1], sd[own[0] - 1] * math.sqrt(rows / (rows - gaps[name])))
        sums = ask(Chained(plan=base, feature=name, chains=chains, draws=tuple(draws)))
        # They count (Σw)²/Σw² rows. But a row with a huge weight leaves the others as informative as they were.
        total = sums["grams"][0, 0]
        count = min(rows - gaps[name], max(total**2 / sums["squares"], FEWEST_ROWS_PER_TERM * base.width))
        grams = sums["grams"] * (count / total)
        drawn = [(_discriminant if classes else _normal)(base, own, symmetric(each), random) for each in grams]
        draws.append(
            Draw(feature=name, coefficients=np.array([w for w, _ in drawn]), sd=np.array([s for _, s in drawn]))
        )
    return Chains(base, tuple(draws), cycles)


def _root(matrix: Floats) -> Floats:
    """R with R·R' the inverse of a Gram matrix. Directions in which the rows do not vary get nothing."""
    sizes = np.sqrt(np.where(np.diag(matrix) > 0, np.diag(matrix), 1.0))
    values, vectors = np.linalg.eigh(matrix / np.outer(sizes, sizes))
    return np.asarray(vectors[:, values > RIDGE] / np.sqrt(values[values > RIDGE]) / sizes[:, None])


def _normal(base: Plan, own: list[int], gram: Floats, random: np.random.Generator) -> tuple[Floats, float]:
    [column] = own
    others = np.delete(np.arange(len(gram)), own)
    root = _root(gram[np.ix_(others, others)])
    explained = gram[column, others] @ root
    sd = math.sqrt(
        max(gram[column, column] - explained @ explained, 0.0) / random.chisquare(gram[0, 0] - len(explained))
    )
    coefficients = np.zeros((1, len(gram)))
    coefficients[0, others] = root @ random.normal(explained, sd)
    return coefficients, sd


def _discriminant(base: Plan, own: list[int], gram: Floats, random: np.random.Generator) -> tuple[Floats, float]:
    from scipy.stats import wishart

    terms = np.array(own) - 1
    others = np.delete(np.arange(len(gram)), [0, *own])
    totals = gram[own] * base.scale[terms, None] + base.centre[terms, None] * gram[0]  # over each class but the first
    totals = np.vstack([gram[0] - totals.sum(axis=0), totals])
    counts = np.maximum(totals[:, 0], 1e-9)
    means = totals[:, others] / counts[:, None] * (counts > 0.5)[:, None]
    scatter = gram[np.ix_(others, others)] - means.T * counts @ means
    root = _root(scatter + np.diag(1e-6 * np.diag(gram)[others]))  # a perfect predictor has no scatter of its own
    size = root.shape[1]
    precision = np.atleast_2d(wishart.rvs(max(gram[0, 0] - len(counts), size), np.eye(size), random_state=random))
    noise = random.multivariate_normal(np.zeros(size), np.linalg.inv(precision), len(counts))
    means = means @ root + noise / np.sqrt(np.maximum(counts, 1))[:, None]
    coefficients = np.zeros((len(counts), len(gram)))
    coefficients[:, others] = means @ precision @ root.T
    coefficients[:, 0] = (
        np.log(random.dirichlet(counts + 0.01) + 1e-300) - np.einsum("ij,ij->i", means @ precision, means) / 2
    )
    return coefficients, 0.0
