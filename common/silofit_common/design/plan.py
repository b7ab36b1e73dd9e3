"""How a site turns its table into a design matrix. Every request carries this, so a site needs no memory of the run."""

from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, PlainSerializer, PlainValidator, SerializationInfo, ValidationInfo, model_validator

from silofit_common.arrays import Floats
from silofit_common.design.terms import Cells, SentTerm, Term
from silofit_common.job import IdMatching, Recodings
from silofit_common.limits import MAX_LEVELS, MAX_TERMS
from silofit_common.packet import Array, Label, Packet, put_blob, take_blob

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


class Selection(Packet):
    """The columns and rows that a job uses."""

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

    @property
    def intercepts(self) -> int:
        return len(self.sites) or int(self.intercept)

    @property
    def width(self) -> int:
        return self.intercepts + len(self.terms) if self.rotation is None else self.rotation.shape[1]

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
