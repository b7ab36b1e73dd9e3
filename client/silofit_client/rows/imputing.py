"""A site's chains of imputations. The draws are seeded from the rows, so the server cannot repeat them."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from silofit_client.rows.blurring import weights_near_one
from silofit_client.rows.cells import RowCells
from silofit_client.rows.derived import category_of
from silofit_client.rows.matrix import Design, block_slices
from silofit_client.rows.redrawing import CANDIDATES, Filled, Redraw
from silofit_client.rows.selected import Rows
from silofit_client.tables.column import Column
from silofit_common.arrays import Floats, Ints
from silofit_common.design.block import Block
from silofit_common.formula.values import Coded
from silofit_common.seeds import generator
from silofit_common.statistics.imputation import Models

FIRST_PASSES = 5  # a chain's numbers start at their means, which may be far from where they belong


def starting_weights(rows: Rows, label: str | None = None) -> Floats:
    """Return, for each row of the table, 0 if it lacks a feature and otherwise a secret number near 1."""
    gaps = [rows.columns[name].is_missing for name in rows.selection.features]
    weights = generator(rows.selection.seed, "start", label or rows.secret_label).uniform(0.5, 1.5, len(rows.inputs))
    return np.where(np.logical_or.reduce(gaps), 0.0, weights)


class Completed(NamedTuple):
    """The training rows, as the models of one chain see them."""

    analysis: Block
    features: Block  # their predictors, and the weights of the features' models
    values: dict[str, Floats]  # of each drawn feature
    rows: float


class States:
    """Each chain's last draws, with the values that they gave to the drawn features of the incomplete rows."""

    def __init__(self) -> None:
        self._kept: dict[int, tuple[Floats, Floats]] = {}

    def get(self, chain: int) -> tuple[Floats, Floats] | None:
        return self._kept.get(chain)

    def put(self, chain: int, draws: Floats, values: Floats) -> None:
        self._kept[chain] = draws, values


