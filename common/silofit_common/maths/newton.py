"""Newton's method: the one loop behind families, likelihoods, random effects and a site's own fit."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from silofit_common.arrays import Flags, Floats
from silofit_common.maths.penalty import Penalty, solve_quadratic

MOST_STEPS = 200
MOST_HALVINGS = 30
# Gains in the log-likelihood of all the rows. Below the first, a fit whose steps stay long is running off to infinity.
# Below the second, nothing is left to gain.
SMALL_GAIN = 1e-6
NO_GAIN = 1e-11
ROUGH_STEP = 1e-3  # a fit that runs off takes longer steps than this
FLATTENED = 1e-4  # of the curvature at the start. Less is left only where the fit has run off


@dataclass(frozen=True)
class Expansion:
    """A function's value at one point, with its first and second derivatives there."""

    value: float
    gradient: Floats
    hessian: Floats
    rows: float = 1.0  # if the three are means, the number of rows behind them
    is_rough: bool = False  # the Hessian has small random errors

    def only(self, kept: Flags) -> "Expansion":
        """Return the expansion in these parameters, with the others held fixed."""
        return Expansion(self.value, self.gradient[kept], self.hessian[np.ix_(kept, kept)], self.rows, self.is_rough)


@dataclass(frozen=True)
class Unbounded:
    """Where a function falls for ever, as under separation. The columns of the two matrices are directions."""

    flat: Floats  # those in which its curvature has all but gone
    others: Floats

    @classmethod
    def between(cls, first: Floats, last: Floats) -> "Unbounded":
        """Find the directions from the Hessians at the start of the search and at its end."""
        sizes, axes = np.linalg.eigh(first)
        known = np.abs(sizes) > 1e-15 * np.abs(sizes).max()
        white = axes[:, known] / np.sqrt(np.abs(sizes[known]))
        shares, directions = np.linalg.eigh(white.T @ last @ white)
        is_flat = np.abs(shares) <= max(FLATTENED, np.abs(shares).min())
        return cls(white @ directions[:, is_flat], white @ directions[:, ~is_flat])

    def runs_off(self, rows: Floats) -> Flags:
        """Return, for each of these mixtures of the parameters, whether it has no finite value."""
        along, across = (np.linalg.norm(rows @ each, axis=1) for each in (self.flat, self.others))
        return np.asarray(along > 1e-3 * across)


@dataclass(frozen=True)
class Minimum:
    point: Floats
    unbounded: Unbounded | None = None


