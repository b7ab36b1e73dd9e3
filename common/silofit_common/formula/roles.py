"""What an expression does with each column that it reads. The sites must agree on a column as far as that goes."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from silofit_common.formula.tree import OF_LEVELS, QUOTED, Expr
from silofit_common.names import as_number

# Of a column that is read for its "gaps", only the missing cells matter.
Role = Literal["number", "category", "compared", "gaps"]


class Reading(NamedTuple):
    column: str
    role: Role
    values: tuple[str, ...] = ()  # that it is compared with
    is_quoted: bool = False  # a number among those is in quotes, so the column holds codes

    @property
    def words(self) -> list[str]:
        """A file may spell TRUE and FALSE as numbers."""
        return [each for each in self.values if as_number(each) is None and each.upper() not in ("TRUE", "FALSE")]

    @property
    def goes_by_code(self) -> bool:
        """Whether the result depends on the numbers behind a column's value labels."""
        return self.role == "number" or any(as_number(each) is not None for each in self.values)


def readings(tree: Expr, role: Role = "number", values: tuple[str, ...] = ()) -> Iterator[Reading]:
    """Yield what the tree does with each column. `role` is that of the whole tree's value."""
    if tree.op == "column":
        yield Reading(tree.text, role, values)
    elif tree.op in ("is", "%in%"):
        for each in readings(tree.args[0], "compared", tree.labels):
            yield each._replace(is_quoted=True) if tree.text == QUOTED and tree.args[0].op == "column" else each
    elif tree.op == "is.na":
        yield from readings(tree.args[0], "gaps")
    elif tree.op in ("factor", "relabel", *OF_LEVELS):
        yield from readings(tree.args[0], "category", tree.labels if tree.op == "factor" else values)
    elif tree.op == "propensity":  # its last part only reads the others again
        yield from (each for part in tree.args[:-1] for each in readings(part))
    elif tree.op == "ifelse" and tree.kind == "text":
        test, *branches = tree.args
        yield from readings(test)
        yield from (each for branch in branches for each in readings(branch, "category"))
    else:
        yield from (each for part in tree.args for each in readings(part))
