"""What every use of a site's rows supplies, and the names by which all the sites know its parts."""

import hashlib
import json
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import numpy as np

from silofit_client.rows.selected import Rows
from silofit_client.rules.inputs import Limits, Name, People
from silofit_client.rules.leverage import Mixture
from silofit_client.rules.size import Group, IfSmall, Level
from silofit_client.rules.suppression import Agreement
from silofit_client.tables.column import Column
from silofit_common.arrays import Flags, Ints
from silofit_common.design.selection import OFFSET, ROW_WEIGHTS, Selection
from silofit_common.formula.tree import OF_LEVELS, Expr, column_named
from silofit_common.names import key, level_key
from silofit_common.packet import Packet, sent_by_kind
from silofit_common.spec.meaning import tree_meaning


@dataclass
class UsedRows:
    """One use's rows within one part of the table. Every array has a value for each of the part's rows, used or not."""

    rows: Rows
    fold_of: Ints  # for each training row, if the use has folds
    _vectors: tuple[Agreement, list["Summed"]] | None = None

    def flags(self, chosen: Ints) -> Flags:
        flags = np.zeros(len(self.rows.places), bool)
        flags[chosen] = True
        return flags

    def vectors_of(self, use: "Use", agreement: Agreement) -> list["Summed"]:
        """Return those of the use that these rows belong to. Each test of leverage asks for them again."""
        if self._vectors is None or self._vectors[0] is not agreement:
            self._vectors = agreement, list(use.vectors(self, agreement))
        return self._vectors[1]

    @cached_property
    def mask(self) -> Flags:
        return self.flags(self.rows.train)

    @cached_property
    def sides(self) -> dict[str, Flags]:
        """The rows with an event, and of a yes/no outcome those without one. Or else those of each class."""
        outcome = self.rows.selection.outcome
        if outcome and (outcome.is_unordered or outcome.has_causes):
            classes = levels_in(self.rows.categories[outcome.name], np.ones(len(self.mask), bool))
            return {f"class {level_key(label)}": members for label, members in classes}
        if outcome is None or not (outcome.has_events or outcome.is_often_zero):
            return {}
        y = self.rows.target(np.arange(len(self.mask)))
        return {"events": y > 0} | ({"others": y < 1} if outcome.is_yes_or_no else {})

    @cached_property
    def cluster_sizes(self) -> Ints:
        """The number of used rows in each row's cluster."""
        clusters = self.rows.clusters + 1
        return np.bincount(clusters[self.mask], minlength=clusters.max() + 1)[clusters]

    @property
    def people(self) -> People:
        return People(self.rows.person, self.mask)


def levels_in(column: Column, mask: Flags) -> Iterator[tuple[str, Flags]]:
    """Yield each level that some of the rows have, and those rows."""
    categories = column.categories
    present = np.bincount(categories.codes[mask] + 1, minlength=len(categories.labels) + 1)[1:]
    for code in np.flatnonzero(present):
        yield categories.labels[code], mask & (categories.codes == code)


@dataclass(frozen=True)
class Vector:
    """One value for each row of a part, and 0 outside the `mask`."""

    rows_name: str
    mask: Flags
    term: Name = ()  # its name among the vectors of the same rows. The constant's is empty
    factors: tuple[Any, ...] = ()  # it is their product. A missing cell counts as 0
    variables: tuple[str, ...] = ()  # for messages
    marks_gaps: bool = False  # it is 1 where a cell is filled in

    def of(self, term: str, values: Any, *variables: str) -> Self:
        """Return a vector over the same rows."""
        return replace(self, term=(term,), factors=(values,), variables=variables)

    def times(self, other: "Vector") -> "Vector":
        term = tuple(sorted([*self.term, *other.term]))
        factors, variables = self.factors + other.factors, self.variables + other.variables
        return Vector(self.rows_name, self.mask, term, factors, variables, self.marks_gaps or other.marks_gaps)


class Summed(NamedTuple):
    """Each of these columns of the table is summed with each of these vectors."""

    columns: Sequence[str]
    vectors: Sequence[Vector]


USES: dict[str, type["Use"]] = {}


