"""The terms of a design. Each gives one column of it, in the data's own units, from the cells of some rows."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Protocol

from pydantic import PlainSerializer, PlainValidator

from silofit_common.arrays import Floats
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
    scaled: ClassVar[bool] = True  # whether the job's scaler applies to it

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
    scaled = False

    column: Label
    level: Label

    @property
    def name(self) -> str:
        return f"{self.column}={self.level}"

    @property
    def reads(self) -> tuple[Read, ...]:
        return ((self.column, self.level),)

    def values(self, cells: Cells) -> Floats:
        return cells.is_level(self.column, self.level)


TERMS: Registry[type[Term]] = Registry(number=f"{__name__}:Number", level=f"{__name__}:Level")


def _take_term(value: Any) -> Term:
    if isinstance(value, Term):
        return value
    if not isinstance(value, dict) or not isinstance(kind := value.get("kind"), str) or kind not in TERMS:
        raise ValueError("is no kind of term that is installed here")
    return TERMS[kind].model_validate({field: each for field, each in value.items() if field != "kind"})


# A term inside a plan, or inside another term.
SentTerm = Annotated[
    Term, PlainValidator(_take_term), PlainSerializer(lambda term: {"kind": term.kind} | term.model_dump(mode="json"))
]
