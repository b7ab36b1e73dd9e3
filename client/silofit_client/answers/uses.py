"""A use of a site's rows, and the names by which every site knows its parts."""

import hashlib
import json
from functools import cached_property
from typing import Literal, Self

from silofit_common.design.plan import Plan
from silofit_common.design.selection import OFFSET, Selection
from silofit_common.design.terms import SentTerm
from silofit_common.formula.tree import OF_LEVELS, Expr, column_named
from silofit_common.names import key, level_key
from silofit_common.packet import Packet
from silofit_common.spec.meaning import tree_meaning

# What is seen for this site alone: the mean of each column, or all that is otherwise only pooled.
BySite = Literal["means", "all"]
ALL_ROWS = ""  # in the place of a description's group


class Use(Packet):
    """Sums over a selection's rows. With folds, curves or `by_site`, the use is only what that adds."""

    selection: Selection
    folds: int = 1
    curves: tuple[SentTerm, ...] = ()
    by_site: BySite | None = None
    is_shrunk: bool = False  # the rows are fitted at the site, with a penalty

    @classmethod
    def of(cls, selection: Selection) -> Self:
        """The constants of `scale` and the event's level come from pooled sums, and show nothing more.

        But the spans of a curve depend on which level means censored.
        """
        if selection.grid and selection.is_for_curves:
            return cls(selection=selection)
        derived = tuple((name, without_constants(tree)) for name, tree in selection.derived)
        return cls(selection=selection if derived == selection.derived else selection.but(derived=derived))

    @property
    def is_plain(self) -> bool:
        return self.folds == 1 and not self.curves and self.by_site is None

    @cached_property
    def key(self) -> str:
        """The ledger files it under this. The columns' types change no row and no sum, so they are left out."""
        return hashlib.sha256(self.model_dump_json(exclude={"selection": {"types"}}).encode()).hexdigest()[:32]

    @cached_property
    def summed(self) -> list[str]:
        """The table's columns whose values go into the sums."""
        selection = self.selection
        offset = OFFSET if selection.has_offset else None
        outcome = selection.outcome.values if selection.outcome else ()
        return selection.sources_of(*outcome, *selection.features, offset, selection.row_weights)

    def name_of(self, variable: str) -> str:
        """It says how the variable is worked out, and not how the analyst spelled it."""
        selection = self.selection
        tree = selection.trees.get(variable) or column_named(variable)
        cleaning = selection.cleaning.in_the_log()
        return tree_meaning(tree) + (json.dumps(cleaning) if cleaning else "")

    def level_name(self, variable: str, level: str) -> str:
        return level_key(level, cased=key(variable) in map(key, self.selection.cleaning.keep_case))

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
            "split": selection.test_fraction and (selection.test_fraction, selection.seed, selection.held_out),
            "matched": selection.matched,
        }
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]

    @property
    def later_rows_name(self) -> tuple[str, ...]:
        """The rows that go on with somebody's follow-up."""
        return self.rows_name, "(later rows)"

    def cell_name(self, group: str, kind: int, cell: int) -> tuple[str, ...]:
        """The people of a group who pass out of its curve in one way, or into it, within one cell of the grid."""
        level = self.level_name(self.selection.features[0], group) if self.selection.features else ""
        return "cell", self._curves_name, level, str(kind), str(cell)

    def cause_name(self, cause: int) -> tuple[str, ...]:
        """The people of all the curves who have an event of this cause."""
        return "cause", self._curves_name, str(cause)

    @cached_property
    def _curves_name(self) -> str:
        selection = self.selection
        columns = (*selection.features, *(selection.outcome.values if selection.outcome else ()))
        parts = [self.rows_name, *map(self.name_of, columns), selection.grid]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]

    def table_part(self, variable: str | None, group: str | None, level: str = "") -> tuple[str, ...]:
        """A part of a description. With no variable it is a group's size, and with no group it is every group's."""
        by = self.selection.by
        grouping = () if group == ALL_ROWS else (self.name_of(str(by)), self.level_name(str(by), group or ""))
        counted = (self.name_of(variable), self.level_name(variable, level)) if variable else ("", "")
        return "described", self.rows_name, *counted, *grouping


def uses_of(plan: Plan, folds: int = 1, by_site: BySite | None = None) -> list[Use]:
    plain = Use.of(plan.selection)
    uses = [plain]
    if folds > 1:
        uses.append(plain.but(folds=folds))
    if curves := tuple(term for term in plan.terms if not all(factor.is_plain for factor in term.factors)):
        uses.append(Use(selection=plan.selection, curves=curves))
    if by_site:
        uses.append(plain.but(by_site=by_site))
    return uses


def without_constants(tree: Expr) -> Expr:
    """Without what comes from pooled sums: the outcome's levels, and the constants of `scale`."""
    if tree.op in OF_LEVELS:
        return tree.but(labels=())
    if tree.op == "/" and tree.args[0].op == "-" and tree.args[1].op == tree.args[0].args[1].op == "number":
        return without_constants(tree.args[0].args[0])
    return tree


def _decisive(tree: Expr) -> Expr:
    """The part of a tree that decides whether it has a value."""
    return _decisive(tree.args[0]) if tree.op in OF_LEVELS or (tree.op == "factor" and not tree.labels) else tree
