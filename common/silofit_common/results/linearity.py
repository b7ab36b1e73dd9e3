"""The test of whether a spline or a polynomial bends: Wald's, of all but its straight part."""

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.terms import Curve, Term
from silofit_common.results.estimates import Estimates, JointTest


def linearity_test(estimates: Estimates, terms: dict[str, Term], low: float, high: float) -> JointTest | None:
    """Test the terms of one curve, whose number runs from `low` to `high`. In an interaction, each of its copies."""
    copies: dict[tuple[str, ...], dict[str, Curve]] = {}
    for name, term in terms.items():
        [curve] = (each for each in term.factors if isinstance(each, Curve))
        copies.setdefault(tuple(each.name for each in term.factors if each is not curve), {})[name] = curve
    if not estimates.unsure.isdisjoint(terms):
        return None
    rows = []
    for copy in copies.values():
        bends = _bends(list(copy.values()), np.linspace(low, high, 20 * len(copy)))
        own = np.zeros((len(bends), len(estimates.names)))
        own[:, [estimates.names.index(name) for name in copy]] = bends
        rows.append(own)
    return estimates.combined(np.vstack(rows)).test()


def _bends(curves: list[Curve], xs: Floats) -> Floats:
    """Return rows of mixtures of the coefficients, which are all 0 just if the curve is a straight line."""
    columns = np.column_stack([each.shape.at(xs) for each in curves])
    columns -= columns.mean(axis=0)
    sizes = np.linalg.norm(columns, axis=0)
    straight = np.linalg.lstsq(columns / sizes, xs - xs.mean())[0]
    return np.asarray(np.linalg.qr(straight[:, None], "complete").Q[:, 1:].T * sizes)
