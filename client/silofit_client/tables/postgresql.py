"""PostgreSQL's types, each with its meaning. Its driver would hand over money as cents, and many others as bytes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

# The driver's own types will do for these. Any other that is not listed below is read as its text.
_AS_THEY_ARE = ("bool", "int2", "int4", "int8", "float4", "float8", "text", "varchar", "bytea")
_NUMBERS = ("numeric", "money")
_EXPRESSIONS = {
    "money": "{}::numeric::text",
    "timestamptz": "{}::timestamp::text",  # as the clock of the database's time zone showed it
    "interval": "(extract(epoch FROM {}) * 1000)::int8",
}
# A domain is named for the type that it rests on.
_TYPE = """
WITH RECURSIVE chain AS (
    SELECT oid, typbasetype FROM pg_type WHERE oid = {oid}
    UNION ALL SELECT t.oid, t.typbasetype FROM pg_type t JOIN chain ON t.oid = chain.typbasetype
)
SELECT typname::text, typcategory::text,
    ARRAY(SELECT enumlabel::text FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder)
FROM chain JOIN pg_type t USING (oid) WHERE chain.typbasetype = 0
"""


class _Type(NamedTuple):
    name: str
    category: str
    levels: list[str]  # of an enum

    def selecting(self, column: str) -> str:
        is_kept = self.name in _AS_THEY_ARE or self.category == "A"  # an array, which no job can use
        return _EXPRESSIONS.get(self.name, "{}" if is_kept else "{}::text").format(column)

    def typed(self, cells: Any) -> Any:
        if self.levels:
            levels = pa.array(self.levels, pa.string())
            return pa.DictionaryArray.from_arrays(pc.index_in(cells, levels), levels, ordered=True)
        if self.name in _NUMBERS:
            is_whole = not pc.match_substring_regex(cells, r"^-?\d{1,38}$").false_count
            return cells.cast(pa.decimal128(38) if is_whole else pa.float64())  # a long id keeps its digits
        return cells.cast(pa.duration("ms")) if self.name == "interval" else cells


def from_postgresql(cursor: Any, source: str, names: list[str]) -> Iterator[Any]:
    """Yield Arrow tables of the rows of `source`, whose columns have these quoted names."""
    types = _types(cursor, source, names)
    selected = ", ".join(f"{kind.selecting(name)} AS {name}" for name, kind in zip(names, types, strict=True))
    cursor.execute(f"SELECT {selected} FROM {source}")
    for batch in cursor.fetch_record_batch():
        yield pa.table(
            [kind.typed(cells) for kind, cells in zip(types, batch.columns, strict=True)], batch.schema.names
        )


def _types(cursor: Any, source: str, names: list[str]) -> list[_Type]:
    asked = ", ".join(f"pg_typeof(nothing.{name})::oid::int8" for name in names)
    cursor.execute(
        f"SELECT ARRAY[{asked}] FROM (SELECT) AS one LEFT JOIN (SELECT * FROM {source} LIMIT 0) AS nothing ON true"
    )
    [oids] = cursor.fetchone()
    types = {}
    for oid in set(oids):
        cursor.execute(_TYPE.format(oid=int(oid)))
        types[oid] = _Type(*cursor.fetchone())
    return [types[oid] for oid in oids]
