"""Which rows and columns of a site's table an analysis uses."""

from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from silofit_common.design.outcome import SentOutcome
from silofit_common.fields import IdMatching, Label, Recodings
from silofit_common.formula.propensity import are_propensity_weights
from silofit_common.formula.roles import Reading, Role, readings
from silofit_common.formula.tree import Expr, column_named
from silofit_common.limits import MAX_COLUMNS, MAX_CURVE_TIMES, MAX_LEVELS, MAX_TERMS
from silofit_common.packet import Packet

# The names of the derived columns that are no features.
OFFSET = "(offset)"
ROW_WEIGHTS = "(weights)"
LATE_ROWS = "(last rows of a person)"  # the cause of their being left out, where clusters are evened

Levels = Annotated[tuple[Label, ...], Field(max_length=MAX_LEVELS)]
# What a column of an expression holds, where one site's cells may not show it. It only decides what is refused.
ColumnType = Literal["date", "number", "levels"]


class Cleaning(Packet):
    """What an analysis does to cells before it looks at them."""

    na: tuple[Label, ...] = ()
    recode: Recodings = ()
    keep_case: tuple[Label, ...] = ()
    codes: tuple[Label, ...] = ()  # the columns whose numbers are levels as they are spelled

    @classmethod
    def of(cls, options: Iterable[tuple[str, Any]]) -> Self:
        """Take it from a job's options."""
        return cls(**{name: value for name, value in options if name in cls.model_fields})

    def in_the_log(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)


class Public(Packet):
    """What an analysis with noise declares of the columns, by the key of each name."""

    bounds: dict[Label, tuple[float, float]] = {}
    levels: dict[Label, Levels] = {}
    dates: tuple[Label, ...] = ()  # their bounds are in days

    def __hash__(self) -> int:
        return hash(self.model_dump_json())


class ForModel(Packet):
    kind: Literal["model"] = "model"


class ForTable(Packet):
    """For a description, which suppresses small cells where a model is refused."""

    kind: Literal["table"] = "table"
    by: Label | None = None  # the feature that makes the groups


class ForBalance(Packet):
    """For the sums of the treated and of the others. The outcome is the treatment."""

    kind: Literal["balance"] = "balance"


class ForCurves(Packet):
    """For survival curves. The feature, if there is one, makes the groups."""

    kind: Literal["curves"] = "curves"
    grid: tuple[float, ...] = Field(default=(), max_length=MAX_CURVE_TIMES)  # people are grouped between these times

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not all(low < high for low, high in pairwise((0, *self.grid))):
            raise ValueError("the times of a curve do not rise")
        return self


class ForJoin(Packet):
    """For one party's columns of a vertical or transfer run."""

    kind: Literal["join"] = "join"
    id_column: Label
    match_ids: IdMatching = "strict"
    matched: bool = False  # only the rows whose ids the other parties have too, in order of id
    held_out: bool = False  # the held-out rows take the place of the training rows


