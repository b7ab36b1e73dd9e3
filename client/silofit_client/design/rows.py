"""The rows and columns that a job uses."""

import hmac
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from silofit_client.design.cells import RowCells, in_blocks, unknown_levels
from silofit_client.design.derived import TableInputs, column_of, lacks_value, meeting
from silofit_client.design.usable import cell_fault, present, refuse_ids, usable_column
from silofit_client.tables.column import Column
from silofit_client.tables.table import Table
from silofit_common.arrays import Flags, Floats, Ints
from silofit_common.design.plan import Selection
from silofit_common.formula.values import coded_of
from silofit_common.names import level_key, listing
from silofit_common.protocol.request import FaultError
from silofit_common.results.model import OFFSET
from silofit_common.seeds import generator

ROWS_AT_ONCE = 2**20


@dataclass(frozen=True, kw_only=True)
class Rows:
    selection: Selection
    columns: dict[str, Column]  # the features and the target, under the job's names
    train: Ints
    test: Ints
    dropped: int
    missing: dict[str, int]
    shuffle_label: str
    inputs: TableInputs
    undefined: dict[str, int]
    excluded: int  # by the filter
    usable_excluded: int  # those of them that the job would otherwise use
    weights: Floats | None
    offsets: Floats | None
    digest_key: bytes = b""

    @property
    def places(self) -> Ints:
        """Each row's number in the file."""
        return self.inputs.table.places

    @cached_property
    def sources(self) -> dict[str, Column]:
        """The table's own columns behind all this."""
        names, derived = self.selection.sources, self.selection.trees
        return {
            name: self.columns[name] if name in self.columns and name not in derived else self.inputs.table[name]
            for name in names
            if name != self.selection.id_column
        }

    @cached_property
    def clusters(self) -> Ints:
        return self.inputs.table[str(self.selection.cluster)].categories.codes

    @cached_property
    def levels(self) -> dict[str, tuple[str, ...]]:
        """Of each category, and of a target that is yes or no in words."""
        selection = self.selection
        found = {name: tuple(self.level_counts(name, self.train)) for name in selection.categorical}
        if (tree := selection.trees.get(selection.target or "")) and tree.op == "event":
            coded = coded_of(tree.args[0], self.inputs)
            spellings = {level_key(coded.labels[c]): coded.labels[c] for c in np.unique(coded.codes[self.train])}
            if len(spellings) > 2:
                cure = f'Name the event, as in I({selection.target} == "yes") ~ ..., or merge levels with --recode'
                raise FaultError("input", f"the outcome '{selection.target}' has more than two levels. {cure}")
            found[str(selection.target)] = tuple(spellings.values())
        return found

    def target(self, rows: Ints) -> Floats:
        name = self.selection.target
        return np.zeros(len(rows)) if name is None else self.columns[name].numbers[rows]

    def cells(self) -> Iterator[RowCells]:
        """The training rows, for work on one term at a time."""
        return in_blocks(self.columns, self.train, ROWS_AT_ONCE)

    def with_known_levels(self, levels: Mapping[str, Sequence[str]], chosen: Ints) -> Ints:
        for name, known in levels.items():
            chosen = chosen[~unknown_levels(self.columns[name], known)[chosen]]
        return chosen

    def remarks(self) -> Iterator[str]:
        """On how these columns were read. They stay at the site."""
        for name, column in self.sources.items():
            yield from (f"column '{name}': {remark}." for remark in column.remarks)
            if (
                name in self.selection.categorical
                and name not in self.selection.trees
                and (merged := column.categories.merged)
            ):
                spellings = listing(f"'{text}' ({count:,})" for text, count in merged.items())
                yield f"column '{name}': the spellings {spellings} merge with others that differ in letter case."

    def level_counts(self, name: str, rows: Ints) -> dict[str, int]:
        categories = self.columns[name].categories
        counts = np.bincount(categories.codes[rows] + 1, minlength=len(categories.labels) + 1)[1:]
        return {label: count for label, count in zip(categories.labels, counts.tolist(), strict=True) if count}

    def fold_of(self, folds: int) -> Ints:
        """The fold of each training row."""
        return generator(self.selection.seed, "folds", self.shuffle_label).permutation(len(self.train)) % folds

    @cached_property
    def digest(self) -> str:
        """A fingerprint by which the server notices changed data. The key keeps it from testing guesses."""
        return self._hashed(self.digest_key)[:16]

    @cached_property
    def secret_label(self) -> str:
        """Seeds what must be the same in every run, but unknown to anybody without the rows."""
        return self._hashed(b"never sent")

    def _hashed(self, secret: bytes) -> str:
        digest = hmac.new(secret, np.concatenate([self.train, self.test]).tobytes(), "sha256")
        for name, column in self.sources.items():
            if name in self.selection.categorical or column.is_word.any():
                digest.update(json.dumps([level_key(label) for label in column.categories.labels]).encode())
                digest.update(column.categories.codes.data)
            else:
                digest.update(np.ascontiguousarray(column.numbers).data)
        return digest.hexdigest()


