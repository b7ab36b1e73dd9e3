"""Imputation that is compatible with the analysis (Bartlett et al. 2015), from pooled sums.

In each cycle the server draws the parameters of the analysis, and of a model of each feature that has gaps. The sites
then redraw their gaps, and return sums over their completed rows.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from silofit_common.arrays import Flags, Floats
from silofit_common.design.plan import Imputed, Plan, Recipe
from silofit_common.design.terms import Term
from silofit_common.limits import MAX_MESSAGE_BYTES
from silofit_common.maths.triangles import symmetric
from silofit_common.seeds import generator
from silofit_common.statistics.fitting import Gram
from silofit_common.statistics.imputation import Chained, Draw, FeatureModel, Models
from silofit_server.federation.totals import Ask
from silofit_server.survey.survey import Survey

DEPENDENT = 1e-11  # an eigenvalue of a correlation matrix below this is rounding
CYCLES = 20
MOST_STARTING_STEPS = 15
SETTLED = 3e-3  # a step of the start that is short enough
MOST_NUMBERS = MAX_MESSAGE_BYTES // 128  # in one request and its answer

Sums = Mapping[str, Floats]  # of one chain
Random = np.random.Generator | None  # None steps toward the best fit, and draws nothing


def root_of_inverse(matrix: Floats) -> Floats:
    """Return R with R·R' the inverse of a Gram matrix. Directions in which the rows do not vary get nothing."""
    diagonal = np.abs(np.diag(matrix))
    sizes = np.sqrt(np.where(diagonal > 0, diagonal, 1.0))
    values, vectors = np.linalg.eigh(matrix / np.outer(sizes, sizes))
    kept = np.abs(values) > DEPENDENT
    return np.asarray(vectors[:, kept] / np.sqrt(np.abs(values[kept])) / sizes[:, None])


@dataclass(frozen=True)
class Damper:
    """Keeps a step from changing the linear predictor by much, over all the rows or within a level.

    Where the rows say little, as under separation, the parameters then drift slowly and do not leap.
    """

    gram: Floats  # a step's mean square change is step·gram·step
    means: Floats  # each row of it gives the mean change in one level

    @classmethod
    def of(cls, gram: Floats, is_level: Flags, extra: int, unit: float) -> Self:
        """Build it from a design's mean Gram matrix. `extra` parameters follow its columns, each in units of 1."""
        levels = is_level & (np.diag(gram) > 0)
        means = np.pad(gram[levels] / np.diag(gram)[levels, None], ((0, 0), (0, extra))) / unit
        return cls(np.pad(gram, (0, extra)) / unit**2, np.vstack([means, np.eye(len(gram) + extra)[len(gram) :]]))

    def only(self, columns: list[int]) -> "Damper":
        return Damper(self.gram[np.ix_(columns, columns)], self.means[:, columns])

    def length(self, step: Floats) -> float:
        return float(max(np.sqrt(abs(step @ self.gram @ step)), np.abs(self.means @ step).max(initial=0.0) / 2))

    def step(self, gradient: Floats, hessian: Floats, random: np.random.Generator | None, short: bool = True) -> Floats:
        """Return a step toward the minimum. With `random`, it ends at a draw from the posterior there."""
        root = root_of_inverse(hessian + self.gram + self.means.T @ self.means)
        step = -root @ (gradient @ root)
        if short:
            step = step / max(self.length(step), 1.0)
        return np.asarray(step if random is None else step + root @ random.normal(size=root.shape[1]))


