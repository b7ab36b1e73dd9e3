"""From parsed text to the typed tree. Whatever is not listed here is refused, with its place."""

from itertools import pairwise

from pydantic import ValidationError

from silofit_common.days import iso_day
from silofit_common.formula.syntax import COMPARISONS, Node, check_length, parse
from silofit_common.formula.tree import (
    FUNCTIONS,
    INFINITY,
    MAX_NODES,
    OF_A_DATE,
    QUOTED,
    Expr,
    applied,
    column_named,
    constant,
)
from silofit_common.names import as_number, listing, spell, suggestion, tidy

_CONSTANTS = {"TRUE": 1.0, "FALSE": 0.0, "Inf": INFINITY}
FACTORS = ("factor", "C", "as.factor", "ordered")
WHOLE_TERMS = ("scale", "poly", "bs", "ns", "relevel", "offset", "strata")
_KNOWN = (
    *FUNCTIONS,
    "pmin",
    "pmax",
    "is.na",
    "ifelse",
    "cut",
    "I",
    *OF_A_DATE,
    "difftime",
    "as.numeric",
    *FACTORS,
    *WHOLE_TERMS,
)

_DAYS_IN = {"secs": 1 / 86400, "mins": 1 / 1440, "hours": 1 / 24, "days": 1.0, "weeks": 7.0}


def parse_condition(text: str) -> Expr:
    check_length("--where", text)
    node = parse("--where", text)
    if (tree := tree_of(node)).kind not in ("truth", "column"):
        raise node.error("this is no condition. Write one such as age > 18.")
    return tree


def tree_of(node: Node) -> Expr:
    try:
        return _tree_of(node.bare)
    except ValidationError as error:
        raise node.error(error.errors()[0]["msg"].removeprefix("Value error, ") + ".") from None


def _tree_of(node: Node) -> Expr:
    if (value := literal(node)) is not None:
        return Expr(op="text", text=value) if isinstance(value, str) else constant(value)
    if node.kind in ("name", "quoted"):
        if node.kind == "name" and node.value == ".":
            raise node.error("a dot stands for all other columns, and can only be a term of its own.")
        return Expr(op="NA") if (node.kind, node.value) == ("name", "NA") else column_named(tidy(node.value))
    if node.kind == "prefix":
        inner = tree_of(node.args[0])
        return inner if node.value == "+" else applied("!" if node.value == "!" else "negative", inner)
    return _call(node) if node.kind == "call" else _chain(node)


def literal(node: Node) -> float | str | None:
    node = node.bare
    if node.kind == "prefix" and node.value == "-" and isinstance(inner := literal(node.args[0]), float):
        return -inner
    if node.kind == "number":
        return min(float(node.value.rstrip("L")), INFINITY)
    return node.value if node.kind == "text" else _CONSTANTS.get(node.value) if node.kind == "name" else None


def literals(node: Node) -> list[float | str]:
    """Read one value, c(...) of them, or a range such as 1:5."""
    node = node.bare
    if node.calls("c"):
        values = [value for each in node.args for value in literals(each)]
    elif node.marks == ("", ":") and node.kind == "chain":
        low, high = (whole_number(each, -(10**9), 10**9) for each in node.args)
        values = [float(each) for each in range(low, min(high, low + MAX_NODES) + 1)]
    elif (value := literal(node)) is not None:
        values = [value]
    else:
        raise node.error('expected a value, or values such as c(1, 2) or c("a", "b").')
    if not 0 < len(values) <= MAX_NODES:
        raise node.error(f"expected 1 to {MAX_NODES:,} values.")
    return values


def numbers_in(node: Node) -> tuple[float, ...]:
    if any(isinstance(each, str) for each in literals(node)):
        raise node.error("expected numbers.")
    return tuple(map(float, literals(node)))


def labels_in(node: Node) -> tuple[str, ...]:
    return tuple(tidy(each) if isinstance(each, str) else spell(each) for each in literals(node))


def whole_number(node: Node, low: int, high: int) -> int:
    if not isinstance(value := literal(node), float) or not value.is_integer() or not low <= value <= high:
        raise node.error(f"expected a whole number from {low:,} to {high:,}.")
    return int(value)


def switch(node: Node | None, default: bool) -> bool:
    if node is not None and (node.kind != "name" or node.value not in ("TRUE", "T", "FALSE", "F")):
        raise node.error("expected TRUE or FALSE.")
    return default if node is None else node.value[0] == "T"


def _chain(node: Node) -> Expr:
    if node.value in ("~", ":") or (node.value in (*COMPARISONS, "%in%") and len(node.args) > 2):
        raise node.args[1].error(f"'{node.value}' cannot stand before this. Join comparisons with & or |.")
    if node.value == "%in%":
        return Expr(
            op="%in%", args=(tree_of(node.args[0]),), labels=labels_in(node.args[1]), text=_quoting(node.args[1])
        )
    if node.value in ("==", "!="):
        return _equal(*node.args) if node.value == "==" else applied("!", _equal(*node.args))
    if node.value in COMPARISONS:
        return _ordered(node.value, *map(_operand, node.args))
    tree = _operand(node.args[0])
    for mark, each in zip(node.marks[1:], node.args[1:], strict=True):
        op = mark.replace("||", "|")
        tree = applied(op, *(tree.args if tree.op == op and op in "+*&|" else [tree]), _operand(each))
    return tree


def _operand(node: Node) -> Expr:
    """Read an operand. Where only a number can stand, text that spells a day is a date."""
    value = literal(node)
    day = iso_day(value) if isinstance(value, str) else None
    return tree_of(node) if day is None else Expr(op="date", numbers=(day,))