def select_rows(
    table: Table, selection: Selection, site: str, matched: Ints | None = None, fewest_imputed: int = 0
) -> Rows:
    """The table has been cleaned for this selection."""
    inputs, names = TableInputs(table), [*selection.features, *([selection.target] if selection.target else [])]
    columns = {name: column_of(inputs, selection, name) for name in names}
    for name in selection.categorical:
        if name in columns:
            refuse_ids(table, columns[name])
    extras = {name: column_of(inputs, selection, name) for name in selection.trees.keys() & {OFFSET}}
    weights = usable_column(table, selection.weights, categorical=False) if selection.weights else None
    labels = {name: present(table, name) for name in (selection.id_column, selection.cluster) if name}
    wanted = meeting(inputs, selection.where)
    complete, missing, undefined = _complete(inputs, selection, columns | extras, labels, weights, wanted)
    if selection.imputes:
        _drop_rare_gaps(columns, complete, wanted, missing, fewest_imputed)
    usable = complete & wanted
    _check_values(table, selection, columns, weights, usable)
    kept = np.flatnonzero(usable) if matched is None else matched[usable[matched]]
    label = site if matched is None else ""  # parties must deal their matched rows alike
    held_out = np.zeros(len(kept), bool)
    if count := int(selection.test_fraction * len(kept) + 1e-9):
        held_out[generator(selection.seed, "test", label).permutation(len(kept))[:count]] = True
    return Rows(
        selection=selection,
        columns=columns,
        inputs=inputs,
        train=kept[held_out == selection.held_out],
        test=kept[held_out != selection.held_out],
        dropped=int((wanted & ~complete).sum()),
        missing=missing,
        undefined=undefined,
        excluded=int((~wanted).sum()),
        usable_excluded=int((complete & ~wanted).sum()),
        weights=weights.numbers if weights else None,
        offsets=extras[OFFSET].numbers if extras else None,
        shuffle_label=label,
    )


def _complete(
    inputs: TableInputs,
    selection: Selection,
    values: dict[str, Column],
    labels: dict[str, Column],
    weights: Column | None,
    wanted: Flags,
) -> tuple[Flags, dict[str, int], dict[str, int]]:
    """The complete rows. And of those that are wanted, how many lack each column, and each expression's value."""
    gaps, undefined, fills = dict[str, Flags](), dict[str, Flags](), selection.missing == "mean"
    own = [
        (n, selection.trees.get(n), c.is_missing, not fills or n in (selection.target, OFFSET))
        for n, c in values.items()
    ]
    others = [(name, tree, lacks_value(inputs, tree), True) for name, tree in selection.needed]
    for name, tree, lacks, needed in (*own, *others):
        if tree is None:
            gaps |= {name: lacks} if needed else {}
            continue
        undefined[name] = lacks
        for source in tree.columns:
            undefined[name] = undefined[name] & ~inputs.table[source].is_missing
            if needed:
                gaps[source] = gaps.get(source, False) | (inputs.table[source].is_missing & lacks)
    gaps |= {name: column.is_missing for name, column in labels.items()}
    if weights:
        gaps[str(selection.weights)], undefined["a weight of 0"] = weights.is_missing, weights.numbers == 0
    complete = np.ones(len(inputs), bool)
    for each in (*gaps.values(), *undefined.values()):
        complete &= ~each
    missing, lacking = (
        {name: count for name, each in kind.items() if (count := int(np.count_nonzero(each & wanted)))}
        for kind in (gaps, undefined)
    )
    return complete, missing, lacking


def _drop_rare_gaps(
    columns: dict[str, Column], complete: Flags, wanted: Flags, missing: dict[str, int], least: int
) -> None:
    """Two imputations differ only in the imputed rows. So where a column has few of them, they are dropped instead."""
    while rare := {n: gaps for n, c in columns.items() if 0 < (gaps := c.is_missing & complete & wanted).sum() < least}:
        for name, gaps in rare.items():
            complete &= ~gaps
            missing[name] = missing.get(name, 0) + int(gaps.sum())


def _check_values(
    table: Table, selection: Selection, columns: dict[str, Column], weights: Column | None, usable: Flags
) -> None:
    if weights and (wrong := usable & (weights.numbers < 0)).any():
        raise cell_fault(table, weights, wrong, "a negative weight", "Mend it, or declare it missing with --na")
    if not selection.target or selection.domain == "any":
        return
    y, name = columns[selection.target].numbers, selection.target
    wrong, trouble, cure = {
        "share": ((y < 0) | (y > 1), "a value outside 0 to 1", f"Name the event, as in I({name} == 2) ~ ..."),
        "count": (y < 0, "a negative count", "Mend it, or declare it missing with --na"),
        "positive": (y <= 0, "a value that is not positive", "Leave such rows out with --where, or use another family"),
    }[selection.domain]
    if (wrong := wrong & usable).any():
        fault = cell_fault(table, columns[name], wrong, trouble, cure)
        raise FaultError("input", f"{fault.fault.text}, which the family cannot have. {cure}", fault.local)
