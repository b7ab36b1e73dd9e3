"""Missing cells, drawn by chained equations. The draws are seeded from the rows, so the server cannot repeat them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from silofit_client.rows.derived import category_of
from silofit_client.rows.matrix import Design
from silofit_client.rows.selected import Rows
from silofit_client.tables.column import Column
from silofit_common.arrays import Flags, Floats
from silofit_common.design.block import Block, gram_with
from silofit_common.design.plan import Draw, Imputed
from silofit_common.formula.values import Coded
from silofit_common.limits import SMALLEST_MAGNITUDE
from silofit_common.seeds import generator
from silofit_common.statistics.imputation import columns_of


@dataclass
class Chains:
    """The chains of one plan, each at the last draws that were asked for."""

    design: Design
    _states: dict[int, tuple[list[bytes], dict[str, Floats]]] = field(default_factory=dict)

    @cached_property
    def gaps(self) -> dict[str, Flags]:
        rows = self.design.rows
        return {name: rows.columns[name].is_missing[rows.train] for name in rows.selection.features}

    @cached_property
    def incomplete(self) -> Flags:
        return np.asarray(np.any([np.zeros(len(self.design), bool), *self.gaps.values()], axis=0))

    def _predictors(self, block: Block) -> tuple[Floats, Floats]:
        """And the rows' weights in the fit. Without those, the rows that it leans on would get too weak a relation."""
        plan = self.design.plan
        y = block.y
        row_weights = block.weigh(np.ones(len(block)))
        if plan.predicts_by == "log":
            y = np.log(np.maximum(y + plan.target_centre, SMALLEST_MAGNITUDE))
        elif plan.predicts_by == "count":  # a Poisson fit weighs a row by its mean, for which its count stands in
            counts = np.maximum(y + plan.target_centre, 0.0)
            y = np.log(counts + 0.5)
            row_weights = row_weights * (counts + 1)
        return np.column_stack([block.z, y, *([] if block.offset is None else [block.offset])]), row_weights

    @cached_property
    def _complete(self) -> tuple[Floats, Floats]:
        blocks = map(self._predictors, self.design.blocks(~self.incomplete, hold=False))
        grams, row_weights = zip(*((gram_with(matrix, each), each) for matrix, each in blocks), strict=True)
        return np.sum(grams, axis=0), np.concatenate(row_weights)

    @cached_property
    def _start(self) -> tuple[Floats, Floats]:
        matrices, row_weights = zip(
            *map(self._predictors, self.design.blocks(self.incomplete, hold=False)), strict=True
        )
        return np.vstack(matrices), np.concatenate(row_weights)

    def _observed(self, feature: str) -> Flags:
        return ~self.gaps[feature][self.incomplete]

    def row_weights(self, feature: str) -> Floats:
        """Of the rows that have the feature."""
        return np.concatenate([self._complete[1], self._start[1][self._observed(feature)]])

    def gram(self, feature: str, draws: Sequence[Draw], chain: int) -> Floats:
        """Over those rows, in one chain."""
        observed = self._observed(feature)
        return self._complete[0] + gram_with(self.filled(draws, chain, chain)[observed], self._start[1][observed])

    def filled(self, draws: Sequence[Draw], chain: int, place: int) -> Floats:
        """The predictors of the incomplete rows. `place` is that of this chain in each draw."""
        plan = self.design.plan
        rows = self.design.rows
        matrix = self._start[0].copy()
        marks = [
            each.feature.encode() + each.coefficients[place].tobytes() + each.sd[place].tobytes() for each in draws
        ]
        done, values = self._states.get(chain, ([], {}))
        if done != marks[: len(done)]:
            done = []
            values = {}

        def cells_of(feature: str) -> Any:
            return np.ix_(self.gaps[feature][self.incomplete], np.array(columns_of(plan, feature)))

        for feature, each in values.items():
            matrix[cells_of(feature)] = each
        for step, draw in list(enumerate(draws))[len(done) :]:
            random = generator(plan.selection.seed, "impute", rows.secret_label, chain, step)
            scores = matrix[self.gaps[draw.feature][self.incomplete]] @ draw.coefficients[place].T
            if scores.shape[1] == 1:
                drawn = random.normal(scores, draw.sd[place])
            else:  # the first class is the reference level, or 0
                terms = np.array(columns_of(plan, draw.feature)) - plan.intercepts
                drawn = (
                    np.eye(scores.shape[1])[random.gumbel(scores).argmax(axis=1), 1:] - plan.centre[terms]
                ) / plan.scale[terms]
            matrix[cells_of(draw.feature)] = values[draw.feature] = drawn
        self._states[chain] = marks, values
        return matrix

    def completed(self, imputed: Imputed) -> Rows:
        plan = self.design.plan
        rows = self.design.rows
        matrix = self.filled(imputed.draws, imputed.chain, 0)
        columns = dict(rows.columns)
        for name in dict.fromkeys(draw.feature for draw in imputed.draws):
            places = np.array(columns_of(plan, name))
            where = rows.train[self.gaps[name]]
            terms = places - plan.intercepts
            values = matrix[np.ix_(self.gaps[name][self.incomplete], places)] * plan.scale[terms] + plan.centre[terms]
            if name not in plan.levels:
                numbers = columns[name].numbers.copy()
                numbers[where] = values[:, 0]
                columns[name] = Column(name, numbers)
                continue
            others = [str(plan.terms[index].reads[0][1]) for index in terms]
            own = columns[name].categories
            reference = next(level for level in plan.levels[name] if level not in others)
            codes = own.codes.copy()
            codes[where] = len(own.labels) + np.rint(values @ np.arange(1, len(others) + 1)).astype(int)
            columns[name] = replace(category_of(name, Coded(codes, [*own.labels, reference, *others])), cased=own.cased)
        return replace(rows, columns=columns)
