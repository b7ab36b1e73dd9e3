"""A data dictionary: the columns that a consortium has agreed on. Each site holds its own file to it."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Literal, Self

import numpy as np
import tomli_w
from pydantic import BaseModel, ConfigDict, ValidationError

from silofit_client.tables.column import Column
from silofit_client.tables.table import Table
from silofit_common.errors import InputError, first_problem
from silofit_common.files import read_toml
from silofit_common.limits import MAX_LABEL_CHARS, MAX_LEVELS
from silofit_common.names import counted, listing, suggestion

PREFACE = """\
# Fill in the units and labels, and set each range to what is plausible. A range or a list of levels may be left out.
# A site holds its file to this with: silofit check FILE --dictionary THIS_FILE

"""


class Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    type: Literal["number", "category", "text", "date"]
    label: str = ""
    unit: str = ""
    min: float | None = None
    max: float | None = None
    levels: list[str] | None = None

    @classmethod
    def of(cls, column: Column) -> Self:
        label = column.label or ""
        if column.kind in ("number", "mixed", "empty"):
            values = column.numbers[np.isfinite(column.numbers)]
            low, high = _widened(values.min(), values.max()) if len(values) and not column.problem else (None, None)
            return cls(type="number", label=label, min=low, max=high)
        if column.kind == "date" or column.distinct() > min(MAX_LEVELS, max(10, len(column.numbers) / 3)):
            return cls(type="date" if column.kind == "date" else "text", label=label)  # such as names: none is listed
        return cls(type="category", label=label, levels=column.categories.labels)

    def breaches(self, table: Table, column: Column) -> list[str]:
        name = column.name
        if self.type == "number" and (wrong := column.is_word & (column.coded is None)).any():
            trouble = "is not a number"
            cure = f"Give --recode {name}:OLD=NEW or --na"
        elif self.type == "date" and column.kind not in ("date", "empty"):
            return [f"Column '{name}' should hold dates."]
        elif self.levels is not None:
            wrong = ~np.isin(column.categories.codes, [-1, *map(column.categories.code_of, self.levels)])
            trouble = f"is not among the levels {listing(self.levels)}"
            cure = f"Give --recode {name}:OLD=NEW or --na"
        else:
            low = -math.inf if self.min is None else self.min
            high = math.inf if self.max is None else self.max
            wrong = (column.numbers < low) | (column.numbers > high)
            trouble = f"is outside {low:g} to {high:g} {self.unit}"
            cure = f"For another unit give --multiply {name}=FACTOR, and for a missing code --na"
        if not wrong.any():
            return []
        row = int(wrong.argmax())
        return [
            f"Row {table.places[row]}, column '{name}': '{column.cell(row)[:80]}' {trouble.strip()} "
            f"({counted(int(wrong.sum()), 'such cell')}). {cure}."
        ]


def _widened(low: float, high: float) -> tuple[float, float]:
    """Return a round range with room for other sites' values, so that it shows nobody's own."""
    reach = (high - low) / 2 or abs(high) or 1.0
    step = 10.0 ** math.floor(math.log10(reach))
    below = math.floor((low - reach) / step) * step
    above = math.ceil((high + reach) / step) * step
    return float(f"{max(below, 0.0) if low >= 0 else below:.12g}"), float(f"{above:.12g}")


class Dictionary(BaseModel):
    model_config = ConfigDict(extra="forbid")

    columns: dict[str, Entry]

    @classmethod
    def of(cls, table: Table) -> Self:
        return cls(columns={column.name: Entry.of(column) for column in table.columns.values()})

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls.model_validate(read_toml(path))
        except ValidationError as error:
            raise InputError(f"{path} is not a data dictionary ({first_problem(error)}).") from None

    def to_toml(self) -> str:
        entries = {
            name: entry.model_dump(exclude_none=True, exclude=set() if entry.type == "number" else {"unit"})
            for name, entry in self.columns.items()
        }
        return PREFACE + tomli_w.dumps({"columns": entries})

    def breaches(self, table: Table) -> list[str]:
        found = []
        for name, entry in self.columns.items():
            if name in table:
                found += entry.breaches(table, table[name])
            else:
                found.append(f"There is no column '{name}'.{suggestion(name, table.names)} Give --rename OLD={name}.")
        return found

    def hold(self, table: Table) -> Table:
        """Return the table with the dictionary applied. Raises InputError with all that does not fit."""
        if breaches := self.breaches(table):
            raise InputError("\n  ".join([f"{table.origin} does not fit the dictionary.", *breaches[:30]]))
        return self.applied(table)

    def applied(self, table: Table) -> Table:
        """Return the table with the dictionary's labels and categories."""
        columns = {}
        for name, entry in self.columns.items():
            column = table[name]
            label = f"{entry.label or column.label or ''} {f'({entry.unit})' * bool(entry.unit)}".strip()
            if entry.type == "number" and column.coded is not None:
                column = Column(column.name, column.coded)
            columns[name] = replace(column, label=label[:MAX_LABEL_CHARS], typed_category=entry.type == "category")
        return table.changed(columns)
