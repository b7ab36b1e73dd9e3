"""A smooth stand-in for the pooled Kaplan-Meier curve, from a few totals over all the rows.

Time is first bent onto a clock that runs from −1 to 1, on which the events lie fairly evenly. The hazard is then the
polynomial on that clock that comes nearest to the Nelson-Aalen estimate. No total concerns a span of time.
"""

import numpy as np
from numpy.polynomial import legendre
from pydantic import Field

from silofit_common.arrays import Floats
from silofit_common.packet import Packet

MOST_DEGREE = 10
EVENTS_PER_DF = 5
CLOCK_STEPS = 32  # a time is rounded to one of these on each side of 0, so that the totals cannot give it back


class SmoothSurvival(Packet):
    scale: float = Field(gt=0)
    power: float = Field(gt=0)
    hazard: tuple[float, ...] = Field(min_length=1, max_length=MOST_DEGREE + 1)  # of Legendre's polynomials
    ends_at_scale: bool = False  # the clock then runs evenly up to that time, and stops

    @property
    def degree(self) -> int:
        return len(self.hazard) - 1

    def _clock(self, times: Floats) -> Floats:
        if self.ends_at_scale:
            return np.asarray(2 * np.minimum(times / self.scale, 1.0) - 1)
        return np.asarray(1 - 2 * np.exp(-((times / self.scale) ** self.power)))

    def totals(self, times: Floats, counts: Floats, degree: int) -> Floats:
        """Return the total of each polynomial up to this degree, at these times, each so many times."""
        rounded = np.round(self._clock(times) * CLOCK_STEPS) / CLOCK_STEPS
        values, places = np.unique(rounded, return_inverse=True)
        return np.asarray(np.bincount(places, counts) @ legendre.legvander(values, degree))

    def fitted(self, of_events: Floats, of_stops_less_starts: Floats) -> "SmoothSurvival":
        """Fit the curve to the totals over the events, up to the degree, and over all rows, up to twice that plus 1."""
        each = np.eye(self.degree + 1)
        integrals = [[legendre.legint(legendre.legmul(one, other)) for one in each] for other in each]
        at_risk = [[entry @ of_stops_less_starts[: len(entry)] for entry in line] for line in integrals]
        return self.but(hazard=tuple(np.linalg.lstsq(np.array(at_risk), of_events, rcond=1e-10)[0].tolist()))

    def at(self, times: Floats) -> Floats:
        cumulative = legendre.legval(self._clock(times), legendre.legint(self.hazard, lbnd=-1))
        return np.asarray(np.exp(-np.maximum(cumulative, 0.0)))
