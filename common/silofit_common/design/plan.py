"""How a site turns its table into a design matrix. Every request carries this, so a site needs no memory of the run."""

from functools import cached_property, lru_cache
from typing import Annotated, Self

import numpy as np
from pydantic import (
    Field,
    JsonValue,
    PlainSerializer,
    PlainValidator,
    SerializationInfo,
    ValidationInfo,
    model_validator,
)

from silofit_common.arrays import Floats
from silofit_common.design.selection import Levels, Selection
from silofit_common.design.terms import Cells, SentTerm, Term, values_of
from silofit_common.fields import Label
from silofit_common.formula.tree import Expr
from silofit_common.limits import MAX_TERMS
from silofit_common.packet import Array, Packet, put_blob, take_blob

INTERCEPT = "(intercept)"


def site_intercept(site: str) -> str:
    return f"(intercept {site})"


class Recipe(Packet):
    """The models by which missing cells are imputed, beside the analysis itself. docs/centres.md has the method."""

    base: "Plan"  # the features as they are, which predict each other. Zeros and ones are neither centred nor scaled
    likelihood: dict[str, JsonValue]  # of the outcome, as a likelihood is sent
    drawn: tuple[Label, ...] = Field(default=(), max_length=MAX_TERMS)  # the features of `base` that have gaps
    yes_or_no: tuple[Label, ...] = Field(default=(), max_length=MAX_TERMS)  # the numbers that are 0 or 1
    passive: tuple[Label, ...] = Field(default=(), max_length=MAX_TERMS)  # these follow from others, as I(age^2) does
    has_sampling_weights: bool = False  # they say how rows were sampled, and not how much a row's outcome tells

    def classes(self, feature: str) -> int:
        """Return how many values the feature can have, or 0 for a number."""
        return len(self.base.levels.get(feature, ())) or 2 * (feature in self.yes_or_no)

    @property
    def predictors(self) -> int:
        """The columns of `base`, and then the offset if there is one."""
        return self.base.width + self.base.selection.has_offset

    def columns_of(self, feature: str) -> list[int]:
        base = self.base
        return [base.intercepts + place for place, term in enumerate(base.terms) if term.reads[0][0] == feature]

    @cached_property
    def passive_trees(self) -> dict[str, Expr | None]:
        numbers = [term.number for term in self.base.terms if term.number]
        return {name: self.base.selection.in_terms_of(name, numbers) for name in self.passive}

    def check(self, analysis: "Plan") -> None:
        """Raises ValueError unless it asks about the same rows and sites as the analysis."""
        base = self.base
        if not analysis.selection.imputes:
            raise ValueError("these rows were not chosen for imputation")
        if (base.selection, base.sites) != (analysis.selection, analysis.sites) or base.is_built or not base.intercept:
            raise ValueError("the imputation does not fit the analysis")
        if any(plan.imputed or plan.rotation is not None for plan in (base, analysis)):
            raise ValueError("an imputation starts from the features as they are")
        if not (all(map(self.columns_of, self.drawn)) and all(self.passive_trees.values())):
            raise ValueError("an imputed feature is not among the terms")


class Imputed(Packet):
    """One chain. The site replays its draws, so it keeps nothing between requests."""

    analysis: "Plan"
    recipe: Recipe
    draws: Array  # a row for each cycle, with the parameters of every model
    chain: int = Field(ge=0)


class Plan(Packet):
    """The design is [intercept columns, (terms − centre) / scale] · rotation, and y is the outcome − target_centre."""

    selection: Selection
    terms: tuple[SentTerm, ...] = Field(max_length=MAX_TERMS)
    levels: dict[Label, Levels] = {}
    fill: Array
    centre: Array
    scale: Array
    target_centre: float = Field(default=0.0, ge=-1e100, le=1e100)
    intercept: bool = True
    sites: tuple[Label, ...] = Field(default=(), max_length=MAX_TERMS)  # an intercept for each of these instead of one
    rotation: Array | None = None
    imputed: Imputed | None = None
    mean_weight: float = Field(default=1.0, gt=0)  # a row's weight is its cell over this

    @property
    def intercepts(self) -> int:
        return len(self.sites) or int(self.intercept)

    @property
    def width(self) -> int:
        return self.intercepts + len(self.terms) if self.rotation is None else self.rotation.shape[1]

    @property
    def coefficient_names(self) -> list[str]:
        """In the data's units, before any rotation."""
        intercepts = [site_intercept(site) for site in self.sites] or [INTERCEPT] * self.intercepts
        return [*intercepts, *(term.name for term in self.terms)]

    @cached_property
    def is_built(self) -> bool:
        """Whether some term is more than a feature or a level."""
        return not all(term.is_plain for term in self.terms)

    @cached_property
    def wire(self) -> bytes:
        return self.model_dump_json().encode()

    @classmethod
    def unscaled(cls, selection: Selection, terms: tuple[Term, ...], levels: dict[str, tuple[str, ...]]) -> Self:
        zeros = np.zeros(len(terms))
        return cls(selection=selection, terms=terms, levels=levels, fill=zeros, centre=zeros, scale=zeros + 1)

    def block(self, cells: Cells, site: str = "") -> Floats:
        """Return the rows of the design for these cells, with each term's fill value where a cell is missing.

        `site` chooses among the sites' own intercepts.
        """
        first = self.intercepts
        block = np.empty((first + len(self.terms), len(cells)))
        block[:first] = 0.0
        if first:
            block[self.sites.index(site) if self.sites else 0] = 1.0
        terms = block[first:]
        for values, centre, line in zip(values_of(self.terms, cells), self.centre.tolist(), terms, strict=True):
            np.subtract(values, centre, out=line)
        if np.isnan(terms.max(initial=0.0)):
            np.copyto(terms, (self.fill - self.centre)[:, None], where=np.isnan(terms))
        terms /= self.scale[:, None]
        return block.T if self.rotation is None else block.T @ self.rotation

    def rotated(self, coefficients: Floats) -> Floats:
        return coefficients if self.rotation is None else np.linalg.lstsq(self.rotation, coefficients.T)[0].T + 0.0

    def to_data_units(self) -> Floats:
        """Return the map from coefficients to intercepts and slopes in the data's units, less `target_centre`."""
        first = self.intercepts
        full = np.eye(self.width) if self.rotation is None else self.rotation
        matrix = full / np.concatenate([np.ones(first), self.scale])[:, None]
        matrix[:first] -= self.centre @ matrix[first:]
        return matrix

    def in_data_units(self, coefficients: Floats) -> Floats:
        """Return the intercepts and the slopes that these coefficients of the design stand for."""
        values = self.to_data_units() @ coefficients
        values[: self.intercepts] += self.target_centre
        return values

    def unrotated(self, coefficients: Floats) -> Floats:
        return coefficients if self.rotation is None else (self.rotation @ coefficients.T).T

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
        if self.imputed:
            analysis = self.imputed.analysis
            self.imputed.recipe.check(analysis)
            if analysis.selection != self.selection or (analysis.sites and analysis.sites != self.sites):
                raise ValueError("the imputation is that of another analysis")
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
