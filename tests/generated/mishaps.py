"""Things that go wrong with a table now and then. Each takes a drawn table, and returns it with the mishap."""

import numpy as np
import pandas as pd

from generated.chance import Chance
from generated.tables import without_events


def few_people(chance: Chance, table: pd.DataFrame) -> pd.DataFrame:
    """Keep so few that some levels are empty, and some separate the outcome."""
    return table[table.patient <= chance.integers(40, 80) // table.site.nunique()]


def a_site_lacks_a_column(chance: Chance, table: pd.DataFrame) -> pd.DataFrame:
    if table.site.nunique() == 1:
        return table
    is_elsewhere = table.site != table.site.iloc[0]
    return table.assign(**{column: table[column].where(is_elsewhere) for column in ("bmi", "sex")})


def a_ward_without_events(chance: Chance, table: pd.DataFrame) -> pd.DataFrame:
    return without_events(table, table.ward == chance.one_of("medical", "trauma"))


def weights_of_zero(chance: Chance, table: pd.DataFrame) -> pd.DataFrame:
    counts = chance.random(len(table)) > 0.1
    return table.assign(copies=table.copies * counts, sampled=table.sampled * counts)


def a_wild_value(chance: Chance, table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(pressure=table.pressure.mask(np.arange(len(table)) == chance.integers(len(table)), 400.0))


MISHAPS = (few_people, few_people, a_site_lacks_a_column, a_ward_without_events, weights_of_zero, a_wild_value)


def with_a_mishap(chance: Chance, table: pd.DataFrame) -> pd.DataFrame:
    """Return the table, and one time in five with a mishap."""
    return chance.one_of(*MISHAPS)(chance, table).reset_index(drop=True) if chance.happens(0.2) else table
