"""Private training by rounds, from gradients that are clipped row by row.

The steps shrink as 1/t, which averages the rounds' noise. So many rounds cost no more accuracy than few.
"""

import math
from collections import Counter
from statistics import NormalDist

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.job import Job
from silofit_common.losses.loss import Loss
from silofit_common.maths.accounting import cost_of
from silofit_common.maths.penalty import Penalty
from silofit_common.protocol.noisy import NoisyGradient
from silofit_server.exact.quadratic import solve_quadratic
from silofit_server.exact.validation import squared_error
from silofit_server.federation.federation import Stage
from silofit_server.private.purse import Purse
from silofit_server.private.stages import LAST_NOISE, Stages
from silofit_server.rounds import ALGORITHMS
from silofit_server.rounds.sampling import Sampler

WHITENING = (0.07, 0.08, 0.1)  # shares of μ²
CLIP = 1.5  # times a typical row's gradient, or more where rows abound


def train(purse: Purse, plan: Plan, stages: Stages, loss: Loss, penalty: Penalty, shift: float) -> tuple[Floats, Loss]:
    """`plan` is the model's own. The stages' has an intercept, and a target that is less by `shift`."""
    session, state, job = purse.session, purse.state, purse.session.job
    federation, moments, used = session.federation, stages.moments, slice(1 - plan.intercepts, -1)
    gram = moments[used, used]
    residual = math.sqrt(
        squared_error(
            moments[used.start :, used.start :],
            least := np.asarray(np.linalg.solve(gram, moments[used, -1]), np.float64),
        )
    )
    start, size, curvature, loss = _scales(job, plan, loss, least, residual, moments, shift)
    mix, weights = np.linalg.inv(np.linalg.cholesky(gram)).T, start if state.weights is None else state.weights
    sampler = Sampler(job, federation.roster, job.sampling != "independent")
    hands = [sampler.draw(number).picked for number in range(1, job.rounds + 1)]
    turns = Counter(site for hand in hands[state.round :] for site in hand)
    epochs = job.local_epochs if "local_epochs" in ALGORITHMS[job.strategy].options else 1
    mu = float(job.mu) * curvature if "mu" in ALGORITHMS[job.strategy].options else 0.0
    worth = stages.rows * math.sqrt(
        (1 - sum(WHITENING)) * cost_of(job.epsilon or 0.0, job.dp_delta) / purse.dilution / epochs
    )
    clip = size * math.sqrt(plan.width) * max(CLIP, min(LAST_NOISE * worth / (2 * plan.width), worth**0.25))
    for number, picked in list(enumerate(hands, 1))[state.round :]:
        federation.stage = Stage(f"round {number}", trains=True)
        cost = purse.checked(min(purse.left(site) / turns[site] for site in picked))
        pace = 3 / (number + 2 * len(federation.roster) / len(picked)) / curvature / epochs
        step = pace if job.lr == "auto" else job.lr / (1 + (job.lr_decay or 0.0) * (number - 1))
        request = NoisyGradient(
            plan=plan, cost=cost, loss=loss, weights=weights, mix=mix, clip=clip, epochs=epochs, step=step, mu=mu
        )
        released = purse.ask(request, picked, job.min_sites or len(picked) // 2 + 1)
        gradient = np.linalg.solve(mix.T, released.sums["gradient"]) / (
            stages.rows * len(released.sites) / len(federation.roster)
        )
        hessian = gram / (step * epochs)
        weights = solve_quadratic(hessian, hessian @ weights - gradient / epochs, penalty, weights)
        turns.subtract(picked)
        state.weights, state.round = weights, number
        state.participation |= {site: state.participation.get(site, 0) + 1 for site in released.sites}
        session.setup.store.record({"round": number, "sites": released.sites, "loss": None})
        session.save()
        if number % max(job.rounds // 10, 1) == 0:
            session.say(f"round {number}/{job.rounds}")
    return weights, loss


def _scales(
    job: Job, plan: Plan, loss: Loss, least: Floats, residual: float, moments: Floats, shift: float
) -> tuple[Floats, float, float, Loss]:
    """Where to start, a typical row's gradient and curvature in η, and the loss at its scale."""
    if loss.of_residual:
        if loss.scale is not None and job.delta == "auto":
            loss = loss.rescaled(max(loss.scale_per_median * 0.6745, 0.05) * residual)
        errors = residual * np.array([NormalDist().inv_cdf(each) for each in np.linspace(0.01, 0.99, 50)])
        curvature = loss.usual_curvature(0.0, residual) or (loss.steepest if loss.smooth else 0.8 / residual)
        return least, float(np.sqrt(np.mean(loss.gradient(0.0, errors) ** 2))), curvature, loss
    mean, sd = float(moments[0, -1]) + shift, math.sqrt(max(moments[-1, -1] - moments[0, -1] ** 2, 0.0))
    mean = (
        min(max(mean, 0.01), 0.99) if loss.domain == "share" else mean if loss.domain == "any" else max(mean, sd / 100)
    )
    start, eta = np.zeros(plan.width), np.float64(loss.start(mean))
    start[: plan.intercepts] = eta
    size = abs(float(loss.gradient(mean + 1.0, eta))) * max(sd, 0.5 * (loss.domain == "share"))
    return start, size, loss.usual_curvature(mean, sd) or loss.steepest, loss
