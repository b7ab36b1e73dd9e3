"""Missing cells, drawn by chained equations. The draws are seeded from the rows, so the server cannot repeat them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from silofit_client.design.derived import category_of
from silofit_client.design.matrix import Design
from silofit_client.design.rows import Rows
from silofit_client.tables.column import Column
from silofit_common.arrays import Flags, Floats
from silofit_common.design.plan import Draw, Imputed
from silofit_common.formula.values import Coded
from silofit_common.protocol.imputation import columns_of
from silofit_common.seeds import generator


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

    def _predictors(self, keep: Flags) -> Iterator[Floats]:
        for block in self.design.blocks(keep, hold=False):
            yield np.column_stack([block.z, block.y, *([] if block.offset is None else [block.offset])])

    @cached_property
    def complete_gram(self) -> Floats:
        return np.asarray(sum(each.T @ each for each in self._predictors(~self.incomplete)))

    @cached_property
    def _start(self) -> Floats:
        return np.vstack(list(self._predictors(self.incomplete)))

    def filled(self, draws: Sequence[Draw], chain: int, place: int) -> Floats:
        """The predictors of the incomplete rows. `place` is that of this chain in each draw."""
        plan, rows, matrix = self.design.plan, self.design.rows, self._start.copy()
        marks = [each.feature.encode() + each.weights[place].tobytes() + each.sd[place].tobytes() for each in draws]
        done, values = self._states.get(chain, ([], {}))
        if done != marks[: len(done)]:
            done, values = [], {}

        def cells_of(feature: str) -> Any:
            return np.ix_(self.gaps[feature][self.incomplete], np.array(columns_of(plan, feature)))

        for feature, each in values.items():
            matrix[cells_of(feature)] = each
        for step, draw in list(enumerate(draws))[len(done) :]:
            random = generator(plan.selection.seed, "impute", rows.secret_label, chain, step)
            scores = matrix[self.gaps[draw.feature][self.incomplete]] @ draw.weights[place].T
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
        plan, rows, matrix = self.design.plan, self.design.rows, self.filled(imputed.draws, imputed.chain, 0)
        columns = dict(rows.columns)
        for name in dict.fromkeys(draw.feature for draw in imputed.draws):
            places, where = np.array(columns_of(plan, name)), rows.train[self.gaps[name]]
            terms = places - plan.intercepts
            values = matrix[np.ix_(self.gaps[name][self.incomplete], places)] * plan.scale[terms] + plan.centre[terms]
            if name not in plan.levels:
                numbers = columns[name].numbers.copy()
                numbers[where] = values[:, 0]
                columns[name] = Column(name, numbers)
                continue
            others, own = [str(plan.terms[index].reads[0][1]) for index in terms], columns[name].categories
            reference = next(level for level in plan.levels[name] if level not in others)
            codes = own.codes.copy()
            codes[where] = len(own.labels) + np.rint(values @ np.arange(1, len(others) + 1)).astype(int)
            columns[name] = replace(category_of(name, Coded(codes, [*own.labels, reference, *others])), cased=own.cased)
        return replace(rows, columns=columns)
