"""How a site turns its table into a design matrix. Every request carries this, so a site needs no memory of the run."""

from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, PlainSerializer, PlainValidator, SerializationInfo, ValidationInfo, model_validator

from silofit_common.arrays import Floats
from silofit_common.design.terms import Cells, Level, Number, SentTerm, Term
from silofit_common.formula.tree import Expr
from silofit_common.job import IdMatching, Recodings
from silofit_common.limits import MAX_LEVELS, MAX_TERMS
from silofit_common.packet import Array, Label, Packet, put_blob, take_blob
from silofit_common.results.model import OFFSET

Levels = Annotated[tuple[Label, ...], Field(max_length=MAX_LEVELS)]


class Cleaning(Packet):
    """What a job does to cells before it looks at them."""

    na: tuple[Label, ...] = ()
    recode: Recodings = ()
    keep_case: tuple[Label, ...] = ()

    @classmethod
    def of(cls, job: Iterable[tuple[str, Any]]) -> Self:
        """From the fields of a job."""
        return cls(**{name: value for name, value in job if name in cls.model_fields})


Domain = Literal["any", "share", "count", "positive"]  # of a target


class Public(Packet):
    """What a private job declares of the columns, by the key of each name."""

    bounds: dict[Label, tuple[float, float]] = {}
    levels: dict[Label, Levels] = {}

    def __hash__(self) -> int:
        return hash(self.model_dump_json())


class Selection(Packet):
    """The columns and rows that a job uses. The target and each feature is a column of the table, or is `derived`."""

    target: Label | None
    features: tuple[Label, ...] = Field(max_length=MAX_TERMS)
    categorical: tuple[Label, ...] = Field(default=(), max_length=MAX_TERMS)
    cleaning: Cleaning = Cleaning()
    missing: Literal["drop", "mean"] = "drop"
    test_fraction: float = Field(default=0.0, ge=0, lt=1)
    seed: int = 0
    id_column: Label | None = None  # set in vertical and transfer runs only
    match_ids: IdMatching = "strict"
    matched: bool = False  # only the rows whose ids the other parties have too, in order of id
    held_out: bool = False  # the held-out rows take the place of the training rows
    derived: tuple[tuple[Label, Expr], ...] = Field(default=(), max_length=MAX_TERMS + 2)  # the offset among them
    crossed: tuple[tuple[Label, ...], ...] = Field(default=(), max_length=MAX_TERMS)  # the features of each interaction
    where: Expr | None = None
    weights: Label | None = None
    cluster: Label | None = None
    domain: Domain = "any"
    guarded: bool = False
    needed: tuple[tuple[Label, Expr], ...] = Field(default=(), max_length=MAX_TERMS)  # a row has a value for these too
    imputes: bool = False  # the missing cells that "mean" would fill are imputed
    describes: bool = False  # for a description, which suppresses small cells where a model is refused
    public: Public | None = None
    by: Label | None = None  # the feature that groups a description

    @cached_property
    def trees(self) -> dict[str, Expr]:
        return dict(self.derived)

    @property
    def has_offset(self) -> bool:
        return OFFSET in self.trees

    @property
    def strict(self) -> bool:
        """Whether the job goes beyond the first release's, so that its guards refuse under "warn" too."""
        return bool(
            self.guarded
            or self.derived
            or self.crossed
            or self.where
            or self.weights
            or self.cluster
            or self.needed
            or self.imputes
            or self.describes
        )

    def sources_of(self, *names: str | None) -> list[str]:
        """The columns of the table behind these."""
        each = (self.trees[name].columns if name in self.trees else [name] for name in names if name)
        return list(dict.fromkeys(column for columns in each for column in columns))

    @cached_property
    def sources(self) -> list[str]:
        """Every column of the table that is read."""
        named = self.sources_of(*self.features, self.target, OFFSET if self.has_offset else None)
        others = self.weights, self.cluster, self.id_column, *(self.where.columns if self.where else ())
        needed = (column for _, tree in self.needed for column in tree.columns)
        return list(dict.fromkeys([*named, *filter(None, others), *needed]))

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not {name for each in self.crossed for name in each} <= set(self.features):
            raise ValueError("an interaction is not among the features")
        if self.by is not None and self.by not in self.categorical:
            raise ValueError("the groups are not a category")
        return self


class Draw(Packet):
    """One step of chained equations: the missing cells of a feature are drawn anew from a model of it."""

    feature: Label
    # For each chain, a row of weights for each class, whose log odds they give. For a number, one row for its mean.
    weights: Array
    sd: Array  # for each chain, of a number


class Imputed(Packet):
    """One chain. The site replays its draws, so it keeps nothing between requests."""

    base: "Plan"  # the features and the target as they are, which predict each other
    draws: tuple[Draw, ...] = Field(max_length=5000)
    chain: int = Field(ge=0)


