"""Parties that know different things about the same people."""

import numpy as np
import pandas as pd


def split_by_columns(table, owners, overlap=0.7, seed=0):
    """Shuffled tables that all hold `overlap` of the rows, and the join of those, in order of id."""
    random = np.random.default_rng(seed)
    table = table.assign(id=[f"person-{number:07}" for number in range(len(table))])
    only_at = np.where(random.random(len(table)) < overlap, -1, random.integers(len(owners), size=len(table)))
    parties = {
        name: table.loc[np.isin(only_at, (-1, index)), ["id", *columns]].sample(frac=1, random_state=index)
        for index, (name, columns) in enumerate(owners.items())
    }
    return parties, table[only_at == -1].drop(columns="id").reset_index(drop=True)


def latent_views(seed, related, source_rows=20_000, overlap=300, labels=30, factors=5, width=20):
    """Two noisy views of the same factors. An unrelated source's target follows other factors than the learner's."""
    random, rows = np.random.default_rng(seed), source_rows + labels + 5000
    hidden = random.normal(size=(rows, factors))

    def view(prefix):
        values = hidden @ random.normal(size=(factors, width)) + random.normal(size=(rows, width))
        return pd.DataFrame(values).add_prefix(prefix).assign(id=np.arange(rows))

    def target():
        return hidden @ random.normal(size=factors) + random.normal(size=rows)

    own = view("t").assign(y=target())
    source = view("s").assign(y=own.y if related else target())[:source_rows]
    learner = pd.concat([own[:overlap].assign(y=np.nan), own[source_rows : source_rows + labels]])
    return source, learner, own[source_rows + labels :]