class Selection(Packet):
    """The outcome, the features and the row weights are columns of the table, or are worked out as `derived` says.

    What it is `made_for` decides which sums a site gives of these rows, and how its guards judge them.
    """

    made_for: ForModel | ForTable | ForBalance | ForCurves | ForJoin = Field(default=ForModel(), discriminator="kind")
    outcome: SentOutcome | None = None
    features: tuple[Label, ...] = Field(max_length=MAX_TERMS)
    categorical: tuple[Label, ...] = Field(default=(), max_length=MAX_TERMS)
    derived: tuple[tuple[Label, Expr], ...] = Field(default=(), max_length=MAX_TERMS + 25)
    crossed: tuple[tuple[Label, ...], ...] = Field(default=(), max_length=MAX_TERMS)  # the features of each interaction
    row_weights: Label | None = None
    cluster: Label | None = None
    clusters_have_effects: bool = False  # random ones, so a sum weighs each cluster by its number of rows
    clusters_are_correlated: bool = False  # so a sum does that too, and has products of one cluster's rows

    cleaning: Cleaning = Cleaning()
    types: tuple[tuple[Label, ColumnType], ...] = Field(default=(), max_length=MAX_COLUMNS)
    where: Expr | None = None
    needed: tuple[tuple[Label, Expr], ...] = Field(default=(), max_length=MAX_TERMS)  # a row has a value for these too
    missing: Literal["drop", "mean"] = "drop"
    imputes: bool = False  # the missing cells that "mean" would fill are imputed
    test_fraction: float = Field(default=0.0, ge=0, lt=1)
    seed: int = 0
    public: Public | None = None  # in an analysis with noise

    # The screening sets these.
    draw: Label = ""  # of the secret weights that blur its sums. With none, they are exact
    evens_clusters: bool = False  # a person whose number of rows few others have loses the last of them

    @property
    def target(self) -> str | None:
        """The outcome's name."""
        return self.outcome.name if self.outcome else None

    @property
    def by(self) -> str | None:
        """The feature that makes a description's groups."""
        return self.made_for.by if isinstance(self.made_for, ForTable) else None

    @property
    def grid(self) -> tuple[float, ...]:
        return self.made_for.grid if isinstance(self.made_for, ForCurves) else ()

    @property
    def id_column(self) -> str | None:
        return self.made_for.id_column if isinstance(self.made_for, ForJoin) else None

    @property
    def is_matched(self) -> bool:
        return isinstance(self.made_for, ForJoin) and self.made_for.matched

    @property
    def is_held_out(self) -> bool:
        return isinstance(self.made_for, ForJoin) and self.made_for.held_out

    @property
    def join(self) -> ForJoin:
        if not isinstance(self.made_for, ForJoin):
            raise ValueError("the rows were not chosen for a join")
        return self.made_for

    def with_join(self, **changes: Any) -> Self:
        return self.but(made_for=self.join.but(**changes))

    @cached_property
    def trees(self) -> dict[str, Expr]:
        return dict(self.derived)

    @property
    def has_offset(self) -> bool:
        return OFFSET in self.trees

    @property
    def propensity_weights(self) -> Expr | None:
        tree = self.trees.get(ROW_WEIGHTS)
        return tree if are_propensity_weights(tree) else None

    def with_tree(self, name: str, tree: Expr) -> Self:
        return self.but(derived=tuple((self.trees | {name: tree}).items()))

    def sources_of(self, *names: str | None) -> list[str]:
        """Return the columns of the table behind these names."""
        columns = []
        for name in filter(None, names):
            columns += self.trees[name].columns if name in self.trees else [name]
        return list(dict.fromkeys(columns))

    def in_terms_of(self, feature: str, numbers: Iterable[str]) -> Expr | None:
        """Return the feature's tree with these other features as its columns, if it needs nothing but their values."""
        known = {self.trees.get(name) or column_named(name): name for name in numbers if name != feature}

        def rewritten(tree: Expr) -> Expr | None:
            if tree in known:
                return column_named(known[tree])
            args = tuple(filter(None, map(rewritten, tree.args)))
            return None if tree.op == "column" or len(args) < len(tree.args) else tree.but(args=args)

        tree = rewritten(self.trees.get(feature) or column_named(feature))
        role: Role = "category" if feature in self.categorical else "number"
        return tree if tree and all(each.role == "number" for each in readings(tree, role)) else None

    @cached_property
    def sources(self) -> list[str]:
        """Every column of the table that is read."""
        outcome = self.outcome.columns if self.outcome else ()
        columns = self.sources_of(*self.features, *outcome, OFFSET if self.has_offset else None, self.row_weights)
        columns += filter(None, (self.cluster, self.id_column))
        columns += self.where.columns if self.where else []
        columns += [column for _, tree in self.needed for column in tree.columns]
        return list(dict.fromkeys(columns))

    @cached_property
    def readings(self) -> list[Reading]:
        """What is done with each column of the table. Ids are only told apart, and are not among them."""
        outcome = self.outcome.columns if self.outcome else ()
        found: list[Reading] = []
        for name in filter(None, (*self.features, *outcome, OFFSET if self.has_offset else None, self.row_weights)):
            tree = self.trees.get(name) or column_named(name)
            found += readings(tree, "category" if name in self.categorical else "number")
        found += readings(self.where) if self.where else ()
        found += [
            each for _, tree in self.needed for each in readings(tree, "gaps" if tree.op == "column" else "number")
        ]
        return list(dict.fromkeys(found))

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not {name for each in self.crossed for name in each} <= set(self.features):
            raise ValueError("an interaction is not among the features")
        if self.by is not None and self.by not in self.categorical:
            raise ValueError("the groups are not a category")
        return self