@dataclass
class Chains:
    """The chains of one analysis over rows that are in memory, each at the last draws that were asked for."""

    rows: Rows
    models: Models
    site: str
    label: str  # it seeds the draws
    states: States = field(default_factory=States)

    def parts(self) -> Iterator["Chains"]:
        """Yield the chains whose sums add up to the site's."""
        yield self

    def seed_of(self, draws: Floats, chain: int, purpose: str) -> str:
        """Return the seed of fresh blur for one completed table. Two exact ones might differ in one person's draw."""
        return f"{self.label} {chain} {purpose} {hashlib.sha256(draws.tobytes()).hexdigest()}"

    @cached_property
    def _unfilled(self) -> tuple[Filled, Floats]:
        """All the training rows before any draw, and the design of the analysis over them."""
        rows = self.rows
        recipe = self.models.recipe
        base = recipe.base
        cells = RowCells(rows.columns, rows.train)
        values = {name: cells.numbers(name) for name in rows.selection.features if name not in recipe.passive}
        for term, fill in zip(base.terms, base.fill, strict=True):
            if name := term.number:
                values[name] = np.nan_to_num(values[name], nan=round(fill) if name in recipe.yes_or_no else fill)
        for name, levels in base.levels.items():
            places = cells.places_among(name, levels)
            values[name] = np.where(places > len(levels), 0.0, places)
        whole = Design(rows, rows.train, self.models.analysis, self.site, of_the_sample=True).whole
        return Filled(recipe, values, replace(whole, z=whole.z[:, :0])), whole.z

    @cached_property
    def _incomplete(self) -> Ints:
        """Their places among the training rows."""
        return np.flatnonzero(starting_weights(self.rows, self.label)[self.rows.train] == 0)

    def _gaps_of(self, feature: str) -> Ints:
        """Their places among the incomplete rows."""
        return np.flatnonzero(self.rows.columns[feature].is_missing[self.rows.train[self._incomplete]])

    def _filled(self, draws: Floats, chain: int) -> Filled:
        """Return the incomplete rows after these cycles."""
        drawn = self.models.recipe.drawn
        done, filled = draws[:0], self._unfilled[0].take(self._incomplete)
        if (state := self.states.get(chain)) and np.array_equal(state[0], draws[: len(state[0])]):
            done = state[0]
            filled = replace(filled, values=filled.values | dict(zip(drawn, state[1], strict=True)))
        for cycle in range(len(done), len(draws)):
            random = generator(self.rows.selection.seed, "impute", self.label, chain, cycle)
            redraw = Redraw(
                self.models, self.models.draw(draws[cycle]), self.site, random, 1 if cycle else FIRST_PASSES
            )
            filled = self._with_baseline(filled, redraw.draw.parameters)
            for feature in drawn:
                gaps = self._gaps_of(feature)
                values = filled.values[feature].copy()
                for piece in block_slices(len(gaps), self.models.analysis.width * CANDIDATES) if len(gaps) else ():
                    values[gaps[piece]] = redraw.values_of(feature, filled.take(gaps[piece]))
                filled = filled.with_values(feature, values)
        if len(draws) > len(done):
            self.states.put(chain, draws, np.array([filled.values[name] for name in drawn]))
        return filled

    def _with_own(self, whole: Floats, own: Floats) -> Floats:
        merged = whole.copy()
        merged[self._incomplete] = own
        return merged

    def _analysis_with(self, filled: Filled) -> Block:
        unfilled, z = self._unfilled
        return replace(unfilled.outcomes, z=self._with_own(z, self.models.analysis.block(filled, self.site)))

    def _with_baseline(self, filled: Filled, parameters: Floats) -> Filled:
        """Cox's baseline hazard is this site's own, and follows its rows as they are filled now."""
        if filled.outcomes.times is None:
            return filled
        baseline = np.asarray(self.models.likelihood.baseline(self._analysis_with(filled), parameters))
        return replace(filled, baseline=baseline[self._incomplete])

    @cached_property
    def _predictors(self) -> Floats:
        return self._unfilled[0].predictors(self.site)

    def at_the_start(self) -> Completed:
        """Return the complete rows, by their secret weights."""
        unfilled, z = self._unfilled
        weights = starting_weights(self.rows, self.label)[self.rows.train]
        outcomes = unfilled.outcomes
        weighed = outcomes.weigh(weights)
        counts = outcomes.blurred(weights)
        return Completed(
            replace(outcomes, z=z, row_weights=weighed),
            Block(self._predictors, outcomes.y, weighed if self.models.recipe.has_sampling_weights else counts),
            unfilled.values,
            float(counts.sum()),
        )

    def after(self, draws: Floats, chain: int, with_fresh_blur: bool) -> Completed:
        unfilled = self._unfilled[0]
        filled = self._filled(draws, chain)
        analysis = self._analysis_with(filled)
        if with_fresh_blur:
            weights = weights_near_one(self.rows, self.seed_of(draws, chain, "cycle"))[self.rows.train]
            analysis = replace(analysis, row_weights=analysis.weigh(weights), blur=analysis.blurred(weights))
        predictors = self._with_own(self._predictors, filled.predictors(self.site))
        return Completed(
            analysis,
            Block(
                predictors,
                analysis.y,
                analysis.row_weights if self.models.recipe.has_sampling_weights else analysis.blur,
            ),
            {name: self._with_own(unfilled.values[name], filled.values[name]) for name in self.models.recipe.drawn},
            float(analysis.counts.sum()),
        )

    def completed_rows(self, draws: Floats, chain: int) -> Rows:
        rows = self.rows
        filled = self._filled(draws, chain)
        columns = dict(rows.columns)
        for name in (*self.models.recipe.drawn, *self.models.recipe.passive):
            gaps = self._gaps_of(name)
            where = rows.train[self._incomplete[gaps]]
            if name in rows.selection.categorical:
                own = columns[name].categories
                drawn = filled.take(gaps).coded(name)
                codes = own.codes.copy()
                codes[where] = np.where(drawn.codes < 0, -1, len(own.labels) + drawn.codes)
                columns[name] = replace(category_of(name, Coded(codes, [*own.labels, *drawn.labels])), cased=own.cased)
            else:
                numbers = columns[name].numbers.copy()
                numbers[where] = filled.take(gaps).numbers(name)
                columns[name] = Column(name, numbers)
        return replace(rows, columns=columns)
