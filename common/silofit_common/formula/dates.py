"""What may be done with dates. They are evaluated as days, so anything else would give a number that means nothing."""

from collections.abc import Callable

from silofit_common.days import iso_day
from silofit_common.errors import InputError
from silofit_common.formula.tree import OF_A_DATE, Expr

HOW_TO_USE_DATES = "Use a difference in days, such as I(left - admitted), or year(admitted)"
_OF_TWO_ALIKE = ("<", "<=", ">", ">=", "==", "pmin", "pmax", "ifelse")


def is_date(tree: Expr, holds_dates: Callable[[str], bool]) -> bool:
    """Return whether the tree's value is a date. Raises InputError for what R would refuse to do with dates."""
    if not tree.args:
        return tree.op == "date" or (tree.op == "column" and holds_dates(tree.text))
    dated = [is_date(each, holds_dates) for each in tree.args]
    if tree.op in OF_A_DATE:
        if not dated[0]:
            raise InputError(f"{tree.op}() needs a date, and {tree.args[0]} is none. Dates look like 2020-03-01.")
        return tree.op == "as.Date"
    if not any(dated) or tree.op in ("is.na", "as.numeric", "factor", "propensity"):
        return False
    if tree.op in ("is", "%in%"):
        if any(iso_day(label) is None for label in tree.labels):
            raise _compared_with_no_date(tree)
        return False
    if tree.op in _OF_TWO_ALIKE:
        if not all(found or each.op == "NA" for each, found in zip(tree.args[-2:], dated[-2:], strict=True)):
            raise _compared_with_no_date(tree)
        return tree.kind == "number"
    if tree.op == "-" and dated[0]:
        return not dated[1]
    if tree.op == "+" and sum(dated) == 1:
        return True
    raise InputError(f"{tree} does arithmetic on a date. {HOW_TO_USE_DATES}.")


def _compared_with_no_date(tree: Expr) -> InputError:
    return InputError(
        f'{tree} has a date beside something that is none. Write a date in quotes, as in "2020-03-01", or use year().'
    )
