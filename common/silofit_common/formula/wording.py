"""A condition as a table's caption would give it."""

from collections.abc import Callable

from silofit_common.formula.tree import Expr
from silofit_common.names import plain_level

_JOINING = {"&": " and ", "|": " or "}
_COMPARING = {"<": "<", "<=": "≤", ">": ">", ">=": "≥", "==": "="}


def condition_in_words(tree: Expr, label_of: Callable[[str], str] = str) -> str:
    """Such as "cause = stroke or bleed". `label_of` gives the name to print for a column."""

    def words(part: Expr) -> str:
        if part.op == "column":
            return label_of(part.text)
        if part.op in ("as.Date", "factor"):
            return words(part.args[0])
        if part.op in ("is", "%in%"):
            levels = part.labels[:1] if part.op == "is" else part.labels
            return f"{words(part.args[0])} = {' or '.join(dict.fromkeys(map(plain_level, levels)))}"
        if part.op == "is.na":
            return f"{words(part.args[0])} is missing"
        if part.op == "!":
            return negated(part.args[0])
        if part.op in _COMPARING:
            return f"{words(part.args[0])} {_COMPARING[part.op]} {words(part.args[1])}"
        if part.op in _JOINING:
            return _JOINING[part.op].join(
                f"({words(each)})" if each.op in _JOINING else words(each) for each in part.args
            )
        return str(part.respelled(label_of))

    def negated(part: Expr) -> str:
        if part.op == "is.na":
            return f"{words(part.args[0])} is recorded"
        return words(part).replace(" = ", " ≠ ", 1) if part.op == "is" else f"not ({words(part)})"

    return words(tree)
