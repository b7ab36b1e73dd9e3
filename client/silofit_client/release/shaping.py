"""Guards against an analyst who picks or weighs the rows: by a filter, a condition, weights or clusters."""

from collections.abc import Iterator

import numpy as np

from silofit_client.design.rows import Rows
from silofit_client.release.guards import MOST_SHARE
from silofit_client.release.risk import Risk
from silofit_common.arrays import Floats


def filter_risks(rows: Rows, least: int) -> Iterator[Risk]:
    """The sums with and without the filter differ by just the rows that it removes."""
    if 0 < rows.usable_excluded < least:
        reason = "the filter removes too few rows. Leave it out, or make it remove more"
        yield Risk(f"min_level_rows = {least}", reason, f"It removes {rows.usable_excluded}.")


def undefined_risks(rows: Rows, least: int, chosen: bool) -> Iterator[Risk]:
    """An expression that leaves rows without a value filters them too: by chance, or as `cut` does by choice."""
    for name, count in rows.undefined.items():
        tree = rows.selection.trees.get(name) or dict(rows.selection.needed).get(name)
        chooses = tree is not None and any(
            each.op in ("cut", "NA") or (each.op == "factor" and each.labels) for each in tree.walk()
        )
        if count < least and chooses == chosen:
            reason = f"'{name}' leaves too few rows without a value. Make it cover them"
            yield Risk(f"min_level_rows = {least}", reason, f"A model without it would differ by {count} row(s).")


def condition_risks(rows: Rows, least: int) -> Iterator[Risk]:
    """A term with and without a condition that few rows meet differs in just those."""
    for (name, test), counts in rows.condition_counts().items():
        for count in counts[(counts > 0) & (counts < least)][:1]:
            reason = f"a condition in '{name}' sets too few rows apart"
            yield Risk(f"min_level_rows = {least}", reason, f"{test} sets {count} apart.")


def cluster_risks(rows: Rows, least: int, few: int) -> Iterator[Risk]:
    """Errors by cluster must not differ by just a few rows from those by site, or from those by row."""
    sizes = np.unique(rows.clusters[rows.train], return_counts=True)[1]
    rule, name = f"min_level_rows = {least}", rows.selection.cluster
    if len(sizes) < few and (small := sizes[sizes < least]).size:
        reason = f"'{name}' has few clusters, and one is too small. Merge it with --recode, or use --cluster site"
        yield Risk(rule, reason, f"One of its {len(sizes)} clusters has {small.min()} row(s).")
    if 0 < (sharing := sizes[sizes > 1].sum()) < least:
        yield Risk(rule, f"too few rows share a cluster of '{name}'. Use --errors hc1", f"Only {sharing} rows do.")


def weight_risks(weights: Floats, least: int, whose: str, cure: str) -> Iterator[Risk]:
    """A weighted sum is in effect over (Σw)²/Σw² rows."""
    if len(weights) < 2 or not np.isfinite(weights).all():  # the sum is then not sent
        return
    shares = np.abs(weights) / (np.abs(weights).sum() or 1.0)
    size = 1 / (shares @ shares) if shares.any() else 0.0
    if size < least * (1 - 1e-9):
        reason = f"{whose} rest on too few rows. {cure}"
        yield Risk(f"min_rows = {least}", reason, f"The effective size is {size:.1f}, of {len(weights):,} rows.")
    elif shares.max() > MOST_SHARE:
        yield Risk("dominance", f"one row holds most of {whose}. {cure}", f"It holds {shares.max():.0%}.")
