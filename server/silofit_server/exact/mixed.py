"""Random site effects: REML for a linear model, and the Laplace approximation for a family, as in R's lme4.

θ is the lower triangle of Λ. Its signs are free, so a variance of zero is an ordinary minimum and needs no bound.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.errors import InputError, RunError
from silofit_common.job import Job
from silofit_common.losses.loss import Loss
from silofit_common.maths.triangles import symmetric, upper
from silofit_common.names import listing
from silofit_common.protocol.centres import MAX_RANDOM, Laplace, OwnEffects, Profile
from silofit_common.protocol.request import Request
from silofit_common.results.model import INTERCEPT, RandomEffects
from silofit_server.exact.fit import Exactly
from silofit_server.federation.federation import Stage
from silofit_server.federation.totals import Ask
from silofit_server.inference.bread import rebased
from silofit_server.inference.glm import separated_terms
from silofit_server.inference.linear import parameter_names
from silofit_server.session.method import Fit, Method
from silofit_server.session.session import Session
from silofit_server.survey.shapes import features_of, formula_of
from silofit_server.survey.survey import Survey

MOST_STEPS, ZERO = 200, 1e-4
Expand = Callable[[Floats], tuple[float, Floats, Floats]]  # a point -> the value, its gradient and its Hessian


@dataclass(frozen=True)
class Mixed(Method):
    job: Job
    loss: Loss

    def asks(self, plan: Plan) -> list[Request]:
        at: dict[str, Any] = {
            "plan": plan,
            "weights": np.zeros(plan.width),
            "loss": self.loss,
            "mix": np.ones((plan.width, 1)),
        }
        share = Profile(**at, thetas=np.ones((1, 1))) if self.loss.quadratic else Laplace(**at, theta=np.ones(1))
        return [*Exactly(self.job, self.loss).asks(plan), share, OwnEffects(**at, theta=np.ones(1))]

    def fit(self, session: Session, survey: Survey) -> Fit:
        if len(survey.sites) < 2:
            raise InputError("Random site effects need at least two sites.")
        plain, ask = Exactly(self.job, self.loss).fit(session, survey), session.federation.ask
        if plain.runaway is not None:
            raise InputError(
                f"Separation in {listing(separated_terms(plain))} leaves no finite fit. Merge levels, or drop the term."
            )
        session.federation.stage, plan = Stage("the random effects"), plain.plan
        names, columns = self._random_columns(survey, plan)
        at: dict[str, Any] = {"plan": plan, "weights": plain.weights, "loss": self.loss}
        mix = plan.rotated(columns)
        if not np.allclose(plan.unrotated(mix), columns, atol=1e-6):
            raise InputError("A term with a random slope follows from the other terms. Drop one of them.")
        start = 0.5 * np.eye(len(names))[np.tril_indices(len(names))]
        solve = _reml if self.loss.quadratic else _laplace
        own = OwnEffects(**at, mix=mix, theta=start)
        weights, theta, information, variance, criterion = solve(ask, own, survey.rows)
        factor = (own := own.but(weights=weights, theta=theta)).factor(theta)
        if singular := bool((np.abs(np.diag(factor)) < ZERO).any()):
            factor[np.abs(factor) < ZERO] = 0.0
            session.note("The random effects are singular: a variance is estimated at zero, or a correlation at ±1.")
        if len(survey.sites) < 10:
            session.note(
                f"With only {len(survey.sites)} sites, the variances between them are rough, and intervals may "
                "be too narrow."
            )
        back = (plan.to_data_units() @ mix)[[parameter_names(plan).index(name) for name in names]]
        covariance = variance * back @ factor @ factor.T @ back.T
        sd, effects = np.sqrt(np.diag(covariance)), ask(own).clear
        between = variance * float(factor[0] @ factor[0]) if INTERCEPT in names else None
        within = variance * plan.mean_weight if self.loss.quadratic else _latent_variance(self.loss, survey)
        random = RandomEffects(
            sd=dict(zip(names, sd.tolist(), strict=True)),
            correlations=(covariance / np.outer(*[np.where(sd > 0, sd, 1.0)] * 2)).tolist(),
            residual_sd=math.sqrt(within) if self.loss.quadratic else None,
            icc=None if between is None else between / (between + within),
            criterion=criterion,
            singular=singular,
            sites={
                site: dict(zip(names, (back @ each.effects * factor.any() + 0.0).tolist(), strict=True))
                for site, each in effects.items()
                if each.effects is not None and each.effects.shape == sd.shape
            },
        )
        fit = replace(plain, weights=weights, random=random, variance=variance)
        return rebased(fit, {"information": upper(information)})

    def _random_columns(self, survey: Survey, plan: Plan) -> tuple[list[str], Floats]:
        """Their names, and each as a mixture of the standardised design's columns."""
        random, formula = self.job.random, formula_of(self.job, plan.selection)
        assert random and formula
        names, known = [INTERCEPT] * random.intercept, parameter_names(plan)
        features = features_of(formula, plan.selection)
        for term in random.terms:
            label = ":".join(each.name if each.shape else features.get(each, "") for each in term)
            names += (
                survey.groups.get(label)
                or [t.name for t in plan.terms if ":".join(c for c, _ in t.reads) == label][:1]
                or [""]
            )
        if not random.intercept and not all(t.scaled for t in plan.terms if t.name in names):
            raise InputError("Random effects of a category need the random intercept too, as in (1 + ward | site).")
        if "" in names or len(names) > MAX_RANDOM:
            raise InputError(f"The random part may have {MAX_RANDOM} columns, each of them a term of the model.")
        columns = np.eye(len(known))[:, [known.index(name) for name in names]]
        if not random.intercept:  # then a slope must turn about zero, and not about the mean
            columns[0] = (plan.centre / plan.scale) @ columns[1:]
            columns /= np.linalg.norm(columns, axis=0)
        return names, columns


