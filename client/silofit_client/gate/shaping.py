"""Guards against an analyst who picks or weighs the rows: by a filter, a condition, weights or clusters."""

from collections.abc import Iterator

import numpy as np

from silofit_client.gate.guards import MOST_SHARE
from silofit_client.gate.risk import Risk
from silofit_client.rows.selected import Rows
from silofit_client.site import Site
from silofit_common.arrays import Floats
from silofit_common.fields import recodings
from silofit_common.names import key


def filter_risks(rows: Rows, min_count: int) -> Iterator[Risk]:
    """The sums with and without the filter differ by just the rows that it removes."""
    if 0 < rows.usable_excluded < min_count:
        reason = "the filter removes too few rows. Leave it out, or make it remove more"
        yield Risk(f"min_level_rows = {min_count}", reason, f"It removes {rows.usable_excluded}.")


def undefined_risks(rows: Rows, min_count: int, chosen: bool) -> Iterator[Risk]:
    """An expression that leaves rows without a value filters them too: by chance, or as `cut` does by choice."""
    for name, count in rows.undefined.items():
        tree = rows.selection.trees.get(name) or dict(rows.selection.needed).get(name)
        chooses = tree is not None and any(
            each.op in ("cut", "NA") or (each.op == "factor" and each.labels) for each in tree.walk()
        )
        if count < min_count and chooses == chosen:
            reason = f"'{name}' leaves too few rows without a value. Make it cover them"
            yield Risk(f"min_level_rows = {min_count}", reason, f"A model without it would differ by {count} row(s).")


def condition_risks(rows: Rows, min_count: int) -> Iterator[Risk]:
    """A term with and without a condition that few rows meet differs in just those."""
    for (name, test), counts in rows.condition_counts().items():
        for count in counts[(counts > 0) & (counts < min_count)][:1]:
            reason = f"a condition in '{name}' sets too few rows apart"
            yield Risk(f"min_level_rows = {min_count}", reason, f"{test} sets {count} apart.")


def cluster_risks(rows: Rows, min_count: int, few: int) -> Iterator[Risk]:
    """Errors by cluster must not differ by just a few rows from those by site, or from those by row."""
    sizes = np.unique(rows.clusters[rows.train], return_counts=True)[1]
    rule = f"min_level_rows = {min_count}"
    name = rows.selection.cluster
    if len(sizes) < few and (small := sizes[sizes < min_count]).size:
        reason = f"'{name}' has few clusters, and one is too small. Merge it with --recode, or use --cluster site"
        yield Risk(rule, reason, f"One of its {len(sizes)} clusters has {small.min()} row(s).")
    if 0 < (sharing := sizes[sizes > 1].sum()) < min_count:
        yield Risk(rule, f"too few rows share a cluster of '{name}'. Use --errors hc1", f"Only {sharing} rows do.")


def weight_risks(row_weights: Floats, min_count: int, whose: str, cure: str) -> Iterator[Risk]:
    """A weighted sum is in effect over (Σw)²/Σw² rows."""
    if len(row_weights) < 2 or not np.isfinite(row_weights).all():  # the sum is then not sent
        return
    shares = np.abs(row_weights) / (np.abs(row_weights).sum() or 1.0)
    size = 1 / (shares @ shares) if shares.any() else 0.0
    if size < min_count * (1 - 1e-9):
        reason = f"{whose} rest on too few rows. {cure}"
        yield Risk(
            f"min_rows = {min_count}", reason, f"The effective size is {size:.1f}, of {len(row_weights):,} rows."
        )
    elif shares.max() > MOST_SHARE:
        yield Risk("dominance", f"one row holds most of {whose}. {cure}", f"It holds {shares.max():.0%}.")


def fewest_recoded(site: Site, rows: Rows, name: str, min_count: int) -> int:
    """The fewest cells that one of the job's changes to this column touches, or 0 if that is not too few."""
    cleaning = rows.selection.cleaning
    changes = recodings(cleaning.recode).get(key(name))
    if rows.large or not changes:
        return 0
    column = site.cleaned(cleaning.but(recode=()), rows.selection.id_column)[name]
    counts = (int(column.holding(old)[rows.train].sum()) for old in changes)
    return min((count for count in counts if 0 < count < min_count), default=0)


def recoding_risks(site: Site, rows: Rows, min_count: int) -> Iterator[Risk]:
    """Sums with and without a change to a few cells differ by just those rows.

    Merging a rare level is the cure for it, so for a category the ledger judges instead.
    """
    for name, column in rows.sources.items():
        is_number = name not in rows.selection.categorical and not column.is_word.any()
        if is_number and (count := fewest_recoded(site, rows, name, min_count)):
            reason = f"--recode changes too few cells of column '{name}'"
            yield Risk(f"min_level_rows = {min_count}", reason, f"It changes {count}.")
