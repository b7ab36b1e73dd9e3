"""A site's share of a model in which its own effects are random. It solves for those itself."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.exact import gram_of
from silofit_client.design.matrix import Block
from silofit_client.site import Site
from silofit_common.arrays import Floats
from silofit_common.maths.triangles import upper
from silofit_common.protocol.centres import Effects, Laplace, OwnEffects, Profile, RandomRequest

MOST_STEPS, STEP = 100, 1e-4


def _residual_gram(site: Site, request: RandomRequest) -> Floats:
    """Of the design and the residuals at the request's weights, which keeps more digits than the target would."""
    return gram_of(Block(b.z, -b.residuals(request.weights), b.w) for b in site.design(request.plan).blocks())


@answers(Profile)
def profile(site: Site, request: Profile) -> Answer:
    gram, grams, log_dets = _residual_gram(site, request), [], []
    blocks = site.design(request.plan).blocks() if request.plan.selection.weights else ()
    of_weights = sum(np.log(block.weigh(np.ones(len(block)))).sum() for block in blocks)
    for theta in request.thetas:
        columns = request.mix @ request.factor(theta)
        cross = gram[:, :-1] @ columns
        inner = np.eye(columns.shape[1]) + columns.T @ cross[:-1]
        grams.append(upper(gram - cross @ np.linalg.solve(inner, cross.T)))
        log_dets.append(np.linalg.slogdet(inner)[1] - of_weights)
    return Answer({"gram": grams, "log_det": log_dets})


@dataclass
class Mode:
    """The most likely u, for a family with its canonical link. Each search starts from the last."""

    request: RandomRequest
    rows: Block
    u: Floats

    @classmethod
    def at(cls, site: Site, request: RandomRequest) -> Self:
        rows = site.design(request.plan).whole
        weights = rows.weigh(np.full(len(rows), request.plan.mean_weight))
        return cls(request, replace(rows, w=weights), np.zeros(request.mix.shape[1]))

    @cached_property
    def z(self) -> Floats:
        return self.rows.z @ self.request.mix

    def eta(self, weights: Floats, theta: Floats) -> Floats:
        rows, loss, fixed, a = self.rows, self.request.loss, self.rows.eta(weights), self.z @ self.request.factor(theta)

        def objective(u: Floats) -> float:
            return float(rows.weigh(loss.value(rows.y, fixed + a @ u)).sum() + u @ u / 2)

        for _ in range(MOST_STEPS):
            eta = fixed + a @ self.u
            inner = np.eye(len(self.u)) + a.T * rows.weigh(loss.curvature(rows.y, eta)) @ a
            move = np.linalg.solve(inner, rows.weigh(loss.gradient(rows.y, eta)) @ a + self.u)
            if (length := float(np.abs(a @ move).max())) > 0.5:
                here = objective(self.u)
                move = next((move / 2**n for n in range(60) if objective(self.u - move / 2**n) <= here), 0 * move)
            self.u = self.u - move
            if not length > 1e-7:
                break
        return np.asarray(fixed + a @ self.u)

    def share(self, point: Floats) -> tuple[float, Floats]:
        """Σ loss + u²/2 + log det(I + Λ'Z'WZΛ)/2 at the mode, and its gradient. The mode moves with the point."""
        rows, loss, (weights, theta) = self.rows, self.request.loss, np.split(point, [self.request.plan.width])
        eta, a = self.eta(weights, theta), self.z @ self.request.factor(theta)
        g, w = rows.weigh(loss.gradient(rows.y, eta)), rows.weigh(loss.curvature(rows.y, eta))
        inverse = np.linalg.inv(inner := np.eye(len(self.u)) + a.T * w @ a)
        bend = w * loss.link.bend(eta) * np.einsum("ij,ij->i", a @ inverse, a) / 2
        shift = inverse @ (bend @ a)
        pull = g + bend - w * (a @ shift)
        in_factor = np.outer(pull @ self.z, self.u) - np.outer(g @ self.z, shift) + self.z.T * w @ a @ inverse
        value = rows.weigh(loss.value(rows.y, eta)).sum() + (self.u @ self.u + np.linalg.slogdet(inner)[1]) / 2
        return float(value), np.concatenate([pull @ rows.z, in_factor[np.tril_indices(len(self.u))]])


@answers(Laplace)
def laplace(site: Site, request: Laplace) -> Answer:
    mode, point = Mode.at(site, request), np.append(request.weights, request.theta)
    value, gradient = mode.share(point)
    hessian = np.array(
        [mode.share(point + each)[1] - mode.share(point - each)[1] for each in STEP * np.eye(len(point))]
    )
    return Answer({"loss": value, "gradient": gradient, "hessian": upper(hessian + hessian.T) / (4 * STEP)})


@answers(OwnEffects)
def own_effects(site: Site, request: OwnEffects) -> Answer:
    factor = request.factor(request.theta)
    if not request.loss.quadratic:
        (mode := Mode.at(site, request)).eta(request.weights, request.theta)
        return Answer(clear=Effects(effects=factor @ mode.u))
    cross = _residual_gram(site, request)[:, :-1] @ (columns := request.mix @ factor)
    return Answer(
        clear=Effects(effects=factor @ np.linalg.solve(np.eye(len(factor)) + columns.T @ cross[:-1], cross[-1]))
    )
