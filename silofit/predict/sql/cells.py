"""A table's cells in SQL, as `predict` reads and cleans them.

The query does not know a column's type. So it reads each cell by its text, as a number, as a word or as missing.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from silofit.predict.sql.spelling import folded, folded_cell, spaces_in
from silofit.predict.sql.steps import Steps
from silofit.predict.sql.syntax import IN_SQLITE, case, double, identifier, number, refusal, text, texts
from silofit_client.tables.column import LONG
from silofit_client.tables.options import MISSING_MARKERS, SPREADSHEET_ERRORS
from silofit_common.days import iso_day
from silofit_common.design.schema import ColumnSchema
from silofit_common.fields import by_column, recodings
from silofit_common.names import as_number, key
from silofit_common.results.model import ModelFile

ROW = "scored"  # what the query calls the table
_DIGITS = "'0123456789'"


@dataclass(frozen=True)
class Cell:
    """A cell is missing if it has neither a number nor a word. One with a value label, or a code, has both."""

    steps: Steps
    column: str
    number: str
    word: str
    cased: bool = False  # letter case tells its levels apart
    as_spelled: bool = False  # 0389 is not 389

    @property
    def is_missing(self) -> str:
        return f"({self.number} IS NULL AND {self.word} IS NULL)"

    @property
    def is_no_number(self) -> str:
        return f"({self.number} IS NULL AND {self.word} IS NOT NULL)"

    def is_each(self, values: Sequence[str], *, or_single: bool = False) -> list[str]:
        """Return for each value the condition that the cell is it. With `or_single`, it may have become a float32."""
        # In capitals, INF is a level's code.
        numbers = {} if self.as_spelled else {value: as_number(value) for value in values if value != "INF"}
        words = [value for value in values if numbers.get(value) is None]
        word = folded_cell(self.steps, self.word, words, self.cased) if words else self.word

        def condition(value: str) -> str:
            if iso_day(value) is not None:
                raise refusal(f"it looks for the date {value} in '{self.column}', and databases share no date type")
            if (found := numbers.get(value)) is None:
                return f"{word} = {text(folded(value, self.cased))}"
            if math.isinf(found):
                signs = ("", "+") if found > 0 else ("-",)
                return f"lower({self.word}) IN {texts(sign + name for sign in signs for name in ('inf', 'infinity'))}"
            if abs(found) >= LONG and value.strip().isdecimal():
                raise refusal(
                    f"'{value}' in '{self.column}' is too long for a number, and the column is not in --codes"
                )
            forms = [found, float(np.float32(found))] if or_single and abs(found) < 1e38 else [found]
            return f"{self.number} IN ({', '.join(map(number, dict.fromkeys(forms)))})"

        return [condition(value) for value in values]

    def holds_each(self, values: Sequence[str]) -> list[str]:
        """Return the conditions of `Column.holding`, by which comparisons, --na and --recode find cells."""
        return self.is_each(values, or_single=True)


def _finite_number(value: str) -> float | None:
    found = as_number(value)
    return found if found is not None and math.isfinite(found) else None


def cell_of(steps: Steps, model: ModelFile, column: str) -> Cell:
    schema = model.column_schema.get(column) or ColumnSchema(type="words" if column in model.levels else "number")
    if "date" in (schema.type, model.column_types.get(column)):
        raise refusal(f"column '{column}' holds dates, and SQLite and PostgreSQL share no date type")
    cleaning = model.cleaning
    cell = _read(steps, column, _markers(model, schema), key(column) in map(key, cleaning.codes))
    cell = replace(cell, cased=key(column) in map(key, cleaning.keep_case))
    changes = recodings(cleaning.recode).get(key(column), {})
    if schema.codes:
        if cell.as_spelled or any(changes.values()) or any(as_number(label) is not None for label in schema.codes):
            raise refusal(f"column '{column}' has value labels that are recoded, are numbers, or are under --codes")
        cell = _labelled(cell, schema)
    gaps = by_column(cleaning.na).get(key(column), [])
    return _recoded(_recoded(cell, dict.fromkeys(gaps, "")), changes)


def _markers(model: ModelFile, schema: ColumnSchema) -> list[str]:
    """Return the texts that mean missing. Among words, one that the model knows as a level does not."""
    known = {level.lower() for levels in model.levels.values() for level in levels if schema.type == "words"}
    return [each for each in MISSING_MARKERS if each not in known or each in ("", *SPREADSHEET_ERRORS)]


def _read(steps: Steps, column: str, markers: list[str], as_spelled: bool) -> Cell:
    stored = f"{ROW}.{identifier(column)}"  # SQLite would take a bare name that it cannot find for a text
    spaces = spaces_in(steps)
    trimmed = steps.name("text", f"trim(CAST({stored} AS TEXT), {spaces})")
    unquoted = [
        (f"""{trimmed} LIKE '"%"'""", f"trim(substr({trimmed}, 2, length({trimmed}) - 2), {spaces})"),
        (f"substr({trimmed}, 1, 2) IN {texts(chr(39) + each for each in '-=+@')}", f"substr({trimmed}, 2)"),
    ]
    spelled = steps.name("text", case(unquoted, trimmed))
    # SQLite's text of a double has only 15 digits, and PostgreSQL casts no boolean to a double. NAME gets round both:
    # it is a text of up to 63 bytes to PostgreSQL, and a type of number to SQLite.
    whole = f"CAST({stored} AS NAME)"
    is_as_stored = f"{spelled} = CAST({whole} AS TEXT)"
    exact = case([(is_as_stored, double(whole))], double(spelled))
    readings = [(_spells_a_number(steps, spelled), exact)]
    readings += [(f"lower({spelled}) = '{word}'", value) for word, value in (("true", "1.0"), ("false", "0.0"))]
    value = steps.name("number", case(readings))
    word = case([(f"{value} IS NULL AND lower({spelled}) NOT IN {texts(markers)}", spelled)])
    if as_spelled:
        codes = [(f"lower({spelled}) = 'true'", "'1'"), (f"lower({spelled}) = 'false'", "'0'")]
        is_whole_double = f"{IN_SQLITE} AND {is_as_stored} AND {spelled} LIKE '%.0'"  # its code is 1, and not 1.0
        codes.append((is_whole_double, f"substr({spelled}, 1, length({spelled}) - 2)"))
        word = case([*codes, (f"{value} IS NOT NULL", f"ltrim({spelled}, '+')")], word)
    return Cell(steps, column, value, steps.name("word", word), as_spelled=as_spelled)


def _spells_a_number(steps: Steps, cell: str) -> str:
    """Return whether the text is a number such as -1.5e3. PostgreSQL ends the query if it must cast another."""
    exponent = steps.name("exponent", f"ltrim(ltrim({cell}, '+-'), '0123456789.')")
    before = f"substr({cell}, 1, length({cell}) - length({exponent}))"
    is_decimal = (
        f"trim(ltrim({before}, '+-'), {_DIGITS}) IN ('', '.') AND ltrim({before}, '+-.') <> '' "
        f"AND substr({before}, 2, 1) NOT IN ('+', '-') AND length({cell}) < 300"
    )
    mark = f"lower(rtrim({exponent}, {_DIGITS}))"
    is_whole = f"{mark} IN ('e', 'e+', 'e-') AND length({exponent}) - length({mark}) BETWEEN 1 AND 3"
    fits_a_double = f"CAST(substr({exponent}, 2) AS INTEGER) BETWEEN -323 AND 240 AND length({cell}) < 64"
    return f"{is_decimal} AND {case([(f'length({exponent}) = 0', 'TRUE'), (is_whole, fits_a_double)], 'FALSE')}"


def _labelled(cell: Cell, schema: ColumnSchema) -> Cell:
    """Return the cell with the code of its label, and the label of its code."""
    codes = zip(replace(cell, cased=False).is_each(list(schema.codes)), map(number, schema.codes.values()), strict=True)
    labels = [(f"{cell.number} = {number(code)}", text(label)) for label, code in schema.codes.items()]
    return replace(
        cell,
        number=cell.steps.name("number", case(codes, cell.number)),
        word=cell.steps.name("word", case(labels, cell.word)) if schema.type == "words" else cell.word,
    )


def _recoded(cell: Cell, changes: dict[str, str]) -> Cell:
    """Return the cell with all the changes at once. An empty new value is missing. The last that fits wins."""
    if not changes:
        return cell
    numbers, words = [], []
    for holds, new in reversed(list(zip(cell.holds_each(list(changes)), changes.values(), strict=True))):
        found = _finite_number(new)
        numbers.append((holds, "NULL" if found is None else number(found)))
        words.append((holds, text(new) if new and (found is None or cell.as_spelled) else "NULL"))
    return replace(
        cell,
        number=cell.steps.name("number", case(numbers, cell.number)),
        word=cell.steps.name("word", case(words, cell.word)),
    )
