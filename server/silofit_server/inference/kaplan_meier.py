"""Kaplan-Meier curves and cumulative incidence, as R's survfit works them out."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.maths.times import CENSORING, ENTRY

Z = 1.959963984540054
AT_A_HALF = 1.5e-8


@dataclass(frozen=True)
class LifeTable:
    """Who passed at each of some rising times. At one time, the events come before the censorings and the entries."""

    times: Floats
    counts: Floats  # by kind and time
    weights: Floats  # the totals of those people's
    squares: Floats  # and of their squared weights

    @classmethod
    def of(cls, lines: Floats, kinds: int) -> "LifeTable":
        """Build it from lines of a kind, a time, a count, and the totals of the weights and their squares."""
        times, places = np.unique(lines[:, 1], return_inverse=True)
        totals = np.zeros((kinds, len(times), 3))
        np.add.at(totals, (lines[:, 0].astype(int), places), lines[:, 2:])
        # Somebody who is censored just as another enters leaves the same number at risk.
        cancels = np.minimum(totals[CENSORING], totals[ENTRY])
        totals[[CENSORING, ENTRY]] -= cancels
        return cls(times, *totals.transpose(2, 0, 1))

    @property
    def events(self) -> Floats:
        return np.asarray(self.counts[1:-1].sum(axis=0))

    @cached_property
    def at_risk(self) -> Floats:
        """The people at risk at each time, those who leave just then included."""
        return _at_risk(self.counts)

    def reversed(self) -> "LifeTable":
        """Return it with the censorings as the events, for the median follow-up. It has no weights."""
        counts = np.array([self.events, self.counts[CENSORING], self.counts[ENTRY]])
        return LifeTable(self.times, counts, counts, counts)

    def halfway_through_the_last_events(self) -> "LifeTable":
        """Return it with half of the last group to leave as censored, if that is a group in time of only events.

        That is about how many have left by its mean time. All would take the curve to 0, which it may never reach.
        """
        totals = np.array([self.counts, self.weights, self.squares])
        if len(self.times) and not self.counts[CENSORING, -1]:
            totals[:, 1:-1, -1] /= 2
            totals[:, CENSORING, -1] = totals[:, 1:-1, -1].sum(axis=1)
        return LifeTable(self.times, *totals)

    def survival(self) -> tuple[Floats, Floats, Floats]:
        """Return the estimates and their 95% limits, which are NaN where the curve has reached 0."""
        _, variance = self._incidence(self.weights[1:-1].sum(axis=0), self.squares[1:-1].sum(axis=0))
        return _with_limits(self._survival, variance, np.nan)

    def incidence(self, cause: int) -> tuple[Floats, Floats, Floats]:
        """Return Aalen and Johansen's estimates, and their 95% limits."""
        return _with_limits(*self._incidence(self.weights[cause], self.squares[cause]), 0.0)

    def restricted_mean(self, end: float) -> tuple[float, float]:
        """Return the area under the survival curve up to this time, and its error by the infinitesimal jackknife."""
        widths = np.diff(np.minimum([*self.times, end], end))
        from_then_on = np.cumsum((self._survival * widths)[::-1])[::-1]
        per_survivor = _divided(from_then_on, self._weight_at_risk * (1 - self._hazard))
        stays, leaves = self._hazard * per_survivor, (self._hazard - 1) * per_survivor
        of_events = self.squares[1:-1].sum(axis=0)
        if self.counts[ENTRY].any():  # who entered when is not known, so the times are taken as independent
            variance = stays**2 @ (_at_risk(self.squares) - of_events) + leaves**2 @ of_events
        else:
            so_far = np.cumsum(stays)
            variance = (so_far - stays + leaves) ** 2 @ of_events + so_far**2 @ self.squares[CENSORING]
        return float(min(self.times[0], end) + from_then_on[0]), float(np.sqrt(abs(variance)))

    @cached_property
    def _weight_at_risk(self) -> Floats:
        return np.asarray(np.maximum(_at_risk(self.weights), self.weights[1:-1].sum(axis=0)))

    @cached_property
    def _hazard(self) -> Floats:
        return _divided(self.weights[1:-1].sum(axis=0), self._weight_at_risk)

    @cached_property
    def _survival(self) -> Floats:
        return np.asarray(np.cumprod(np.where(self._hazard > 1 - 1e-12, 0.0, 1 - self._hazard)))

    def _incidence(self, weights: Floats, squares: Floats) -> tuple[Floats, Floats]:
        """Return the incidence of the events with these totals, and its variance by the infinitesimal jackknife.

        A person's influence on the estimate F at a time is a + F·b, where a and b add up over the times at which the
        person was at risk. Each time adds one of three pairs: for those who stay, have this event, or have another.
        """
        at_risk = self._weight_at_risk
        before = np.append(1.0, self._survival[:-1])
        hazard = _divided(weights, at_risk)
        incidence = np.cumsum(before * hazard)
        per_survivor = _divided(np.sign(self._survival), at_risk * (1 - self._hazard))

        def added(has_this: int, has_any: int) -> Floats:
            b = -(has_any - self._hazard) * per_survivor
            return np.array([(has_this - hazard) * _divided(before, at_risk) - incidence * b, b])

        stays, this, other = added(0, 0), added(1, 1), added(0, 1)
        of_others = self.squares[1:-1].sum(axis=0) - squares
        staying = _at_risk(self.squares) - squares - of_others
        if self.counts[ENTRY].any():  # who entered when is not known, so the times are taken as independent
            products = np.cumsum(_products(stays, staying) + _products(this, squares) + _products(other, of_others), 1)
        else:
            so_far = np.cumsum(stays, axis=1)
            leaving = _products(so_far - stays + this, squares) + _products(so_far - stays + other, of_others)
            leaving += _products(so_far, self.squares[CENSORING])
            products = np.cumsum(leaving, axis=1) + _products(so_far, staying - self.squares[CENSORING])
        return incidence, np.abs(products[0] + 2 * incidence * products[1] + incidence**2 * products[2])


def _at_risk(by_kind: Floats) -> Floats:
    leaving = by_kind[:ENTRY].sum(axis=0) - by_kind[ENTRY]
    return np.asarray(np.cumsum(leaving[::-1])[::-1])


def _products(pair: Floats, squared_weights: Floats) -> Floats:
    a, b = pair
    return np.asarray(np.array([a * a, a * b, b * b]) * squared_weights)


def _divided(top: Floats, bottom: Floats) -> Floats:
    """Divide, giving 0 where the bottom is 0."""
    return np.asarray(np.divide(top, bottom, out=np.zeros(len(bottom)), where=bottom > 0))


def _with_limits(estimates: Floats, variances: Floats, at_zero: float) -> tuple[Floats, Floats, Floats]:
    """Return the estimates and their limits, which are worked out on the log scale."""
    factors = np.exp(Z * _divided(np.sqrt(variances), estimates))
    limits = (np.where(estimates > 0, each, at_zero) for each in (estimates / factors, estimates * factors))
    low, high = limits
    return estimates, low, np.minimum(high, 1.0)


def time_of_half(times: Floats, chances: Floats) -> float | None:
    """Return the first time at which a curve is at or under one half. If it rests at a half, the middle of that."""
    reached = np.flatnonzero(chances < 0.5 + AT_A_HALF)
    if not len(reached):
        return None
    first = reached[0]
    lower = np.flatnonzero(chances < chances[first])
    if chances[first] > 0.5 - AT_A_HALF and len(lower):
        return float(times[first] + times[lower[0]]) / 2
    return float(times[first])
