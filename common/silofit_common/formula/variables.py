"""The variables of a formula: what stands between its operators, such as `age`, `factor(ward)` or `ns(age, 3)`."""

from dataclasses import dataclass, field, replace
from typing import Literal

from silofit_common.formula.expressions import labels_in, literal, numbers_in, switch, tree_of, whole_number
from silofit_common.formula.syntax import Node
from silofit_common.formula.tree import Expr, column_named
from silofit_common.limits import LARGEST_MAGNITUDE, MAX_LABEL_CHARS

MAX_CURVE_COLUMNS = 30
MAX_DEGREE = 10


@dataclass(frozen=True)
class Shape:
    """Several columns from one number. What it leaves open comes from pooled sums."""

    family: Literal["poly", "raw", "bs", "ns"]
    columns: int
    degree: int = 3
    knots: tuple[float, ...] | None = None
    boundary: tuple[float, ...] | None = None

    @property
    def inner_knots(self) -> int:
        return {"bs": self.columns - self.degree, "ns": self.columns - 1}.get(self.family, 0)


@dataclass(frozen=True)
class Variable:
    """Two are the same if they mean the same, however they were typed."""

    name: str = field(compare=False)
    feature: str = field(compare=False)  # the name of the column that a site works out for it
    tree: Expr
    is_factor: bool = False  # a plain column that is not marked may still hold text
    reference: str | None = None
    reference_place: int | None = None  # among the levels, from 1, as in relevel(x, 2)
    shape: Shape | None = None
    scale: tuple[bool, bool] | None = None  # whether to centre, and whether to divide

    @property
    def is_column(self) -> bool:
        return self.tree.op == "column" and not self.scale

    @property
    def order(self) -> tuple[str, ...]:
        """Of its levels, where that is not the sorted order."""
        tree = self.tree
        while tree.op == "factor" and not tree.labels:  # as in R, factor() keeps the order that it is given
            tree = tree.args[0]
        return tree.labels if tree.op in ("cut", "factor", "relabel") else ()


def variable_named(column: str) -> Variable:
    return Variable(column, column, column_named(column))


def variable_of(node: Node) -> Variable:
    node = node.bare
    if len(name := node.typed) > MAX_LABEL_CHARS:
        raise node.error(f"a term may have {MAX_LABEL_CHARS} characters.")
    if node.calls("relevel"):
        given = node.arguments("x", "ref", needed=2)
        if (inner := variable_of(given["x"])).shape or inner.scale:
            raise node.error("relevel() takes a category.")
        if isinstance(literal(given["ref"]), float) and given["ref"].bare.kind == "number":
            place = whole_number(given["ref"], 0, 10**9)
            return replace(inner, is_factor=True, reference=None, reference_place=place)
        return replace(inner, is_factor=True, reference=labels_in(given["ref"])[0], reference_place=None)
    if node.calls("scale"):
        given = node.arguments("x", "center", "scale")
        how = switch(given.get("center"), True), switch(given.get("scale"), True)
        return Variable(name, name, _numeric(given["x"]).tree, scale=how)
    if node.calls("poly", "bs", "ns"):
        given, shape = _polynomial(node) if node.value == "poly" else _spline(node)
        return replace(_numeric(given["x"]), name=name, shape=shape)
    tree = tree_of(node)
    if not tree.columns:
        raise node.error("a term needs a column. A name goes in `backticks`, not in quotes.")
    if tree.op == "factor" and tree.args[0].op == "column":
        name = tree.args[0].text
        return Variable(name, name, tree if tree.labels else tree.args[0], is_factor=True)
    return Variable(name, tree.text if tree.op == "column" else name, tree, is_factor=tree.kind in ("text", "truth"))


def _numeric(node: Node) -> Variable:
    if (inner := variable_of(node)).is_factor or inner.shape or inner.scale:
        raise node.error("expected a number here: a column, or an expression such as log(age).")
    return inner


def _polynomial(node: Node) -> tuple[dict[str, Node], Shape]:
    given = node.arguments("x", "degree", "raw")
    degree = whole_number(given["degree"], 1, MAX_DEGREE) if "degree" in given else 1
    return given, Shape("raw" if switch(given.get("raw"), False) else "poly", degree, degree)


def _spline(node: Node) -> tuple[dict[str, Node], Shape]:
    natural = node.value == "ns"
    given = node.arguments("x", "df", "knots", *(() if natural else ["degree"]), "Boundary.knots")
    degree = whole_number(given["degree"], 1, 5) if "degree" in given else 3
    knots, boundary = (tuple(sorted(numbers_in(given[n]))) if n in given else None for n in ("knots", "Boundary.knots"))
    fewest = 1 if natural else degree
    columns = whole_number(given["df"], fewest, MAX_CURVE_COLUMNS) if "df" in given else fewest
    if knots is not None and (columns := fewest + len(knots)) > MAX_CURVE_COLUMNS:
        raise given["knots"].error(f"a spline may have {MAX_CURVE_COLUMNS} columns.")
    if any(abs(each) > LARGEST_MAGNITUDE for each in (*(knots or ()), *(boundary or ()))):
        raise node.error("a knot is too large.")
    if boundary and (
        len(set(boundary)) != 2 or len(boundary) != 2 or any(not boundary[0] < k < boundary[1] for k in knots or ())
    ):
        raise given["Boundary.knots"].error("expected two different numbers, with all the knots between them.")
    return given, Shape("ns" if natural else "bs", columns, degree, knots, boundary)