class Plan(Packet):
    """The design is [intercept columns, (terms − centre) / scale] · rotation, and the target is y − offset."""

    selection: Selection
    terms: tuple[SentTerm, ...] = Field(max_length=MAX_TERMS)
    levels: dict[Label, Levels] = {}
    fill: Array
    centre: Array
    scale: Array
    offset: float = Field(default=0.0, ge=-1e100, le=1e100)
    intercept: bool = True
    sites: tuple[Label, ...] = Field(default=(), max_length=MAX_TERMS)  # an intercept for each of these instead of one
    rotation: Array | None = None
    imputed: Imputed | None = None
    predicts_by: Literal["value", "log", "count"] = "value"  # the form in which the target predicts missing cells
    mean_weight: float = Field(default=1.0, gt=0)  # a row's weight is its cell over this

    @property
    def intercepts(self) -> int:
        return len(self.sites) or int(self.intercept)

    @property
    def width(self) -> int:
        return self.intercepts + len(self.terms) if self.rotation is None else self.rotation.shape[1]

    @cached_property
    def is_built(self) -> bool:
        """Whether some term is more than a feature or a level."""
        return not all(isinstance(term, Number | Level) for term in self.terms)

    @cached_property
    def wire(self) -> bytes:
        return self.model_dump_json().encode()

    @classmethod
    def unscaled(cls, selection: Selection, terms: tuple[Term, ...], levels: dict[str, tuple[str, ...]]) -> Self:
        zeros = np.zeros(len(terms))
        return cls(selection=selection, terms=terms, levels=levels, fill=zeros, centre=zeros, scale=zeros + 1)

    def filled(self, cells: Cells) -> Iterator[Floats]:
        """Each term in the data's units, with its fill value where a cell is missing."""
        for term, fill in zip(self.terms, self.fill, strict=True):
            gaps = np.isnan(values := term.values(cells))
            yield np.where(gaps, fill, values) if gaps.any() else values

    def block(self, cells: Cells, site: str = "") -> Floats:
        """The rows of the design for these cells. `site` chooses among the sites' own intercepts."""
        first = self.intercepts
        block = np.zeros((first + len(self.terms), len(cells)))
        if first:
            block[self.sites.index(site) if self.sites else 0] = 1.0
        for index, values in enumerate(self.filled(cells)):
            np.subtract(values, self.centre[index], out=block[first + index])
        block[first:] /= self.scale[:, None]
        return block.T if self.rotation is None else block.T @ self.rotation

    def rotated(self, weights: Floats) -> Floats:
        return weights if self.rotation is None else np.linalg.lstsq(self.rotation, weights)[0] + 0.0

    def to_data_units(self) -> Floats:
        """The matrix that turns weights into intercepts and slopes in the data's units, but for the plan's offset."""
        first, full = self.intercepts, np.eye(self.width) if self.rotation is None else self.rotation
        matrix = full / np.concatenate([np.ones(first), self.scale])[:, None]
        matrix[:first] -= self.centre @ matrix[first:]
        return matrix

    def unrotated(self, weights: Floats) -> Floats:
        return weights if self.rotation is None else self.rotation @ weights

    @model_validator(mode="after")
    def _check(self) -> Self:
        if any(vector.shape != (len(self.terms),) for vector in (self.fill, self.centre, self.scale)):
            raise ValueError("the scaler does not fit the terms")
        full = self.intercepts + len(self.terms)
        if self.rotation is not None and (self.rotation.ndim != 2 or not full == len(self.rotation) >= self.width):
            raise ValueError("the rotation does not fit the terms")
        if not (self.scale > 0).all():
            raise ValueError("a scale is not positive")
        if self.levels.keys() - set(self.selection.categorical):
            raise ValueError("levels are given for a column that is not a category")
        for column, level in (read for term in self.terms for read in term.reads):
            known = self.levels.get(column, ()) if column in self.selection.categorical else (None,)
            if column not in self.selection.features or level not in known:
                raise ValueError("a term is not among the selected columns and levels")
        return self


@lru_cache(maxsize=4)
def parse_plan(wire: bytes) -> Plan:
    return Plan.model_validate_json(wire)


def _take_plan(value: object, info: ValidationInfo) -> Plan:
    return value if isinstance(value, Plan) else parse_plan(take_blob(value, info))


def _put_plan(plan: Plan, info: SerializationInfo) -> int:
    return put_blob(plan.wire, info)


# A plan inside a request. It is the same from round to round, so each side encodes or parses it once.
SentPlan = Annotated[Plan, PlainValidator(_take_plan), PlainSerializer(_put_plan)]
