"""The rows and columns that a job uses."""

import hashlib
import hmac
import json
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from silofit_client.rows.cells import RowCells, in_blocks, unknown_levels
from silofit_client.rows.clusters import rows_beyond_a_common_size
from silofit_client.rows.derived import TableInputs, category_of, column_of, lacks_value, meeting
from silofit_client.rows.doubtful import refuse_doubtful_cells
from silofit_client.rows.usable import cell_fault, present, refuse_ids, usable_column
from silofit_client.rules.inputs import Identity
from silofit_client.tables.column import Column
from silofit_client.tables.table import Table
from silofit_common.arrays import Flags, Floats, Ints
from silofit_common.design.block import Times
from silofit_common.design.selection import LATE_ROWS, OFFSET, Selection
from silofit_common.errors import InputError
from silofit_common.formula.propensity import at_site
from silofit_common.formula.tree import OF_LEVELS
from silofit_common.formula.values import coded_of
from silofit_common.names import level_key, listing
from silofit_common.seeds import generator
from silofit_common.statistics.request import FaultError

ROWS_AT_ONCE = 2**15  # of one column, which then stays in the processor's cache
MOST_REMEMBERED = 1000  # of the people who are left out for one cause


UNSTATED = Identity()


@dataclass(frozen=True, kw_only=True)
class Large:
    """Rows that are not in memory."""

    part: Callable[[int], "Rows"]
    part_count: int
    counts: tuple[int, int]
    held_out: Flags | None  # for each usable row in the table's order, if any is held out
    digest: bytes
    gaps: dict[str, int]
    outcome_levels: list[str]

    def parts(self, random: np.random.Generator | None = None) -> Iterator["Rows"]:
        """Yield each part. With `random`, they come in a shuffled order."""
        return map(self.part, random.permutation(self.part_count).tolist() if random else range(self.part_count))