class Use(Packet):
    """Sums over a selection's rows. The ledger keeps each use that the site has answered for."""

    kind: ClassVar[str]
    title: ClassVar[str]  # what the rows were chosen for
    is_seen_alone: ClassVar[bool] = False  # the server gets its sums for this site alone, even under masks
    if_unnamed: ClassVar[IfSmall] = IfSmall.REFUSE  # a level that no site may name
    has_vectors: ClassVar[bool] = True
    can_be_blurred: ClassVar[bool] = True
    turn: ClassVar[int] = 0  # of two that cannot both be exact, the one with the later turn is blurred
    may_have_fewer_columns: ClassVar[bool] = False  # than were approved

    selection: Selection

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "kind" in vars(cls):
            USES[cls.kind] = cls

    @classmethod
    def of(cls, selection: Selection) -> Self:
        """Leave out the constants of `scale` and the event's level. They come from pooled sums, and show no more."""
        derived = tuple((name, without_constants(tree)) for name, tree in selection.derived)
        return cls(selection=selection if derived == selection.derived else selection.but(derived=derived))

    @abstractmethod
    def groups(self, used: UsedRows, limits: Limits) -> Iterator[Group]:
        """Yield the groups of people that its sums count. The size rule judges these."""

    @abstractmethod
    def vectors(self, used: UsedRows, agreement: Agreement) -> Iterator[Summed]:
        """Yield what its sums multiply each column by. The leverage rule judges these."""

    def as_approved(self, approved: Selection) -> Selection:
        """Return its selection with the approved one's in place of whatever a run may settle for itself."""
        selection = self.selection
        if selection.public and approved.has_offset and not selection.has_offset:  # a noisy family's first stages
            return selection.with_tree(OFFSET, approved.trees[OFFSET])
        return selection

    def advice(self, mixture: Mixture) -> str | None:
        """Return a better reason and cure than the leverage rule's own, if it has one for this mixture."""
        weights = self.selection.propensity_weights
        if weights is None or ROW_WEIGHTS not in mixture.variables:
            return None
        if weights.text not in ("overlap", "matching"):
            return (
                "leverage: one person's propensity weight is so large that the weighted sums would show that person. "
                'Use estimand = "overlap", whose weights are at most 1, or leave out those who hardly ever get one '
                "treatment"
            )
        others = replace(mixture, variables=[name for name in mixture.variables if name != ROW_WEIGHTS])
        return (
            "leverage: one person's propensity weight, together with "
            f"{others.columns if others.variables else 'the treatment'}, would show that person. Merge a level in "
            "which few are treated, or leave that variable out"
        )

    def suppressed_when_alone(self, parts: Callable[[], Iterable[UsedRows]]) -> Iterator[Name]:
        """Yield the figures to suppress, beside the small groups', if no other site's rows hide this one's."""
        yield from ()

    def term_count(self, used: UsedRows) -> int:
        """Return the number of coefficients that it would have if this were the only site."""
        return 0

    @property
    def whole(self) -> "Use":
        """The use that this one adds to, or else itself."""
        return self

    @property
    def judged_alone(self) -> "Use":
        """What must pass on this site's rows alone, if the site is to offer this one's figures."""
        return self.whole

    @property
    def adds_groups_alone(self) -> bool:
        """Whether its own groups must pass on this site's rows alone too, if the site is to offer its figures."""
        return False

    @property
    def shows_all_alone(self) -> bool:
        """Whether the server gets all the sums of its rows for this site alone."""
        return False

    @property
    def spans(self) -> tuple[str, str] | None:
        """If it gives people in spans of time: what its curves are of, and once it has a grid, their spans."""
        return None

    @property
    def fold_count(self) -> int:
        return 1

    @cached_property
    def key(self) -> str:
        """The ledger files it under this. Defaults are left out, so that a field can be added with no migration.

        So are the columns' types, which change no row and no sum.
        """
        fields = self.model_dump_json(exclude_defaults=True, exclude={"selection": {"types", "made_for"}})
        return digest_of([self.kind, self.selection.made_for.model_dump(), fields])

    @cached_property
    def summed(self) -> list[str]:
        """The table's columns whose values go into the sums."""
        selection = self.selection
        offset = OFFSET if selection.has_offset else None
        outcome = selection.outcome.values if selection.outcome else ()
        return selection.sources_of(*outcome, *selection.features, offset, selection.row_weights)

    def name_of(self, variable: str) -> str:
        """Return a name that says how the variable is worked out, and not how the analyst spelled it."""
        if variable not in self._names:
            selection = self.selection
            tree = selection.trees.get(variable) or column_named(variable)
            cleaning = selection.cleaning.in_the_log()
            self._names[variable] = tree_meaning(tree) + (json.dumps(cleaning) if cleaning else "")
        return self._names[variable]

    @cached_property
    def _names(self) -> dict[str, str]:
        return {}

    def level_key(self, variable: str, level: str) -> str:
        return level_key(level, cased=key(variable) in map(key, self.selection.cleaning.keep_case))

    def level_name(self, variable: str, level: str) -> Name:
        return self.name_of(variable), self.level_key(variable, level)

    @cached_property
    def rows_name(self) -> str:
        """Two uses with one name have the same rows, as the models of a study with `same_rows` do."""
        selection = self.selection
        required = [*(selection.outcome.columns if selection.outcome else ()), selection.cluster, selection.id_column]
        required += selection.features if selection.missing == "drop" else ()
        required += [OFFSET] if selection.has_offset else ()
        trees = [selection.trees.get(name) or column_named(name) for name in filter(None, required)]
        trees += [tree for _, tree in selection.needed]
        parts = {
            "complete": sorted({tree_meaning(_decisive(tree)) for tree in trees}),
            "weights": selection.row_weights and self.name_of(selection.row_weights),
            "where": tree_meaning(selection.where),
            "cleaning": selection.cleaning.in_the_log(),
            "split": selection.test_fraction and (selection.test_fraction, selection.seed, selection.is_held_out),
            "matched": selection.is_matched,
        }
        return digest_of(parts | ({"evened": True} if selection.evens_clusters else {}))

    def constant(self, used: UsedRows) -> Vector:
        return Vector(self.rows_name, used.mask)

    def level_vector(self, used: UsedRows, variable: str, level: str, members: Flags) -> Vector:
        return self.constant(used).of("=".join(self.level_name(variable, level)), members, variable)

    def level_groups(self, variable: str, column: Column, used: UsedRows, like: Group) -> Iterator[Group]:
        for label, members in levels_in(column, used.mask):
            name = self.rows_name, *self.level_name(variable, label)
            yield replace(like, name=name, members=members, level=Level(variable, label))

    def declared_levels(self, variable: str) -> Sequence[str]:
        """Return the levels of a category that the analysis itself spells out."""
        tree = self.selection.trees.get(variable)
        return _spelled_levels(tree) if tree else ()

    def named_levels(self, rows: Rows, agreement: Agreement) -> dict[str, tuple[str, ...]]:
        """Return those that enough people have here, and the declared ones that enough people have in all."""
        if agreement.named is None:
            return rows.levels
        named = {}
        for variable, own in rows.levels.items():
            spellings = {self.level_name(variable, each): each for each in (*self.declared_levels(variable), *own)}
            named[variable] = tuple(level for name, level in spellings.items() if agreement.names(name))
        return named