def _ordered(op: str, left: Expr, right: Expr) -> Expr:
    """Make a comparison. A column is compared with a date by its calendar day, whatever its time of day."""
    if "date" in (left.op, right.op):
        left, right = (applied("as.Date", each) if each.op == "column" else each for each in (left, right))
    return applied(op, left, right)


def _equal(left: Node, right: Node) -> Expr:
    if literal(left) is not None:
        left, right = right, left
    if any((each.kind, each.value) == ("name", "NA") for each in (left, right)):
        raise left.error("nothing equals NA. Write is.na(x), or !is.na(x).")
    if (value := literal(right)) is None or (left.bare.kind == "call" and _operand(right).op == "date"):
        return _ordered("==", _operand(left), _operand(right))
    # A file may spell TRUE as a word or as 1.
    spelled = (right.bare.value,) * (right.bare.kind == "name" and value in (0, 1))
    spelled += {"TRUE": ("1",), "FALSE": ("0",)}.get(str(value).upper(), ())
    return Expr(op="is", args=(tree_of(left),), labels=(*labels_in(right), *spelled), text=_quoting(right))


def _quoting(node: Node) -> str:
    return QUOTED if any(isinstance(each, str) and as_number(each) is not None for each in literals(node)) else ""


def _call(node: Node) -> Expr:
    name = node.value
    if name == "log" and "base" in (given := node.arguments("x", "base")):
        return applied("/", applied(name, tree_of(given["x"])), applied(name, tree_of(given["base"])))
    if name in OF_A_DATE:
        inner = _operand(node.arguments("x")["x"])
        return inner if (name, inner.op) == ("as.Date", "date") else applied(name, inner)
    if name == "difftime":
        return _difference(node.arguments("time1", "time2", "units", needed=2))
    if name in (*FUNCTIONS, "is.na", "as.numeric", "I"):
        inner = tree_of(node.arguments("x")["x"])
        return inner if name == "I" else applied(name, inner)
    if name == "ifelse":
        given = node.arguments("test", "yes", "no", needed=3)
        return applied(name, tree_of(given["test"]), tree_of(given["yes"]), tree_of(given["no"]))
    if name in ("pmin", "pmax"):
        return _extreme(name, node.arguments("x", "y", "na.rm", needed=2))
    if name in FACTORS:
        return _factor(node.arguments("x", "levels", "labels", "ordered"))
    if name == "cut":
        return _cut(node.arguments("x", "breaks", "labels", "include.lowest", "right", needed=2))
    if name == "cbind":
        raise node.error("cbind(hits, misses) can only be the outcome of --family binomial.")
    if name == "Surv":
        raise node.error("Surv(time, status) can only be the outcome.")
    if name == "cluster":
        raise node.error("for errors that allow for clusters, give --cluster COLUMN.")
    if name in WHOLE_TERMS:
        raise node.error(f"{name}() must be a whole term of a formula, and not part of an expression.")
    raise node.error(
        f"there is no function '{name[:50]}'.{suggestion(name[:50], _KNOWN)} There are {listing(_KNOWN, 40)}."
    )


def _extreme(name: str, given: dict[str, Node]) -> Expr:
    """Make pmin or pmax. With na.rm, it is the other value where one is missing."""
    x = _operand(given["x"])
    y = _operand(given["y"])
    both = applied(name, x, y)
    if not switch(given.get("na.rm"), False):
        return both
    return applied("ifelse", applied("is.na", x), y, applied("ifelse", applied("is.na", y), x, both))


def _difference(given: dict[str, Node]) -> Expr:
    days = applied("-", _operand(given["time1"]), _operand(given["time2"]))
    unit = str(literal(given["units"])) if "units" in given else "days"
    if unit not in _DAYS_IN:
        raise given["units"].error(f"the units are {listing(_DAYS_IN)}. For years, divide the days by 365.25.")
    return days if unit == "days" else applied("/", days, constant(_DAYS_IN[unit]))


def _factor(given: dict[str, Node]) -> Expr:
    if "levels" in given and given["levels"].calls("Treatment"):
        raise given["levels"].error('to choose the reference level, write relevel(x, "low"), or give --reference.')
    levels = labels_in(given["levels"]) if "levels" in given else ()
    factor = Expr(op="factor", args=(tree_of(given["x"]),), labels=levels)
    return Expr(op="relabel", args=(factor,), labels=labels_in(given["labels"])) if "labels" in given else factor


def _cut(given: dict[str, Node]) -> Expr:
    breaks = tuple(sorted(numbers_in(given["breaks"])))
    if len(breaks) < 2:
        raise given["breaks"].error("give the breaks, such as c(0, 40, Inf). Equal widths would show the extremes.")
    right = switch(given.get("right"), True)
    lowest = switch(given.get("include.lowest"), False)
    ends = [spell(each) if abs(each) < INFINITY else "Inf" if each > 0 else "-Inf" for each in breaks]
    labels = [f"({low},{high}]" if right else f"[{low},{high})" for low, high in pairwise(ends)]
    if lowest and right:
        labels[0] = "[" + labels[0][1:]
    elif lowest:
        labels[-1] = labels[-1][:-1] + "]"
    return Expr(
        op="cut",
        args=(tree_of(given["x"]),),
        text=("[]" if lowest else "(]") if right else "[)" + "]" * lowest,
        numbers=breaks,
        labels=labels_in(given["labels"]) if "labels" in given else tuple(labels),
    )