@dataclass(frozen=True, kw_only=True)
class Rows:
    """If they are `large`, the columns here hold only a sample, and sums and guards must go through `parts`."""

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
    # Some of the people behind each of those counts, by its step in the flow table, where a person may have many rows
    left_out: dict[str, Ints]
    row_weights: Floats | None
    offsets: Floats | None
    identity: Identity
    person: Ints | None  # a number for whose each row is, or None if every row is taken to be another person
    blur: Floats | None = None  # each row's secret weight, if the sums are blurred
    digest_key: bytes = b""
    large: Large | None = None
    raw: Floats = field(default_factory=lambda: np.zeros((0, 0)))  # of a part: its values, as the spool holds them

    @property
    def counts(self) -> tuple[int, int]:
        """Of the training rows, and of the held-out ones."""
        return self.large.counts if self.large else (len(self.train), len(self.test))

    @property
    def gaps(self) -> dict[str, int]:
        """The missing cells of the training rows."""
        own = (
            self.large.gaps
            if self.large
            else {name: int(c.is_missing[self.train].sum()) for name, c in self.columns.items() if c.is_missing.any()}
        )
        return {name: count for name, count in own.items() if count}

    @property
    def flow(self) -> dict[str, tuple[int, int]]:
        """The rows and the people that are left out or filled in, by cause. Many people are counted as fewer."""
        counts = {"excluded": self.excluded, "dropped": self.dropped}
        for cause, own in (("missing", self.missing), ("undefined", self.undefined), ("filled", self.gaps)):
            counts |= {f"{cause} {name}": count for name, count in own.items()}
        return {step: (rows, len(self.left_out.get(step, range(rows)))) for step, rows in counts.items()}

    def parts(self) -> Iterator["Rows"]:
        return self.large.parts() if self.large else iter([self])

    @property
    def counts_as(self) -> Floats:
        """What each row of the table adds to a count."""
        return np.ones(len(self.places)) if self.blur is None else self.blur

    def reweighted(self, factors: Callable[["Rows"], Floats]) -> "Rows":
        """Return the rows with each part's blur multiplied by its factors."""

        def of_part(part: Rows) -> Rows:
            return replace(part, blur=part.counts_as * factors(part))

        if (large := self.large) is None:
            return of_part(self)
        return replace(of_part(self), large=replace(large, part=lambda index: of_part(large.part(index))))

    @cached_property
    def membership(self) -> str:
        """A fingerprint of which rows of the file are the training rows."""
        digest = hashlib.sha256()
        for part in self.parts():
            digest.update(part.places[part.train].astype(np.int64).data)
        return digest.hexdigest()

    @property
    def places(self) -> Ints:
        """Each row's number in the file."""
        return self.inputs.table.places

    @cached_property
    def sources(self) -> dict[str, Column]:
        """The table's own columns behind all this."""
        names = self.selection.sources
        derived = self.selection.trees
        if self.large:
            return self.columns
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
        """Of each category, and of an outcome that has levels."""
        selection = self.selection
        found = {name: tuple(self.level_counts(name, self.train)) for name in selection.categorical}
        if (tree := selection.trees.get(selection.target or "")) and tree.op in OF_LEVELS:
            spellings = {level_key(each): each for each in self.outcome_levels}
            if tree.op == "event" and len(spellings) > 2:
                cure = f'Name the event, as in I({selection.target} == "yes") ~ ..., or merge levels with --recode'
                raise FaultError("input", f"the outcome '{selection.target}' has more than two levels. {cure}")
            found[str(selection.target)] = tuple(spellings.values())
        return found

    @property
    def outcome_levels(self) -> list[str]:
        """Those that the training rows have, if the outcome has levels."""
        tree = self.selection.trees.get(self.selection.target or "")
        if self.large or not (tree and tree.op in OF_LEVELS):
            return self.large.outcome_levels if self.large else []
        coded = coded_of(tree.args[0], self.inputs)
        return [coded.labels[code] for code in np.unique(coded.codes[self.train])]

    @cached_property
    def categories(self) -> dict[str, Column]:
        """The features that are categories, and an outcome that has levels."""
        selection = self.selection
        found = {name: self.columns[name] for name in selection.categorical}
        if (tree := selection.trees.get(selection.target or "")) and tree.op in OF_LEVELS:
            found[str(selection.target)] = category_of(str(selection.target), coded_of(tree.args[0], self.inputs))
        return found

    def person_of(self, rows: Ints) -> Ints | None:
        return None if self.person is None else self.person[rows]

    def blur_of(self, rows: Ints) -> Floats | None:
        return None if self.blur is None else self.blur[rows]

    def target(self, rows: Ints) -> Floats:
        outcome = self.selection.outcome
        return np.zeros(len(rows)) if outcome is None else outcome.response(RowCells(self.columns, rows))

    def times(self, rows: Ints) -> Times | None:
        outcome = self.selection.outcome
        if outcome is None or not outcome.is_timed:
            return None

        def codes_of(name: str) -> tuple[Ints, int]:
            categories = self.columns[name].categories
            return categories.codes[rows], len(categories.labels)

        return outcome.times(RowCells(self.columns, rows), codes_of)

    def cells(self) -> Iterator[RowCells]:
        """Yield the training rows, for work on one term at a time."""
        return (cells for part in self.parts() for cells in in_blocks(part.columns, part.train, ROWS_AT_ONCE))

    def blurred_cells(self) -> Iterator[tuple[RowCells, Floats | None]]:
        """Yield the same, each with its secret weights if it has any."""
        for part in self.parts():
            for cells in in_blocks(part.columns, part.train, ROWS_AT_ONCE):
                yield cells, part.blur_of(cells.rows)

    def with_known_levels(self, levels: Mapping[str, Sequence[str]], chosen: Ints) -> Ints:
        for name, known in levels.items():
            chosen = chosen[~unknown_levels(self.columns[name], known)[chosen]]
        return chosen

    def remarks(self) -> Iterator[str]:
        """Yield remarks on how these columns were read. They stay at the site."""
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

    def fold_of(self, folds: int) -> NDArray[np.int8]:
        """Return the fold of each training row."""
        dealt = np.resize(np.arange(folds, dtype=np.int8), self.counts[0])
        generator(self.selection.seed, "folds", self.shuffle_label).shuffle(dealt)
        return dealt

    @cached_property
    def digest(self) -> str:
        """A fingerprint by which the server notices changed data. The key keeps it from testing guesses."""
        return self._hashed(self.digest_key)[:16]

    @cached_property
    def secret_label(self) -> str:
        """Seeds what must be the same in every run, but unknown to anybody without the rows."""
        return self._hashed(b"never sent")

    def _hashed(self, secret: bytes) -> str:
        if self.large:
            return hmac.new(secret, self.large.digest, "sha256").hexdigest()
        digest = hmac.new(secret, np.concatenate([self.train, self.test]).tobytes(), "sha256")
        for name, column in self.sources.items():
            if name in self.selection.categorical or column.is_word.any():
                digest.update(json.dumps([level_key(label) for label in column.categories.labels]).encode())
                digest.update(column.categories.codes.data)
            else:
                digest.update(np.ascontiguousarray(column.numbers).data)
        return digest.hexdigest()


