"""Uses that add to another: its folds, its held-out rows, its splines, and its figures for this site alone."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Literal

import numpy as np

from silofit_client.rows.cells import RowCells
from silofit_client.rules.inputs import Limits
from silofit_client.rules.leverage import Mixture
from silofit_client.rules.size import Group, small_group, whole_group
from silofit_client.rules.suppression import Agreement
from silofit_client.uses.model import ModelUse
from silofit_client.uses.use import Summed, Use, UsedRows, Vector, levels_in, use_of
from silofit_common.arrays import Flags
from silofit_common.design.terms import SentTerm

# What is seen for this site alone: the mean of each column, or all that is otherwise only pooled.
Shown = Literal["means", "all"]


class Addition(Use):
    @cached_property
    def whole(self) -> Use:
        return use_of(self.selection)

    def groups(self, used: UsedRows, limits: Limits) -> Iterator[Group]:
        return iter(())

    def advice(self, mixture: Mixture) -> str | None:
        return self.whole.advice(mixture)

    def _summed_with(self, used: UsedRows, terms: list[Vector]) -> Iterator[Summed]:
        assert isinstance(self.whole, ModelUse)
        return self.whole.summed_with(used, terms)


class FoldUse(Addition):
    """The same sums over each fold of a cross-validation."""

    kind = "folds"
    folds: int

    @property
    def fold_count(self) -> int:
        return self.folds

    def _each(self, used: UsedRows) -> dict[str, Flags]:
        train = used.rows.train
        return {f"fold {fold} of {self.folds}": used.flags(train[used.fold_of == fold]) for fold in range(self.folds)}

    def groups(self, used: UsedRows, limits: Limits) -> Iterator[Group]:
        terms = self.whole.term_count(used)
        for name, members in self._each(used).items():
            known_as = self.rows_name, name
            yield whole_group(known_as, members, limits, terms, " in a cross-validation fold", "Use fewer folds")
            what = "a cross-validation fold has too few events, or too few people without one. Use fewer folds"
            for side, has in used.sides.items():
                yield small_group((*known_as, side), members & has, limits, what)

    def vectors(self, used: UsedRows, agreement: Agreement) -> Iterator[Summed]:
        folds = {f"{self.rows_name} {name}": members for name, members in self._each(used).items()}
        for columns, vectors in self.whole.vectors(used, agreement):
            in_folds = (replace(each, rows_name=name, mask=mask) for name, mask in folds.items() for each in vectors)
            yield Summed(columns, list(in_folds))


class HeldOutUse(Addition):
    """The totals of the outcome over the held-out rows. With the training rows' they make those of all the rows."""

    kind = "held out"
    is_seen_alone = True

    @property
    def judged_alone(self) -> Use:
        return self

    def vectors(self, used: UsedRows, agreement: Agreement) -> Iterator[Summed]:
        one = Vector(f"{self.rows_name} held out", used.flags(used.rows.test))
        target = str(self.selection.target)
        outcome = one.of(self.name_of(target), used.rows.target(np.arange(len(used.mask))), target)
        yield Summed(self.selection.sources_of(target), [one, outcome])


class ShapeUse(Addition):
    """The terms of splines and polynomials, which are not known until the survey has placed their knots."""

    kind = "shapes"
    terms: tuple[SentTerm, ...]

    def vectors(self, used: UsedRows, agreement: Agreement) -> Iterator[Summed]:
        cells = RowCells(used.rows.columns, np.arange(len(used.mask)))
        one = self.whole.constant(used)
        terms = [one.of(term.model_dump_json(), term.values(cells), *dict(term.reads)) for term in self.terms]
        return self._summed_with(used, terms)

    def advice(self, mixture: Mixture) -> str | None:
        if advice := super().advice(mixture):
            return advice
        return (
            f"leverage: a piece of the curve of {mixture.columns} rests on one person. Use fewer knots, or move them "
            "inward. For a polynomial, use a lower degree"
        )


class SiteAloneUse(Addition):
    """Figures for this site alone: its means, as site effects show them, or its own table or fit."""

    kind = "site alone"
    is_seen_alone = True
    shows: Shown
    horizon: float | None = None  # the time, if the figures are of the risk by then

    @property
    def adds_groups_alone(self) -> bool:
        return self.horizon is not None

    def groups(self, used: UsedRows, limits: Limits) -> Iterator[Group]:
        """Yield those who left before the horizon in each way, and those who did not leave."""
        rows = used.rows
        if self.horizon is None or (times := rows.times(rows.train)) is None:
            return
        target = str(self.selection.target)
        what = "too few people at this site have an event before --at, are censored before it, or last until then"
        known_as = self.rows_name, "alone", repr(self.horizon)
        yield small_group((*known_as, "last"), rows.train[times.stop > self.horizon], limits, what)
        for side, has_left in (("before", times.stop < self.horizon), ("by", times.stop <= self.horizon)):
            for label, members in levels_in(rows.categories[target], used.flags(rows.train[has_left])):
                yield small_group((*known_as, side, *self.level_name(target, label)), members, limits, what)

    @property
    def shows_all_alone(self) -> bool:
        return self.shows == "all"

    def vectors(self, used: UsedRows, agreement: Agreement) -> Iterator[Summed]:
        if self.shows == "means":
            return self._summed_with(used, [self.constant(used)])
        return self.whole.vectors(used, agreement)
