"""Values with names, so that a query works each one out once for a row.

A guard repeats its operand, so nested guards would make a query grow exponentially. SQLite also refuses deep nesting.
"""

import re
from dataclasses import dataclass

from silofit.predict.sql.syntax import refusal

MAX_WIDTH = 1600  # PostgreSQL allows 1,664 columns in a SELECT
_QUOTED_OR_NAME = re.compile(r"""'[^']*'|"[^"]*"|\b([a-z]+_\d+)\b""")


@dataclass(frozen=True)
class _Named:
    sql: str
    uses: tuple[str, ...]
    step: int


class Steps:
    def __init__(self) -> None:
        self._named: dict[str, _Named] = {}
        self._name_of: dict[str, str] = {}

    def name(self, what: str, sql: str) -> str:
        """Return a name that stands for this expression. `what` is a word in lower case, for whoever reads it."""
        if sql in self._named:
            return sql
        if sql not in self._name_of:
            self._name_of[sql] = name = f"{what}_{len(self._named) + 1}"
            self._named[name] = self._placed(sql)
        return self._name_of[sql]

    def _placed(self, sql: str) -> _Named:
        uses = tuple(dict.fromkeys(filter(None, _QUOTED_OR_NAME.findall(sql))))
        return _Named(sql, uses, 1 + max((self._named[name].step for name in uses), default=0))

    def subquery(self, result: str) -> str:
        """Return a subquery of one row and one column. Each of its steps passes on only what a later one needs."""
        last = self._placed(result)
        needed = last.uses
        selects: list[str] = []
        for step in range(last.step - 1, 0, -1):
            if len(needed) > MAX_WIDTH:
                raise refusal(f"it needs over {MAX_WIDTH:,} values at once, which is more than PostgreSQL allows")
            new = {name: self._named[name] for name in needed if self._named[name].step == step}
            kept = [name for name in needed if name not in new]
            lines = [", ".join(kept)] * bool(kept) + [f"{each.sql} AS {name}" for name, each in new.items()]
            columns = ",\n      ".join(lines)
            source = f"FROM step{step - 1} " * (step > 1)
            # LIMIT and OFFSET keep a database from pasting each expression in wherever its name stands.
            selects.insert(0, f"step{step} AS (\n    SELECT {columns}\n    {source}LIMIT 1 OFFSET 0)")
            needed = tuple(dict.fromkeys([*kept, *(name for each in new.values() for name in each.uses)]))
        if not selects:
            return result
        steps = ",\n  ".join(selects)
        return f"(\n  WITH {steps}\n  SELECT {result}\n  FROM step{last.step - 1}\n)"
