"""The uses of a site's rows. Each says which groups of people its sums count, and which vectors they hold.

    model.py      the rows of a model
    table.py      of a description
    balance.py    of a table of balance
    curves.py     of survival curves
    join.py       of one party's columns in a vertical or transfer run
    additions.py  what folds, held-out rows, splines and a site's own figures add to one of those
    bands.py      what bands of follow-up add to a model's
    products.py   the people who are rare in a model's Hessians and sandwiches

A use decides nothing. `silofit_client.rules` judges its groups and its vectors.
"""

from silofit_client.uses import additions, balance, bands, curves, join, model, products, table

__all__ = ["additions", "balance", "bands", "curves", "join", "model", "products", "table"]
