"""The typed tree that a site evaluates, row by row. Its operations are a closed list."""

import json
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import Literal, Self

from pydantic import Field, model_validator

from silofit_common.days import iso_text
from silofit_common.fields import Label
from silofit_common.limits import MAX_LEVELS
from silofit_common.maths.piecewise import Piecewise
from silofit_common.names import spell
from silofit_common.packet import Packet

MAX_NODES = 1000
MAX_HEIGHT = 40
INFINITY = 1e308  # JSON has none
Kind = Literal["number", "truth", "text", "column"]  # a column is whichever its cells are
FUNCTIONS = ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs", "floor")

ESTIMANDS = ("ate", "att", "overlap", "matching")
OF_A_DATE = ("as.Date", "year", "month")
# For each operation: the fewest and the most operands, and what it gives. None is what its operands give.
_SIGNATURES: dict[str, tuple[int, int, Kind | None]] = {
    "column": (0, 0, "column"),
    "number": (0, 0, "number"),
    "text": (0, 0, "text"),
    "NA": (0, 0, "column"),
    **dict.fromkeys((*FUNCTIONS, "negative"), (1, 1, "number")),
    "piecewise": (1, 1, "number"),  # users cannot write this. It is a fitted model's spline or polynomial
    "propensity": (2, MAX_NODES, "number"),  # nor these two, which `propensity.py` explains
    "by_site": (0, 0, "number"),
    "date": (0, 0, "number"),  # in days, as all dates are. `dates.py` checks what is done with them
    **dict.fromkeys((*OF_A_DATE, "as.numeric"), (1, 1, "number")),
    **dict.fromkeys(("-", "/", "^", "pmin", "pmax"), (2, 2, "number")),
    **dict.fromkeys(("+", "*"), (2, MAX_NODES, "number")),
    **dict.fromkeys(("<", "<=", ">", ">=", "=="), (2, 2, "truth")),
    **dict.fromkeys(("&", "|"), (2, MAX_NODES, "truth")),
    # `is` and `%in%` look for their labels. They differ as R's == and %in% do, where a cell is missing.
    **dict.fromkeys(("!", "is", "%in%", "is.na"), (1, 1, "truth")),
    "ifelse": (3, 3, None),
    "cut": (1, 1, "text"),
    "factor": (1, 1, "text"),
    "relabel": (1, 1, "text"),  # its labels are new names for those of the factor in it
    "event": (1, 1, "number"),  # 1 for its label. Until that is agreed, for any level but the site's first
    "place": (1, 1, "number"),  # of the level among its labels, from 0. Until they are agreed, among the site's own
}
OF_LEVELS = ("event", "place")  # these turn the levels of an outcome into numbers
QUOTED = "quoted"  # the text of `is` and `%in%` if they look for a number in quotes, as in stage == "2"
_TAKES_TEXT = ("is", "%in%", "is.na", "factor", "relabel", "propensity", *OF_LEVELS)
_CLOSED = ("(]", "[]", "[)", "[)]")  # which ends of its intervals `cut` includes; the longer forms close the last gap


class Expr(Packet):
    op: Label
    args: tuple["Expr", ...] = ()
    text: Label = ""  # a column's name, a literal, or the ends of `cut`
    numbers: tuple[float, ...] = Field(default=(), max_length=MAX_LEVELS + 1)
    labels: tuple[Label, ...] = Field(default=(), max_length=MAX_NODES)

    @cached_property
    def kind(self) -> Kind:
        return _SIGNATURES[self.op][2] or ("text" if any(each.kind == "text" for each in self.args) else "number")

    @cached_property
    def _extent(self) -> tuple[int, int]:
        below = [each._extent for each in self.args]
        return 1 + sum(nodes for nodes, _ in below), 1 + max((height for _, height in below), default=0)

    def walk(self) -> Iterator["Expr"]:
        yield self
        for each in self.args:
            yield from each.walk()

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(each.text for each in self.walk() if each.op == "column"))

    def respelled(self, spelling: Callable[[str], str]) -> "Expr":
        if self.op == "column":
            return column_named(spelling(self.text))
        return self.but(args=tuple(each.respelled(spelling) for each in self.args))

    def __str__(self) -> str:
        """Write it in R's manner, for a site's own records. It is never parsed."""
        parts = [*map(str, self.args), *map(spell, self.numbers), *map(json.dumps, self.labels)]
        if self.op == "date":
            return json.dumps(iso_text(self.numbers[0]))
        if not self.args:
            return {"column": self.text, "text": json.dumps(self.text), "NA": "NA"}.get(self.op) or "".join(parts)
        if self.op in ("is", "%in%"):
            return f"({parts[0]} %in% c({', '.join(parts[1:])}))"
        is_infix = len(parts) > 1 and not self.op[0].isalpha()
        return f"({f' {self.op} '.join(parts)})" if is_infix else f"{self.op}({', '.join(parts)})"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.op not in _SIGNATURES or not _SIGNATURES[self.op][0] <= len(self.args) <= _SIGNATURES[self.op][1]:
            raise ValueError("this is no operation that is known here")
        if self._extent[0] > MAX_NODES or self._extent[1] > MAX_HEIGHT:
            raise ValueError(f"an expression may have {MAX_NODES:,} parts, nested {MAX_HEIGHT} deep")
        numeric = () if self.op in _TAKES_TEXT else self.args[:1] if self.op == "ifelse" else self.args
        if any(each.kind == "text" for each in numeric):
            raise ValueError('text can only be compared with ==, != or %in%. A date is written as "2020-03-01"')
        if self.op in ("number", "date") and len(self.numbers) != 1:
            raise ValueError("a number has no value")
        if self.op == "date" and not abs(self.numbers[0]) < 1e7:
            raise ValueError("a date is out of range")
        if self.op == "relabel" and not (self.args[0].op == "factor" and len(self.args[0].labels) == len(self.labels)):
            raise ValueError("factor() needs levels, and one label for each")
        if self.op == "by_site" and len(self.labels) != len(self.numbers):
            raise ValueError("each site needs one number")
        if self.op == "propensity" and self.text not in ESTIMANDS:
            raise ValueError("these weights have no estimand")
        if self.op == "piecewise":
            Piecewise.unpacked(self.numbers)
        if self.op == "cut" and not (
            self.text in _CLOSED
            and len(set(self.labels)) == len(self.labels) == len(self.numbers) - 1 > 0
            and all(low < high for low, high in pairwise(self.numbers))
        ):
            raise ValueError("cut() needs different breaks, and a different label for each interval")
        return self


def column_named(name: str) -> Expr:
    return Expr(op="column", text=name)


def constant(value: float) -> Expr:
    return Expr(op="number", numbers=(value,))


def applied(op: str, *args: Expr) -> Expr:
    return Expr(op=op, args=args)