def select_rows(
    table: Table,
    selection: Selection,
    site: str,
    matched: Ints | None = None,
    whole: bool = True,
    identity: Identity = UNSTATED,
) -> Rows:
    """Select from a table that has been cleaned for this selection."""
    refuse_doubtful_cells(table, selection)
    inputs = TableInputs(table, whole)
    outcome_columns = selection.outcome.columns if selection.outcome else ()
    names = [*selection.features, *outcome_columns]
    columns = {name: column_of(inputs, selection, name) for name in names}
    for name in selection.categorical:
        if name in columns:
            refuse_ids(table, columns[name], whole)
    extras = {name: column_of(inputs, selection, name) for name in selection.trees.keys() & {OFFSET}}
    row_weights = _row_weights(inputs, selection, site)
    labels = {name: present(table, name) for name in (selection.id_column, selection.cluster) if name}
    wanted = meeting(inputs, selection.where)
    complete, missing, undefined = _complete(inputs, selection, columns | extras, labels, row_weights, wanted)
    person = _person_of_each(table, identity.column, selection.cluster)
    if selection.evens_clusters and selection.cluster and person is not None:
        clusters = table[selection.cluster].categories.codes
        undefined[LATE_ROWS] = rows_beyond_a_common_size(clusters, person, complete & wanted, identity.min_count)
        complete &= ~undefined[LATE_ROWS]
    usable = complete & wanted
    _check_values(table, selection, columns, row_weights, usable)
    kept = np.flatnonzero(usable) if matched is None else matched[usable[matched]]
    label = site if matched is None else ""  # parties must deal their matched rows alike
    held_out = np.zeros(len(kept), bool)
    if count := int(selection.test_fraction * len(kept) + 1e-9):
        held_out[generator(selection.seed, "test", label).permutation(len(kept))[:count]] = True
    causes = {"excluded": ~wanted, "dropped": wanted & ~complete}
    causes |= {f"missing {name}": each for name, each in missing.items()}
    causes |= {f"undefined {name}": each for name, each in undefined.items()}
    if selection.missing == "mean":
        causes |= {f"filled {name}": usable & column.is_missing for name, column in columns.items()}
    return Rows(
        selection=selection,
        columns=columns,
        inputs=inputs,
        train=kept[held_out == selection.is_held_out],
        test=kept[held_out != selection.is_held_out],
        dropped=int((wanted & ~complete).sum()),
        missing=_counted(missing),
        undefined=_counted(undefined),
        left_out={} if person is None else {step: some_of(person[each]) for step, each in causes.items()},
        excluded=int((~wanted).sum()),
        row_weights=row_weights.numbers if row_weights else None,
        offsets=extras[OFFSET].numbers if extras else None,
        shuffle_label=label,
        identity=identity,
        person=person,
    )


def _counted(causes: Mapping[str, Flags]) -> dict[str, int]:
    return {name: count for name, each in causes.items() if (count := int(np.count_nonzero(each)))}


def some_of(people: Ints) -> Ints:
    return np.unique(people)[:MOST_REMEMBERED]


def _person_of_each(table: Table, column: str | None, cluster: str | None) -> Ints | None:
    """Number the people alike in every part of a table. A cluster stands in for the person if the policy names none.

    Two people may share a number, and the rows without a person count as one. Both err safely.
    """
    if column is None:
        return table[cluster].categories.codes if cluster else None
    if column not in table:
        raise InputError(f"The policy's person is '{column}', and {table.origin} has no such column.")
    categories = table[column].categories
    numbers = np.array([zlib.crc32(label.lower().encode()) for label in categories.labels] + [0], np.int64)
    return np.asarray(numbers[categories.codes])


def _row_weights(inputs: TableInputs, selection: Selection, site: str) -> Column | None:
    name = selection.row_weights
    if name is None:
        return None
    if name in selection.trees:
        return column_of(inputs, selection.with_tree(name, at_site(selection.trees[name], site)), name)
    return usable_column(inputs.table, name, categorical=False)


def _complete(
    inputs: TableInputs,
    selection: Selection,
    values: dict[str, Column],
    labels: dict[str, Column],
    row_weights: Column | None,
    wanted: Flags,
) -> tuple[Flags, dict[str, Flags], dict[str, Flags]]:
    """Return the complete rows, and which of the wanted ones lack each column and each expression's value."""
    gaps = dict[str, Flags]()
    undefined = dict[str, Flags]()
    fills = selection.missing == "mean"
    never_filled = (OFFSET, *(selection.outcome.columns if selection.outcome else ()))
    own = [(n, selection.trees.get(n), c.is_missing, not fills or n in never_filled) for n, c in values.items()]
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
    if row_weights:
        gaps[str(selection.row_weights)] = row_weights.is_missing
        undefined["a weight of 0"] = row_weights.numbers == 0
    complete = np.ones(len(inputs), bool)
    for each in (*gaps.values(), *undefined.values()):
        complete &= ~each
    missing, lacking = (
        {name: each & wanted for name, each in kind.items() if each.any()} for kind in (gaps, undefined)
    )
    return complete, missing, lacking


def _check_values(
    table: Table, selection: Selection, columns: dict[str, Column], row_weights: Column | None, usable: Flags
) -> None:
    if row_weights and (wrong := usable & (row_weights.numbers < 0)).any():
        raise cell_fault(table, row_weights, wrong, "a negative weight", "Mend it, or declare it missing with --na")
    if selection.outcome is None:
        return
    for name, impossible, trouble, cure in selection.outcome.impossible(RowCells(columns, np.arange(len(table)))):
        if (wrong := impossible & usable).any():
            fault = cell_fault(table, columns[name], wrong, trouble, cure)
            raise FaultError("input", f"{fault.fault.text}, which this model cannot have. {cure}", fault.local)


def too_large_for(work: str) -> FaultError:
    return FaultError("input", f"{work} needs the whole table in memory, and this site's is larger than its --memory")
