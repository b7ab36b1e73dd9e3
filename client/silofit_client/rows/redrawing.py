"""New values for missing cells, in proportion to p(outcome | row) × p(feature | the other features)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from silofit_common.arrays import Floats, Ints
from silofit_common.design.block import Block
from silofit_common.design.plan import Recipe
from silofit_common.formula.values import Coded, coded_of, numbers_of
from silofit_common.statistics.imputation import Draw, FeatureModel, Models

CANDIDATES = 8
# A number takes one step among draws from its own model, and then steps of these shares of that model's sd. The short
# ones are for an outcome that tells much more of the number than the other features do.
NEAR_STEPS = (1 / 3, 1 / 15, 1 / 75, 1 / 400)


@dataclass(frozen=True)
class Filled:
    """Some rows, with a value in every cell of a feature. A category's value is its place among the levels."""

    recipe: Recipe
    values: dict[str, Floats]
    outcomes: Block  # with no terms
    baseline: Floats | None = None  # what a baseline hazard adds to each row's η

    def __len__(self) -> int:
        return len(self.outcomes)

    def take(self, rows: Ints) -> "Filled":
        values = {name: each[rows] for name, each in self.values.items()}
        return Filled(
            self.recipe, values, self.outcomes.take(rows), None if self.baseline is None else self.baseline[rows]
        )

    def with_values(self, feature: str, values: Floats) -> "Filled":
        return replace(self, values=self.values | {feature: values})

    def numbers(self, column: str) -> Floats:
        tree = self.recipe.passive_trees.get(column)
        if tree is None:
            return self.values[column]
        values = numbers_of(tree, self)
        return np.where(np.isfinite(values), values, np.nan)

    def days(self, column: str) -> Floats:
        return self.numbers(column)

    def coded(self, column: str) -> Coded:
        tree = self.recipe.passive_trees.get(column)
        if tree is None:  # the place after the last level is that of any other
            return Coded(self.values[column].astype(np.int64), [*self.recipe.base.levels[column], ""])
        return coded_of(tree, self)

    def among(self, column: str, values: Sequence[str]) -> Floats:
        return self.coded(column).among(values)

    def is_level(self, column: str, level: str) -> Floats:
        if column in self.recipe.passive:
            return self.among(column, [level])
        return np.asarray(self.values[column] == self.recipe.base.levels[column].index(level), np.float64)

    def predictors(self, site: str) -> Floats:
        z = self.recipe.base.block(self, site)
        return z if self.outcomes.offset is None else np.column_stack([z, self.outcomes.offset])

    def lacks_what_follows_from(self, feature: str) -> Floats:
        """NaN where a passive feature is undefined, as the logarithm of a negative draw is, and 0 elsewhere."""
        total = np.zeros(len(self))
        for name, tree in self.recipe.passive_trees.items():
            if tree and feature in tree.columns:
                total += 0 * (
                    self.among(name, []) if name in self.recipe.base.selection.categorical else self.numbers(name)
                )
        return total


@dataclass(frozen=True)
class Redraw:
    """One cycle of one chain."""

    models: Models
    draw: Draw
    site: str
    random: np.random.Generator
    passes: int = 1  # of a number's steps

    def values_of(self, feature: str, rows: Filled) -> Floats:
        """New values of the feature for these rows."""
        model = self.draw.features[feature]
        scores = model.coefficients @ rows.predictors(self.site).T
        if feature not in self.models.classes:
            return self._numbers(feature, rows, model, scores[0])
        classes = np.repeat(np.arange(len(scores), dtype=float)[:, None], len(rows), axis=1)
        return self._choose(feature, rows, classes, scores)

    def _numbers(self, feature: str, rows: Filled, model: FeatureModel, scores: Floats) -> Floats:
        """Draw numbers. The present value competes with candidates that are like it, which keeps the distribution."""
        base = self.models.recipe.base
        term = self.models.recipe.columns_of(feature)[0] - base.intercepts
        mean = base.centre[term] + base.scale[term] * scores
        sd = base.scale[term] * model.sd
        if sd <= 0:  # it follows from the other features
            return np.asarray(mean)
        shape = CANDIDATES, len(rows)
        values = rows.values[feature]
        for _ in range(self.passes):
            values = self._choose(feature, rows, np.vstack([values, self.random.normal(mean, sd, shape)]), 0.0)
            for share in NEAR_STEPS:
                centre = self.random.normal(values, share * sd)
                candidates = np.vstack([values, self.random.normal(centre, share * sd, shape)])
                values = self._choose(feature, rows, candidates, -(((candidates - mean) / sd) ** 2) / 2)
        return values

    def _choose(self, feature: str, rows: Filled, candidates: Floats, log_prior: Floats | float) -> Floats:
        """Choose one candidate from each column. If none is possible, it is the first."""
        places = np.arange(len(rows))
        tried = rows.take(np.tile(places, len(candidates))).with_values(feature, candidates.ravel())
        with np.errstate(all="ignore"):
            log_chance = self._log_likelihood(tried) + tried.lacks_what_follows_from(feature)
        log_chance = np.nan_to_num(log_chance.reshape(candidates.shape) + log_prior, nan=-np.inf, neginf=-np.inf)
        return np.asarray(candidates[(log_chance + self.random.gumbel(size=candidates.shape)).argmax(axis=0), places])

    def _log_likelihood(self, rows: Filled) -> Floats:
        likelihood = self.models.likelihood
        block = replace(rows.outcomes, z=self.models.analysis.block(rows, self.site))
        eta = block.eta(likelihood.split(self.draw.parameters)[0]) + (0.0 if rows.baseline is None else rows.baseline)
        losses = likelihood.loss_at(self.draw.parameters).value(block.y, eta)
        return np.asarray(
            -(losses if self.models.recipe.has_sampling_weights else block.weigh(losses)) / self.draw.dispersion
        )
