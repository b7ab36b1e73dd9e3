"""The rows of a description. A small cell is suppressed, and does not refuse the study."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from silofit_client.rules.inputs import Limits, Name, People
from silofit_client.rules.leverage import dominated
from silofit_client.rules.size import Group, IfSmall, exceptions
from silofit_client.rules.suppression import Agreement, Suppression
from silofit_client.uses.use import Summed, Use, UsedRows, levels_in
from silofit_common.arrays import Flags, Floats
from silofit_common.results.description import OTHER
from silofit_common.statistics.description import Describing

ALL_ROWS = ""  # in the place of a group


class TableUse(Use):
    kind = "table"
    title = "a description"
    turn = 2
    if_unnamed = IfSmall.NOTHING  # it is counted among the other levels

    def _part(self, variable: str | None, group: str | None, level: str = "") -> Name:
        """Name a part of the table. With no variable it is a group's size, and with no group it is every group's."""
        grouping = () if group == ALL_ROWS else self.level_name(str(self.selection.by), group or "")
        counted = self.level_name(variable, level) if variable else ("", "")
        return "described", self.rows_name, *counted, *grouping

    def _figures(self, number: str, group: str) -> Name:
        """Name a number's figures. One group's follow from the others' and the total's, so the groups share a name."""
        return self._part(number, ALL_ROWS if group == ALL_ROWS else None)

    @property
    def _numbers(self) -> list[str]:
        return [name for name in self.selection.features if name not in self.selection.categorical]

    def _groups_in(self, used: UsedRows) -> list[tuple[str, Flags]]:
        """Return the table's groups. Those whose group is missing make one too."""
        if self.selection.by is None:
            return []
        column = used.rows.columns[self.selection.by]
        ungrouped = used.mask & column.is_missing
        return [*levels_in(column, used.mask), *([(OTHER, ungrouped)] if ungrouped.any() else [])]

    def groups(self, used: UsedRows, limits: Limits) -> Iterator[Group]:
        columns = used.rows.columns
        few = max(limits.min_level_rows, limits.min_blurred)
        for name in self.selection.categorical:
            yield from self.level_groups(name, columns[name], used, Group((), used.mask, few, IfSmall.NOTHING))
        for group, in_group in [*self._groups_in(used), (ALL_ROWS, used.mask)]:
            size = self._part(None, group)
            yield Group(size, in_group, few, IfSmall.SUPPRESS, hides=size, is_whole=group == ALL_ROWS)
            if group != ALL_ROWS:
                yield Group((*size, "beside the others"), in_group, few, IfSmall.SUPPRESS, hides=self._part(None, None))
            for name in set(self.selection.categorical) - {self.selection.by}:
                for label, members in levels_in(columns[name], in_group):
                    cell = self._part(name, group, label)
                    yield Group(cell, members, few, IfSmall.SUPPRESS, hides=cell)
            for name in self._numbers:
                cell, hides = self._part(name, group), self._figures(name, group)
                present = in_group & ~columns[name].is_missing
                yield Group(cell, present, max(limits.min_rows, few), IfSmall.SUPPRESS, hides=hides)
                for value, others, matters in exceptions(
                    People(used.rows.person, present, columns[name].numbers), limits
                ):
                    if_small = IfSmall.SUPPRESS if matters else IfSmall.NOTHING
                    yield Group((*cell, f"other than {value!r}"), others, few, if_small, hides=hides)

    def vectors(self, used: UsedRows, agreement: Agreement) -> Iterator[Summed]:
        """Yield each variable by itself, in each group that is not suppressed. A number is summed with its square."""
        selection = self.selection
        one = self.constant(used)
        groups = [self.level_vector(used, str(selection.by), *each) for each in self._groups_in(used)]
        weights = used.rows.row_weights
        for name in selection.features:
            is_number = name not in selection.categorical
            figures = name if is_number else None
            if agreement.suppresses(self._part(figures, ALL_ROWS)):
                continue
            by_group = name != selection.by and not agreement.suppresses(self._part(figures, None))
            vectors = [one, *groups] if by_group else [one]
            if is_number:
                column = used.rows.columns[name]
                present = one.of(f"(has a value) {self.name_of(name)}", ~column.is_missing, name)
                values = one.of(self.name_of(name), column.numbers, name)
                vectors = [group.times(each) for group in vectors for each in (present, values)]
            if weights is not None:
                by_weights = one.of(self.name_of(str(selection.row_weights)), weights, str(selection.row_weights))
                vectors += [each.times(by_weights) for each in vectors]
            yield Summed([name], vectors)

    def suppressed_when_alone(self, parts: Callable[[], Iterable[UsedRows]]) -> Iterator[Name]:
        def cells() -> Iterator[tuple[Name, People]]:
            for used in parts():
                for group, members in [*self._groups_in(used), (ALL_ROWS, used.mask)]:
                    for name in self._numbers:
                        column = used.rows.columns[name]
                        if (present := members & ~column.is_missing).any():
                            yield (name, group), People.with_values(used.rows.person, column.numbers, present)

        return (self._figures(*cell) for cell in dominated(cells))

    def hidden_cells(self, request: Describing, tables: dict[str, Floats], suppression: Suppression) -> Flags:
        """Return which counts to hide: those that the screening found too small, and the cells that give them back.

        `tables` has each variable's counts by group, and last the groups' sizes.
        """
        agreement = suppression.agreement
        groups = [*request.groups, ALL_ROWS]

        def suppressed(variable: str | None, level: str = "") -> Flags:
            return np.array([[agreement.suppresses(self._part(variable, group, level))] for group in groups])

        def with_complements(table: Floats, small: Flags, levels: Sequence[str]) -> Flags:
            is_other = np.zeros(table.shape, bool)
            is_other[len(request.groups) - 1] = bool(request.groups)
            is_other[:, len(levels) - 1] |= bool(levels)
            return suppression.with_complements(table, small, is_other)

        *of_variables, (_, sizes) = tables.items()
        small = with_complements(sizes, suppressed(None), ())
        marks = []
        for name, table in of_variables:
            if levels := request.levels(name):
                first = np.hstack([*(suppressed(name, level) for level in levels), small])
                marks.append(with_complements(table, first, levels))
            else:
                hidden = np.array([[agreement.suppresses(self._figures(name, group))] for group in groups])
                marks.append(hidden | hidden[-1])
        return np.hstack([*marks, small])
