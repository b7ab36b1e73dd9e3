"""The terms of a design. Each gives one column of it, in the data's own units, from the cells of some rows."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import Annotated, ClassVar, Protocol, Self

import numpy as np
from pydantic import Field, model_validator

from silofit_common.arrays import Floats
from silofit_common.fields import Label
from silofit_common.formula.tree import Expr, applied
from silofit_common.limits import MAX_LABEL_CHARS
from silofit_common.maths.piecewise import Piecewise
from silofit_common.packet import Packet, sent_by_kind
from silofit_common.registry import Registry


class Cells(Protocol):
    """Some rows of a table. A missing cell gives NaN."""

    def __len__(self) -> int: ...

    def numbers(self, column: str) -> Floats: ...

    def is_level(self, column: str, level: str) -> Floats: ...


Read = tuple[str, str | None]  # a column, and the level that is looked for if it is a category


class Term(Packet):
    kind: ClassVar[str]
    is_plain: ClassVar[bool] = False  # it is just what it reads: one number, or one level of a category

    @property
    def scaled(self) -> bool:
        """Whether the job's scaler applies to it."""
        return True

    @property
    def factors(self) -> tuple["Term", ...]:
        """The terms whose product this is."""
        return (self,)

    @property
    def number(self) -> str | None:
        """The name of the feature, if the term is just that number."""
        return None

    @property
    def curve_of(self) -> str | None:
        """The name of the feature, if the term is a spline or a polynomial of it."""
        return None

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def reads(self) -> tuple[Read, ...]: ...

    @abstractmethod
    def values(self, cells: Cells) -> Floats:
        """NaN where a cell that it needs is missing."""

    def expression(self, read: Callable[[Read], Expr]) -> Expr:
        """Return the same values as a tree. `read` gives the tree of each number or level that the term reads."""
        return read(self.reads[0])

    def renamed(self, name_of: Callable[[str], str]) -> Self:
        """Return the same term of a table that spells its columns otherwise."""
        return self.but(column=name_of(self.reads[0][0]))


TERMS: Registry[type[Term]] = Registry(
    {kind.lower(): f"{__name__}:{kind}" for kind in ("Number", "Level", "Curve", "Interaction")}
)
# A term inside a plan, or inside another term.
SentTerm = Annotated[Term, *sent_by_kind(Term, TERMS, "term")]


class Number(Term):
    kind = "number"
    is_plain = True
    column: Label

    @property
    def name(self) -> str:
        return self.column

    @property
    def number(self) -> str:
        return self.column

    @property
    def reads(self) -> tuple[Read, ...]:
        return ((self.column, None),)

    def values(self, cells: Cells) -> Floats:
        return cells.numbers(self.column)


class Level(Term):
    kind = "level"
    is_plain = True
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
    """One column of a spline or a polynomial. `Piecewise` explains the last three fields."""

    kind = "curve"
    column: Label
    label: str = Field(max_length=2 * MAX_LABEL_CHARS)
    unit: float = Field(gt=0)
    breaks: tuple[float, ...] = Field(max_length=100)
    pieces: tuple[tuple[float, ...], ...]

    @property
    def name(self) -> str:
        return self.label

    @property
    def curve_of(self) -> str:
        return self.column

    @property
    def reads(self) -> tuple[Read, ...]:
        return ((self.column, None),)

    @property
    def shape(self) -> Piecewise:
        return Piecewise(self.unit, self.breaks, self.pieces)

    def values(self, cells: Cells) -> Floats:
        return self.shape.at(cells.numbers(self.column))

    def expression(self, read: Callable[[Read], Expr]) -> Expr:
        return Expr(op="piecewise", args=(read(self.reads[0]),), numbers=self.shape.packed())

    @model_validator(mode="after")
    def _check(self) -> Self:
        Piecewise(self.unit, self.breaks, self.pieces)
        return self


class Interaction(Term):
    kind = "interaction"
    parts: tuple[SentTerm, ...] = Field(min_length=2, max_length=6)

    @property
    def name(self) -> str:
        return ":".join(part.name for part in self.parts)

    @property
    def factors(self) -> tuple[Term, ...]:
        return self.parts

    @property
    def reads(self) -> tuple[Read, ...]:
        return tuple(read for part in self.parts for read in part.reads)

    @property
    def scaled(self) -> bool:
        return any(part.scaled for part in self.parts)

    def values(self, cells: Cells) -> Floats:
        return np.asarray(reduce(np.multiply, (part.values(cells) for part in self.parts)))

    def expression(self, read: Callable[[Read], Expr]) -> Expr:
        return applied("*", *(part.expression(read) for part in self.parts))

    def renamed(self, name_of: Callable[[str], str]) -> Self:
        return self.but(parts=tuple(part.renamed(name_of) for part in self.parts))


def values_of(terms: Iterable[Term], cells: Cells) -> Iterator[Floats]:
    """Yield each term's values in turn. A factor that several interactions share is worked out once."""
    known: dict[str, Floats] = {}
    for term in terms:
        if len(term.factors) == 1:
            yield term.values(cells)
            continue
        for factor in term.factors:
            if factor.name not in known:
                known[factor.name] = factor.values(cells)
        yield reduce(np.multiply, (known[factor.name] for factor in term.factors))
