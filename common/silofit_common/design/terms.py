"""The terms of a design. Each gives one column of it, in the data's own units, from the cells of some rows."""

from abc import abstractmethod
from functools import reduce
from typing import Annotated, Any, ClassVar, Protocol, Self

import numpy as np
from pydantic import Field, PlainSerializer, PlainValidator, model_validator

from silofit_common.arrays import Floats
from silofit_common.limits import MAX_LABEL_CHARS
from silofit_common.packet import Label, Packet
from silofit_common.registry import Registry


class Cells(Protocol):
    """Some rows of a table. A missing cell gives NaN."""

    def __len__(self) -> int: ...

    def numbers(self, column: str) -> Floats: ...

    def is_level(self, column: str, level: str) -> Floats: ...


Read = tuple[str, str | None]  # a column, and the level that is looked for if it is a category


class Term(Packet):
    kind: ClassVar[str]

    @property
    def scaled(self) -> bool:
        """Whether the job's scaler applies to it."""
        return True

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def reads(self) -> tuple[Read, ...]: ...

    @abstractmethod
    def values(self, cells: Cells) -> Floats:
        """NaN where a cell that it needs is missing."""


class Number(Term):
    kind = "number"

    column: Label

    @property
    def name(self) -> str:
        return self.column

    @property
    def reads(self) -> tuple[Read, ...]:
        return ((self.column, None),)

    def values(self, cells: Cells) -> Floats:
        return cells.numbers(self.column)


class Level(Term):
    kind = "level"

    column: Label
    level: Label

    @property
    def scaled(self) -> bool:
        return False

    @property
    def name(self) -> str:
        return f"{self.column}={self.level}"

    @property
    def reads(self) -> tuple[Read, ...]:
        return ((self.column, self.level),)

    def values(self, cells: Cells) -> Floats:
        return cells.is_level(self.column, self.level)


class Curve(Term):
    """One column of a spline or a polynomial. Piece i starts at breaks[i − 1], and the outer pieces have no end."""

    kind = "curve"
    column: Label
    label: str = Field(max_length=2 * MAX_LABEL_CHARS)
    unit: float = Field(gt=0)
    breaks: tuple[float, ...] = Field(max_length=100)
    pieces: tuple[tuple[float, ...], ...]  # the origin, and then coefficients of (x − origin)/unit, the highest first

    @property
    def name(self) -> str:
        return self.label

    @property
    def reads(self) -> tuple[Read, ...]:
        return ((self.column, None),)

    def values(self, cells: Cells) -> Floats:
        x = cells.numbers(self.column)
        origin, *powers = np.array(self.pieces).T[:, np.searchsorted(self.breaks, x, "right")]
        x = (x - origin) / self.unit
        return np.asarray(reduce(lambda total, each: total * x + each, powers))

    @model_validator(mode="after")
    def _check(self) -> Self:
        sizes = set(map(len, self.pieces))
        if len(self.pieces) != len(self.breaks) + 1 or len(sizes) != 1 or not 3 <= min(sizes) <= 12:
            raise ValueError("the pieces do not fit the breaks")
        return self


TERMS: Registry[type[Term]] = Registry(
    **{kind.lower(): f"{__name__}:{kind}" for kind in ("Number", "Level", "Curve", "Interaction")}
)


def take_term(value: Any) -> Term:
    if isinstance(value, Term):
        return value
    if not isinstance(value, dict) or not isinstance(kind := value.get("kind"), str) or kind not in TERMS:
        raise ValueError("is no kind of term that is installed here")
    return TERMS[kind].model_validate({field: each for field, each in value.items() if field != "kind"})


def put_term(term: Term) -> dict[str, Any]:
    return {"kind": term.kind} | term.model_dump(mode="json")


# A term inside a plan, or inside another term.
SentTerm = Annotated[Term, PlainValidator(take_term), PlainSerializer(put_term)]


class Interaction(Term):
    kind = "interaction"
    parts: tuple[SentTerm, ...] = Field(min_length=2, max_length=6)

    @property
    def name(self) -> str:
        return ":".join(part.name for part in self.parts)

    @property
    def reads(self) -> tuple[Read, ...]:
        return tuple(read for part in self.parts for read in part.reads)

    @property
    def scaled(self) -> bool:
        return any(part.scaled for part in self.parts)

    def values(self, cells: Cells) -> Floats:
        return np.asarray(reduce(np.multiply, (part.values(cells) for part in self.parts)))