@dataclass(frozen=True, kw_only=True)
class Newton:
    expand: Callable[[Floats], Expansion | None]  # gives None at a point that the model cannot have
    penalty: Penalty | None = None
    unit: float = 1.0  # a change in a parameter that matters
    tolerance: float = 5e-9  # the error that may be left, in those units
    exact_hessian: bool = True  # false for an expected curvature, or one from differences
    convex: bool = True
    log_likelihood: bool = False  # the function is minus a log-likelihood, so a gain has a known scale
    may_be_unbounded: bool = False
    first_step: float = math.inf  # the longest that it may be, in units

    def minimise(self, *starts: Floats) -> Minimum | None:
        """Search from the first start that the model can have. Returns None if no minimum is found."""
        for point in starts:
            here = self.expand(point)
            if here is not None:
                return (replace(self, exact_hessian=False) if here.is_rough else self)._descend(point, here)
        return None

    def _descend(self, point: Floats, here: Expansion) -> Minimum | None:
        first = here
        last_length = 0.0
        last_step: tuple[Floats, Floats] | None = None
        for _ in range(MOST_STEPS):
            step, at_saddle = self._step(point, here)
            length = float(np.abs(step).max()) / self.unit
            gain = -(float(here.gradient @ step) + self._penalty_at(point + step) - self._penalty_at(point)) * here.rows
            if not at_saddle and (found := self._ending(point, step, length, last_length, gain)):
                return found
            is_noise = here.is_rough and length < ROUGH_STEP  # such steps need not shrink one after the other
            if not (at_saddle or is_noise) and self._is_running_off(step, length, last_length, gain):
                return Minimum(point + step, Unbounded.between(first.hessian, here.hessian))
            if not self.convex:
                step = step * min(1.0, _trusted_length(point) / np.abs(step).max())
            elif last_step and self.exact_hessian and not self.penalty:
                step = step * _stretch(step, here.hessian, *last_step)
            if last_step is None and (longest := np.abs(step).max() / self.unit) > self.first_step:
                step = step * self.first_step / longest
            taken = self._halve_until_no_worse(point, here, step)
            if taken is None:
                return Minimum(point) if self.log_likelihood and gain < SMALL_GAIN else None
            shortened, there = taken
            last_length = length if shortened is step else 0.0
            last_step = shortened, here.hessian
            point = point + shortened
            here = there
        return None

    def _step(self, point: Floats, here: Expansion) -> tuple[Floats, bool]:
        """Return the full step, and whether the function curves downward in some direction."""
        if self.penalty and self.convex:
            return self._penalised_step(point, here.gradient, here.hessian), False
        curvatures, directions = np.linalg.eigh(here.hessian)
        sizes = np.abs(curvatures)  # a negative curvature counts as positive, so that the step still leads downhill
        if self.penalty:
            return self._penalised_step(point, here.gradient, directions * sizes @ directions.T), False
        known = sizes > 1e-15 * sizes.max()
        step = -directions[:, known] @ (here.gradient @ directions[:, known] / sizes[known])
        # Where the function falls in a straight line, it has no minimum until the model ends.
        slopes = here.gradient @ directions[:, ~known]
        step -= directions[:, ~known] @ (
            self.unit * np.sign(slopes) * (np.abs(slopes) > 1e-6 * self.unit * sizes.max())
        )
        at_saddle = not self.convex and curvatures[0] < -1e-6 * sizes.max()
        if at_saddle:  # the gradient may be zero here, as it is at a variance of zero
            push = math.copysign(0.1 * max(np.abs(point).max(), 0.1), here.gradient @ directions[:, 0])
            step = step - push * directions[:, 0]
        return step, bool(at_saddle)

    def _penalised_step(self, point: Floats, gradient: Floats, hessian: Floats) -> Floats:
        assert self.penalty
        return solve_quadratic(hessian, hessian @ point - gradient, self.penalty, point) - point

    def _ending(self, point: Floats, step: Floats, length: float, last_length: float, gain: float) -> Minimum | None:
        """Return the result, if this step is the last."""
        if self.exact_hessian and length < min(1e-3, last_length):
            error_left = length**3 / last_length**2  # the error squares with each step
        else:
            error_left = 10 * length
        if error_left <= self.tolerance:
            return Minimum(point + step)
        if self.log_likelihood and not self.may_be_unbounded and gain < NO_GAIN:
            return Minimum(point + step if length < 1e-3 else point)  # a long step is along a ridge, and gains nothing
        return None

    def _is_running_off(self, step: Floats, length: float, last_length: float, gain: float) -> bool:
        """Return whether the steps stay long, though next to nothing is left to gain."""
        if self.penalty and self.convex:  # only what has no penalty can run off, such as a site's intercept
            is_penalised = self.penalty.l1 + self.penalty.l2 > 0
            if np.abs(step[is_penalised]).max(initial=0.0) > self.tolerance * self.unit or length < 0.1:
                return False
        return self.log_likelihood and self.may_be_unbounded and gain < SMALL_GAIN and length > last_length / 2 > 0

    def _halve_until_no_worse(self, point: Floats, here: Expansion, step: Floats) -> tuple[Floats, Expansion] | None:
        objective = self._objective(point, here)
        for _ in range(MOST_HALVINGS):
            there = self.expand(point + step)
            if there and self._objective(point + step, there) <= objective + 1e-12 * abs(objective) + 1e-15:
                return step, there
            step = step / 2
        return None

    def _penalty_at(self, point: Floats) -> float:
        return self.penalty.value(point) if self.penalty else 0.0

    def _objective(self, point: Floats, expansion: Expansion) -> float:
        return expansion.value + self._penalty_at(point)


def _trusted_length(point: Floats) -> float:
    """Return how far one step may go when the function is not convex."""
    return max(0.8 * float(np.abs(point).max()), 0.3)


def _stretch(step: Floats, hessian: Floats, last_step: Floats, last_hessian: Floats) -> float:
    """Return the factor that makes up for Newton's steps falling short while the curvature keeps falling."""
    curvature = float(step @ hessian @ step)
    last_curvature = float(step @ last_hessian @ step)
    if min(curvature, last_curvature) <= 0:
        return 1.0
    along = float(step @ hessian @ last_step) / float(last_step @ hessian @ last_step)
    fall = along * math.log(last_curvature / curvature)
    if fall >= 0.7:
        return 1.7
    return -math.log1p(-fall) / fall if 1e-9 < abs(fall) < 0.7 else 1.0
