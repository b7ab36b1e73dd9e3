"""Private training by rounds, from gradients that are clipped row by row.

The steps shrink as 1/t, which averages the rounds' noise. So many rounds cost no more accuracy than few.
"""

import math
from collections import Counter
from statistics import NormalDist

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.likelihoods.loss import Loss
from silofit_common.maths.penalty import Penalty, solve_quadratic
from silofit_common.spec.analyses import ModelSpec, RegressionByRounds
from silofit_common.spec.strategies import STRATEGIES
from silofit_common.statistics.noisy import NoisyGradient
from silofit_server.federation.federation import Stage
from silofit_server.private.budget import PrivacyBudget
from silofit_server.private.stages import LAST_NOISE, Stages
from silofit_server.rounds.sampling import Sampler
from silofit_server.solvers.least_squares import squared_error

WHITENING = (0.07, 0.08, 0.1)  # shares of μ²
CLIP = 1.5  # times a typical row's gradient, or more where rows abound


def train(
    analysis: RegressionByRounds, budget: PrivacyBudget, plan: Plan, stages: Stages, penalty: Penalty, shift: float
) -> tuple[Floats, Loss]:
    """Train by noisy rounds. `plan` is the model's. The stages' has an intercept, and a target less by `shift`."""
    session = budget.session
    state = budget.state
    federation = session.federation
    moments = stages.moments
    used = slice(1 - plan.intercepts, -1)
    gram = moments[used, used]
    residual = math.sqrt(
        squared_error(
            moments[used.start :, used.start :],
            least_squares := np.asarray(np.linalg.solve(gram, moments[used, -1]), np.float64),
        )
    )
    start, size, curvature, loss = _scales(analysis.model, plan, least_squares, residual, moments, shift)
    mix = np.linalg.inv(np.linalg.cholesky(gram)).T
    coefficients = start if state.coefficients is None else state.coefficients
    sampler = Sampler(analysis, federation.roster, analysis.sampling != "independent")
    hands = [sorted(sampler.pick(number)) for number in range(1, analysis.rounds + 1)]
    turns = Counter(site for hand in hands[state.round :] for site in hand)
    epochs = analysis.local_epochs if "local_epochs" in STRATEGIES[analysis.strategy].options else 1
    mu = float(analysis.mu) * curvature if "mu" in STRATEGIES[analysis.strategy].options else 0.0
    worth = stages.rows * math.sqrt((1 - sum(WHITENING)) * budget.noise.cost / budget.dilution / epochs)
    clip = size * math.sqrt(plan.width) * max(CLIP, min(LAST_NOISE * worth / (2 * plan.width), worth**0.25))
    for number, picked in list(enumerate(hands, 1))[state.round :]:
        federation.stage = Stage(f"round {number}", trains=True)
        cost = budget.checked(min(budget.left(site) / turns[site] for site in picked))
        pace = 3 / (number + 2 * len(federation.roster) / len(picked)) / curvature / epochs
        step = pace if analysis.lr == "auto" else analysis.lr / (1 + (analysis.lr_decay or 0.0) * (number - 1))
        request = NoisyGradient(
            plan=plan,
            cost=cost,
            loss=loss,
            coefficients=coefficients,
            mix=mix,
            clip=clip,
            epochs=epochs,
            step=step,
            mu=mu,
        )
        released = budget.ask(request, picked, analysis.min_sites or len(picked) // 2 + 1)
        gradient = np.linalg.solve(mix.T, released.sums["gradient"]) / (
            stages.rows * len(released.sites) / len(federation.roster)
        )
        hessian = gram / (step * epochs)
        coefficients = solve_quadratic(hessian, hessian @ coefficients - gradient / epochs, penalty, coefficients)
        turns.subtract(picked)
        state.coefficients = coefficients
        state.round = number
        state.participation |= {site: state.participation.get(site, 0) + 1 for site in released.sites}
        session.setup.store.record({"round": number, "sites": released.sites, "loss": None})
        session.save()
        if number % max(analysis.rounds // 10, 1) == 0:
            session.say(f"round {number}/{analysis.rounds}")
    return coefficients, loss


def _scales(
    model: ModelSpec, plan: Plan, least_squares: Floats, residual: float, moments: Floats, shift: float
) -> tuple[Floats, float, float, Loss]:
    """Return where to start, a typical row's gradient and curvature in η, and the loss at its scale."""
    loss = model.loss
    if loss.of_residual:
        if model.finds_scale:
            loss = loss.rescaled(max(loss.scale_per_median * 0.6745, 0.05) * residual)
        errors = residual * np.array([NormalDist().inv_cdf(each) for each in np.linspace(0.01, 0.99, 50)])
        curvature = loss.usual_curvature(0.0, residual) or (loss.steepest if loss.smooth else 0.8 / residual)
        return least_squares, float(np.sqrt(np.mean(loss.gradient(0.0, errors) ** 2))), curvature, loss
    mean = float(moments[0, -1]) + shift
    sd = math.sqrt(max(moments[-1, -1] - moments[0, -1] ** 2, 0.0))
    mean = loss.outcome.possible_mean(mean, sd)
    start = np.zeros(plan.width)
    eta = np.float64(loss.start(mean))
    start[: plan.intercepts] = eta
    size = abs(float(loss.gradient(mean + 1.0, eta))) * max(sd, 0.5 if loss.outcome.is_yes_or_no else 0.0)
    return start, size, loss.usual_curvature(mean, sd) or loss.steepest, loss
