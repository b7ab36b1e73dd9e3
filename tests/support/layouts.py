"""The same people in tables of another layout: too large for memory, or with several rows for each person."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from silofit_client import site
from silofit_client.gate.policy import Policy
from silofit_client.rows import by_time, large, spool
from silofit_client.tables import splitting
from support.ward import save
from support.wiring import Wiring

# With these, a few hundred rows make several batches and parts.
SMALL_PARTS = (
    (site, "PART_CELLS", 1500),
    (spool, "PART_CELLS", 600),
    (by_time, "SPAN_CELLS", 300),
    (large, "SAMPLE_CELLS", 800),
    (splitting, "CHUNK_CHARACTERS", 8000),
)
PERSON = "whose"


def reading_each_text_once(interpret):
    """Return `interpret` with a memory. A test of the guards reads the same columns of text hundreds of times."""
    known = {}

    def remembering(stored, options):
        [column] = stored
        if column.texts is None or column.numbers is not None:
            return interpret(stored, options)
        cells = column.name, tuple(column.texts.to_pylist()), column.verbatim, repr(column.traits), options
        if cells not in known:
            known[cells] = interpret(stored, options)
        return known[cells]

    return remembering


class WiringWithPeople(Wiring):
    def folder(self, **job):
        """The column of people is no feature."""
        return super().folder(**job if job.get("describe") else {"id_column": PERSON} | job)


@dataclass(frozen=True)
class Layout:
    folder: Path
    is_streamed: bool
    copies: int  # of each row. A guard that counted rows would take them for so many people

    def wiring(self, tables, policy=None, policies=None, endings=None, **more):
        """Return a federation with guards. A person's rows lie far apart, and so in different parts of the table."""
        policies = {name: (policies or {}).get(name, policy or Policy()) for name in tables}
        if self.copies > 1:
            tables = {name: self._repeated(name, table) for name, table in tables.items()}
            policies = {name: each.model_copy(update={"person": PERSON}) for name, each in policies.items()}
        endings = dict.fromkeys(tables if self.is_streamed else (), ".parquet") | (endings or {})
        files = {name: save(tables[name], self.folder / f"{name}{ending}") for name, ending in endings.items()}
        return (WiringWithPeople if self.copies > 1 else Wiring)(tables | files, policies=policies, **more)

    def _repeated(self, name, table):
        people = table.assign(**{PERSON: [f"{name} {number}" for number in np.asarray(table.index)]})
        copies = [
            people.assign(id=people.id * self.copies + n) if "id" in people else people for n in range(self.copies)
        ]
        return pd.concat(copies, ignore_index=True)