StoredUse = Annotated[Use, *sent_by_kind(Use, USES, "use")]


def use_of(selection: Selection) -> Use:
    return USES[selection.made_for.kind].of(selection)


def without_constants(tree: Expr) -> Expr:
    """Return the tree without what comes from pooled sums: the outcome's levels, and the constants of `scale`."""
    if tree.op in OF_LEVELS:
        return tree.but(labels=())
    if tree.op == "/" and tree.args[0].op == "-" and tree.args[1].op == tree.args[0].args[1].op == "number":
        return without_constants(tree.args[0].args[0])
    return tree


def digest_of(parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def _decisive(tree: Expr) -> Expr:
    """Return the part of a tree that decides whether it has a value."""
    return _decisive(tree.args[0]) if tree.op in OF_LEVELS or (tree.op == "factor" and not tree.labels) else tree


def _spelled_levels(tree: Expr) -> Sequence[str]:
    if tree.op in ("factor", "cut", "relabel") and tree.labels:
        return tree.labels
    if tree.op in ("factor", *OF_LEVELS):
        return _spelled_levels(tree.args[0])
    if tree.op == "ifelse":
        return [label for branch in tree.args[1:] for label in _spelled_levels(branch)]
    if tree.op == "text":
        return [tree.text]
    return ("FALSE", "TRUE") if tree.kind == "truth" else ()