@dataclass(frozen=True)
class Chains:
    ask: Ask
    survey: Survey
    recipe: Recipe
    dispersion: float | None  # if it is known

    def run(self, count: int, seed: int) -> Iterator[Imputed]:
        start = self._start()
        models = self._models
        numbers = CYCLES * models.draw_size + sum(math.prod(each.shape) for each in models.sums(1).values())
        together = max(MOST_NUMBERS // numbers, 1)
        for first in range(0, count, together):
            places = range(first, min(first + together, count))
            for chain, draws in zip(places, self._cycles(start, places, seed), strict=True):
                yield Imputed(analysis=models.analysis, recipe=self.recipe, draws=draws, chain=chain)

    def _is_level(self, term: Term) -> bool:
        return all(each.is_plain and self.recipe.classes(each.reads[0][0]) for each in term.factors)

    @cached_property
    def _models(self) -> Models:
        plan = self.survey.standardised()
        is_level = np.array([self._is_level(term) for term in plan.terms], bool)
        analysis = plan.but(centre=np.where(is_level, 0.0, plan.centre), scale=np.where(is_level, 1.0, plan.scale))
        return Models(analysis, self.recipe)

    def _damper(self, plan: Plan, extra: int, unit: float) -> Damper:
        gram = symmetric(self.ask(Gram(plan=plan, weighted=False))["gram"][0])[:-1, :-1] / self.survey.rows
        return Damper.of(gram, np.array([True] * plan.intercepts + list(map(self._is_level, plan.terms))), extra, unit)

    @cached_property
    def _analysis_damper(self) -> Damper:
        likelihood = self._models.likelihood
        return self._damper(self._models.analysis, len(likelihood.extra), self.survey.eta_size(likelihood.row_loss()))

    @cached_property
    def _feature_damper(self) -> Damper:
        return self._damper(self.recipe.base, self.recipe.base.selection.has_offset, 1.0)

    @cached_property
    def _null(self) -> Draw:
        """The draw in which no feature tells anything of the outcome, or of another feature."""
        recipe = self.recipe
        base = recipe.base
        likelihood = self._models.likelihood
        features = {}
        for name in recipe.drawn:
            coefficients = np.zeros((recipe.classes(name) or 1, recipe.predictors))
            if recipe.classes(name):
                shares = base.fill[np.array(recipe.columns_of(name)) - base.intercepts]
                shares = np.maximum(np.append(1 - shares.sum(), shares), 1 / self.survey.rows)
                coefficients[:, : base.intercepts] = np.log(shares)[:, None]
            features[name] = FeatureModel(coefficients, sd=1.0)
        null = self.survey.null_coefficients(likelihood.row_loss(), self._models.analysis)
        return Draw(np.append(null, likelihood.start()), 1.0, features)

    def _sums(self, draws: Floats, first_chain: int = 0, starts: bool = False) -> list[Sums]:
        plan = self._models.analysis
        total = self.ask(Chained(plan=plan, recipe=self.recipe, draws=draws, first_chain=first_chain, starts=starts))
        return [{name: each[place] for name, each in total.sums.items()} for place in range(len(draws))]

    def _start(self) -> Draw:
        """Return the fit to the complete rows. From random fills, a model with a curve can take hundreds of cycles."""
        draw = self._null
        possible = draw.parameters
        for _ in range(MOST_STARTING_STEPS):
            [sums] = self._sums(draw.flat()[None, None], starts=True)
            if sums["rows"] < 2 * max(len(draw.parameters), self.recipe.predictors):
                return self._null
            possible = possible if sums["outside"] else draw.parameters
            last, draw = draw, self._next(draw, possible, sums, None)
            if not sums["outside"] and self._distance(last, draw) < SETTLED:
                break
        return draw

    def _distance(self, first: Draw, second: Draw) -> float:
        lengths = [self._analysis_damper.length(second.parameters - first.parameters)]
        for name in self._models.classes:
            steps = second.features[name].coefficients - first.features[name].coefficients
            lengths += map(self._feature_damper.length, steps)
        return max(lengths)

    def _cycles(self, start: Draw, chains: range, seed: int) -> Floats:
        """Return each chain's draws, in order."""
        randoms = [generator(seed, "imputation", chain) for chain in chains]
        possible = [self._null.parameters] * len(chains)
        history = np.tile(start.flat(), (len(chains), CYCLES, 1))
        for cycle in range(1, CYCLES):
            for place, sums in enumerate(self._sums(history[:, :cycle], chains.start)):
                draw = self._models.draw(history[place, cycle - 1])
                if not sums["outside"]:
                    possible[place] = draw.parameters
                history[place, cycle] = self._next(draw, possible[place], sums, randoms[place]).flat()
        return history

    def _next(self, draw: Draw, possible: Floats, sums: Sums, random: Random) -> Draw:
        """Return the next draw. `possible` are the last parameters at which no fitted value was impossible."""
        features = {}
        first = 0
        for name, model in draw.features.items():
            classes = self.recipe.classes(name)
            if classes:
                features[name] = self._multinomial(name, model, sums, first, random)
            else:
                features[name] = self._normal(name, sums, random)
            first += classes
        if sums["outside"]:
            return Draw((draw.parameters + possible) / 2, draw.dispersion, features)
        dispersion = self.dispersion or max(float(sums["pearson"]) / _chi_square(float(sums["rows"]), random), 1e-60)
        step = self._analysis_damper.step(
            sums["gradient"] / dispersion,
            symmetric(sums["hessian"]) / dispersion,
            random,
            short=not self._models.likelihood.row_loss().quadratic,
        )
        return Draw(draw.parameters + step, dispersion, features)

    def _others(self, feature: str) -> list[int]:
        own = self.recipe.columns_of(feature)
        return [column for column in range(self.recipe.predictors) if column not in own]

    def _normal(self, feature: str, sums: Sums, random: Random) -> FeatureModel:
        gram = symmetric(sums["gram"])
        [own] = self.recipe.columns_of(feature)
        others = self._others(feature)
        root = root_of_inverse(gram[np.ix_(others, others)])
        explained = gram[own, others] @ root
        squares = gram[own, own] - explained @ explained
        sd = 0.0
        if squares > 1e-12 * gram[own, own]:
            sd = math.sqrt(squares / _chi_square(max(float(sums["rows"]) - len(explained), 1.0), random))
        coefficients = np.zeros((1, len(gram)))
        coefficients[0, others] = root @ (explained if random is None else random.normal(explained, sd))
        return FeatureModel(coefficients, sd)

    def _multinomial(self, feature: str, model: FeatureModel, sums: Sums, first: int, random: Random) -> FeatureModel:
        """Draw a category's model. Each class takes a step of its own, as if its members were a Poisson count."""
        others = self._others(feature)
        damper = self._feature_damper.only(others)
        coefficients = model.coefficients.copy()
        for place, row in enumerate(coefficients, first):
            hessian = symmetric(sums["class_grams"][place])[np.ix_(others, others)]
            row[others] += damper.step(sums["class_gradients"][place][others], hessian, random)
        return FeatureModel(coefficients - coefficients.mean(axis=0))


def _chi_square(freedom: float, random: Random) -> float:
    return freedom if random is None else float(random.chisquare(freedom))