def _latent_variance(loss: Loss, survey: Survey) -> float:
    """Within sites, on the scale of the link (Nakagawa, Johnson and Schielzeth 2017)."""
    return math.pi**2 / 3 if loss.domain == "share" else math.log1p(1 / survey.flat_mean)


def _minimise(expand: Expand, point: Floats) -> Floats:
    """Newton's method, which takes a negative curvature as positive and halves a step that does harm."""
    value, gradient, hessian = expand(point)
    for _ in range(MOST_STEPS):
        sizes, vectors = np.linalg.eigh(hessian)
        move = -vectors @ (vectors.T @ gradient / np.maximum(np.abs(sizes), 1e-10 * np.abs(sizes).max() + 1e-300))
        size = max(np.abs(point).max(), 0.1)
        if (
            sizes[0] < -1e-6 * sizes[-1] or sizes[-1] < 0
        ):  # a variance of zero is stationary even where it is no minimum
            move = move - math.copysign(0.1 * size, gradient @ vectors[:, 0]) * vectors[:, 0]
        elif np.abs(move).max() < 1e-6 * size or -gradient @ move < 1e-11:
            return np.asarray(point + move * (np.abs(move).max() < 1e-3))
        move *= min(1.0, max(0.8 * size, 0.3) / np.abs(move).max())
        while not (there := expand(point + move))[0] <= value + 1e-13 * abs(value):
            if np.abs(move := move / 2).max() < 1e-9:
                return point
        point, (value, gradient, hessian) = point + move, there
    raise RunError("The random effects did not converge. No model was saved. Try a simpler random part.")


def _reml(ask: Ask, at: OwnEffects, rows: int) -> tuple[Floats, Floats, Floats, float, float]:
    """The weights, θ, their information in units of the residual variance, that variance, and the criterion."""
    plan, size, freedom = at.plan, len(at.theta), rows - at.plan.width
    if freedom < 1:
        raise InputError("There are as many terms as rows, so no variance can be estimated.")

    def profiles(thetas: Floats) -> list[tuple[float, Floats, Floats, float]]:
        total, found = ask(Profile(plan=plan, weights=at.weights, loss=at.loss, mix=at.mix, thetas=thetas)), []
        for gram, log_det in zip(map(symmetric, total["gram"]), total["log_det"].tolist(), strict=True):
            change = np.linalg.solve(information := gram[:-1, :-1], gram[:-1, -1])
            variance = max(float(gram[-1, -1] - gram[-1, :-1] @ change) / freedom, 1e-300)
            criterion = log_det + np.linalg.slogdet(information)[1] + freedom * (1 + math.log(2 * math.pi * variance))
            found.append((float(criterion), np.asarray(change, np.float64), information, variance))
        return found

    def expand(theta: Floats) -> tuple[float, Floats, Floats]:
        """By central differences, all in one exchange."""
        step, pairs = 3e-4 * max(np.abs(theta).max(), 0.05), list(combinations(range(size), 2))
        moves = np.vstack([unit := np.eye(size), *(unit[a] + unit[b] for a, b in pairs)])
        here, *others = (each[0] for each in profiles(theta + step * np.vstack([np.zeros(size), moves, -moves])))
        up, down = np.reshape(others, (2, -1))
        hessian = np.diag((bends := (up + down - 2 * here) / step**2)[:size])
        for (a, b), both in zip(pairs, bends[size:], strict=True):
            hessian[a, b] = hessian[b, a] = (both - bends[a] - bends[b]) / 2
        return here, (up - down)[:size] / (2 * step), hessian

    theta = _minimise(expand, at.theta)
    [(criterion, change, information, variance)] = profiles(theta[None])
    to_data = plan.to_data_units()
    criterion -= 2 * np.linalg.slogdet(to_data[to_data.any(axis=1)])[1]  # lme4's design is in the data's units
    return at.weights + change, theta, information, variance, float(criterion)


def _laplace(ask: Ask, at: OwnEffects, rows: int) -> tuple[Floats, Floats, Floats, float, float]:
    width = at.plan.width

    def expand(point: Floats) -> tuple[float, Floats, Floats]:
        total = ask(Laplace(plan=at.plan, weights=point[:width], loss=at.loss, mix=at.mix, theta=point[width:]))
        return float(total["loss"]), total["gradient"], symmetric(total["hessian"])

    value, _, hessian = expand(point := _minimise(expand, np.append(at.weights, at.theta)))
    cross = hessian[:width, width:]
    information = hessian[:width, :width] - cross @ np.linalg.pinv(hessian[width:, width:], 1e-8, True) @ cross.T
    return point[:width], point[width:], information / at.plan.mean_weight, 1.0, 2 * value
