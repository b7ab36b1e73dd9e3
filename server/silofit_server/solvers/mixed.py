"""Random effects: REML for a linear model, and the Laplace approximation for a family, as in R's lme4.

θ is the lower triangle of Λ. Its signs are free, so a variance of zero is an ordinary minimum and needs no bound.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.plan import INTERCEPT, Plan
from silofit_common.errors import InputError, RunError
from silofit_common.formula.formula import Formula
from silofit_common.likelihoods.likelihood import profile_matrix
from silofit_common.likelihoods.loss import Loss
from silofit_common.maths.newton import Expansion, Newton
from silofit_common.maths.triangles import symmetric, upper
from silofit_common.names import listing
from silofit_common.results.inference import Freedom
from silofit_common.results.sections import RandomEffects
from silofit_common.spec.analyses import Fitting
from silofit_common.statistics.centres import MAX_RANDOM, Laplace, OwnEffects, Profile
from silofit_common.statistics.evaluation import Varies
from silofit_common.statistics.request import Request
from silofit_server.federation.federation import Stage
from silofit_server.federation.totals import Ask
from silofit_server.inference.errors import rebased
from silofit_server.session.fit import Fit
from silofit_server.session.session import Session
from silofit_server.survey.shapes import features_of, formula_of
from silofit_server.survey.survey import Survey

ZERO = 1e-4


class _Variances(NamedTuple):
    coefficients: Floats
    theta: Floats
    information: Floats  # of the coefficients, in units of the residual variance
    variance: float  # of the residuals
    criterion: float
    groups: int
    freedom: Freedom | None = None


def mixed_requests(fit: Fit, has_slopes: bool) -> list[Request]:
    at: dict[str, Any] = fit.at_loss | {"mix": np.eye(fit.plan.width, 2 if has_slopes else 1)}
    share = Profile(**at, thetas=np.ones((1, 1))) if fit.loss.quadratic else Laplace(**at, theta=np.ones(1))
    if fit.plan.selection.cluster:
        return [share]
    return [share, OwnEffects(**at, theta=np.ones(1)), *([] if fit.loss.quadratic else [Varies(plan=fit.plan)])]


def with_random_effects(analysis: Fitting, session: Session, survey: Survey, plain: Fit) -> Fit:
    """Return the fit with random effects. `plain` is that without them, from which the search starts."""
    if plain.separated:
        raise InputError(
            f"Separation in {listing(plain.separated)} leaves no finite fit. Merge levels, or drop the term."
        )
    session.federation.stage = Stage("the random effects")
    ask = session.federation.ask
    plan = plain.plan
    names, columns = _random_columns(formula_of(analysis, plan.selection), survey, plan)
    mix = plan.rotated(columns.T).T
    if not np.allclose(plan.unrotated(mix.T).T, columns, atol=1e-6):
        raise InputError("A term with a random slope follows from the other terms. Drop one of them.")
    start = Laplace(**plain.at_loss, mix=mix, theta=0.5 * np.eye(len(names))[np.tril_indices(len(names))])
    found = _reml(ask, start, survey.rows) if plain.loss.quadratic else _laplace(ask, start)

    factor = start.factor(found.theta)
    singular = bool((np.abs(np.diag(factor)) < ZERO).any())
    if singular:
        factor[np.abs(factor) < ZERO] = 0.0
        session.note("The random effects are singular: a variance is estimated at zero, or a correlation at ±1.")
    to_data = (plan.to_data_units() @ mix)[
        [0 if name == INTERCEPT else plan.coefficient_names.index(name) for name in names]
    ]
    covariance = found.variance * to_data @ factor @ factor.T @ to_data.T
    sd = np.sqrt(np.diag(covariance))
    sizes = np.where(sd > 0, sd, 1.0)
    between = found.variance * float(factor[0] @ factor[0])
    within = found.variance * plan.mean_weight if plain.loss.quadratic else _latent_variance(plain.loss, survey)
    group = plan.selection.cluster
    fitted = dict(start.but(coefficients=found.coefficients, theta=found.theta))
    answers = {} if group else ask(OwnEffects(**fitted)).clear
    random = RandomEffects(
        sd=dict(zip(names, sd.tolist(), strict=True)),
        correlations=(covariance / np.outer(sizes, sizes)).tolist(),
        residual_sd=math.sqrt(within) if plain.loss.quadratic else None,
        icc=between / (between + within) if INTERCEPT in names else None,
        criterion=found.criterion,
        singular=singular,
        group=group,
        groups=found.groups if group else None,
        sites={
            site: dict(zip(names, (to_data @ each.effects * factor.any() + 0.0).tolist(), strict=True))
            for site, each in answers.items()
            if each.effects is not None and each.effects.shape == sd.shape
        },
    )
    freedom = found.freedom
    if freedom is None and not group:
        freedom = by_the_number_of_sites(plan, names, len(survey.sites), ask(Varies(plan=plan))["varies"])
    fit = replace(plain, coefficients=found.coefficients, random=random, variance=found.variance, freedom=freedom)
    return rebased(fit, {"information": upper(found.information)})


def _random_columns(formula: Formula, survey: Survey, plan: Plan) -> tuple[list[str], Floats]:
    """Return the random columns' names, and each as a mixture of the standardised design's columns."""
    random = formula.random
    assert random
    names = [INTERCEPT] if random.intercept else []
    features = features_of(formula, plan.selection)
    for term in random.terms:
        label = ":".join(each.name if each.shape else features.get(each, "") for each in term)
        single = [each.name for each in plan.terms if ":".join(column for column, _ in each.reads) == label]
        names += survey.groups.get(label) or single[:1] or [""]
    if not random.intercept and not all(term.scaled for term in plan.terms if term.name in names):
        raise InputError("Random effects of a category need the random intercept too, as in (1 + ward | site).")
    if "" in names or len(names) > MAX_RANDOM:
        raise InputError(f"The random part may have {MAX_RANDOM} columns, each of them a term of the model.")
    known = plan.coefficient_names
    columns = np.eye(len(known))[:, [0 if name == INTERCEPT else known.index(name) for name in names]]
    if random.intercept:
        columns[: plan.intercepts, 0] = 1.0
    if not random.intercept:  # then a slope must turn about zero, and not about the mean
        columns[: plan.intercepts] = (plan.centre / plan.scale) @ columns[plan.intercepts :]
        columns /= np.linalg.norm(columns, axis=0)
    return names, columns


def _minimise(expand: Callable[[Floats], Expansion], start: Floats) -> Floats:
    found = Newton(expand=expand, tolerance=1e-5, exact_hessian=False, convex=False, log_likelihood=True).minimise(
        start
    )
    if found is None:
        raise RunError("The random effects did not converge. No model was saved. Try a simpler random part.")
    return found.point


def _latent_variance(loss: Loss, survey: Survey) -> float:
    """Return the variance within sites, on the scale of the link (Nakagawa, Johnson and Schielzeth 2017)."""
    return math.pi**2 / 3 if loss.outcome.is_yes_or_no else math.log1p(1 / survey.outcome_mean)


def _reml(ask: Ask, at: Laplace, rows: int) -> _Variances:
    plan = at.plan
    size = len(at.theta)
    freedom = rows - at.plan.width
    if freedom < 1:
        raise InputError("There are as many terms as rows, so no variance can be estimated.")

    groups = 0

    def profiles(thetas: Floats) -> list[tuple[float, Floats, Floats, float]]:
        nonlocal groups
        total = ask(Profile(plan=plan, coefficients=at.coefficients, loss=at.loss, mix=at.mix, thetas=thetas))
        groups = round(float(total["groups"]))
        if plan.selection.cluster and groups * at.mix.shape[1] >= rows:
            raise InputError(
                f"'{plan.selection.cluster}' has {groups:,} groups in {rows:,} rows, so their effects cannot be told "
                "from the residuals. Random effects need several rows in a group."
            )
        found = []
        for gram, log_det in zip(map(symmetric, total["gram"]), total["log_det"].tolist(), strict=True):
            change = np.linalg.solve(information := gram[:-1, :-1], gram[:-1, -1])
            variance = max(float(gram[-1, -1] - gram[-1, :-1] @ change) / freedom, 1e-300)
            criterion = log_det + np.linalg.slogdet(information)[1] + freedom * (1 + math.log(2 * math.pi * variance))
            found.append((float(criterion), np.asarray(change, np.float64), information, variance))
        return found

    def expand(theta: Floats) -> Expansion:
        """Expand by central differences, all in one exchange."""
        step = _difference_step(theta)
        pairs = list(combinations(range(size), 2))
        moves = np.vstack([unit := np.eye(size), *(unit[a] + unit[b] for a, b in pairs)])
        here, *others = (each[0] for each in profiles(theta + step * np.vstack([np.zeros(size), moves, -moves])))
        up, down = np.reshape(others, (2, -1))
        hessian = np.diag((bends := (up + down - 2 * here) / step**2)[:size])
        for (a, b), both in zip(pairs, bends[size:], strict=True):
            hessian[a, b] = hessian[b, a] = (both - bends[a] - bends[b]) / 2
        return Expansion(here, (up - down)[:size] / (2 * step), hessian)

    theta = _minimise(expand, at.theta)
    step = _difference_step(theta)
    (criterion, change, information, variance), *beside = profiles(
        theta + step * np.vstack([np.zeros(size), np.eye(size), -np.eye(size)])
    )
    to_data = plan.to_data_units()

    def covariance(information: Floats, variance: float) -> Floats:
        return np.asarray(variance * to_data @ np.linalg.inv(information) @ to_data.T)

    up, down = np.split(np.array([covariance(*each[2:]) for each in beside]), 2)
    degrees = satterthwaite(covariance(information, variance), (up - down) / (2 * step), expand(theta).hessian, freedom)
    criterion -= 2 * np.linalg.slogdet(to_data[to_data.any(axis=1)])[1]  # lme4's design is in the data's units
    return _Variances(at.coefficients + change, theta, information, variance, float(criterion), groups, degrees)


def _difference_step(theta: Floats) -> float:
    return 3e-4 * max(float(np.abs(theta).max()), 0.05)


def _laplace(ask: Ask, at: Laplace) -> _Variances:
    width = at.plan.width
    groups = 0

    def expand(point: Floats) -> Expansion:
        nonlocal groups
        total = ask(Laplace(plan=at.plan, coefficients=point[:width], loss=at.loss, mix=at.mix, theta=point[width:]))
        groups = round(float(total["groups"]))
        return Expansion(float(total["loss"]), total["gradient"], symmetric(total["hessian"]))

    point = _minimise(expand, np.append(at.coefficients, at.theta))
    there = expand(point)
    profile = profile_matrix(there.hessian, width)
    information = profile @ there.hessian @ profile.T / at.plan.mean_weight
    return _Variances(point[:width], point[width:], information, 1.0, 2 * there.value, groups)


def satterthwaite(covariance: Floats, slopes: Floats, hessian: Floats, residual_df: int) -> Freedom:
    """Return a linear model's freedom. `slopes` are the covariance's derivatives in θ. `hessian` is REML's.

    Both are along the best residual variance for each θ, so what is left of that variance's error is independent.
    """
    curvatures, directions = np.linalg.eigh(hessian)
    known = curvatures > 1e-8  # as in lmerTest
    changes = np.tensordot((directions[:, known] * np.sqrt(2 / curvatures[known])).T, slopes, axes=1)
    return Freedom(changes=[*changes.tolist(), (covariance * math.sqrt(2 / residual_df)).tolist()])


def by_the_number_of_sites(plan: Plan, random: Collection[str], sites: int, varies: Floats) -> Freedom:
    """Return a family's freedom. A term with a random effect, or constant within sites, rests on the sites alone.

    `varies` counts the sites within which each feature varies.
    """
    constant = {name for name, count in zip(plan.selection.features, varies, strict=True) if not count}
    of_sites = [term.name for term in plan.terms if all(column in constant for column, _ in term.reads)]
    own_parts = {
        term.name: ":".join(part.name for part in term.factors if part.reads[0][0] not in constant)
        for term in plan.terms
    }
    left = max(sites - 1 - len(of_sites), 1)
    between = [INTERCEPT in random, *((own_parts[term.name] or INTERCEPT) in random for term in plan.terms)]
    return Freedom(most=[left if each else None for each in between])
