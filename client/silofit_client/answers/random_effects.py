"""A site's share of a model in which its own effects are random. It solves for those itself."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.exact import gram_of
from silofit_client.answers.footprint import Footprint, at_a_fit
from silofit_client.answers.uses import BySite
from silofit_client.rows.selected import too_large_for
from silofit_client.site import Site
from silofit_common.arrays import Floats
from silofit_common.design.block import Block
from silofit_common.maths.newton import Expansion, Newton
from silofit_common.maths.triangles import upper
from silofit_common.statistics.centres import Effects, Laplace, OwnEffects, Profile, RandomRequest

STEP = 1e-4


def _residual_gram(site: Site, request: RandomRequest) -> Floats:
    """Of the design and the residuals at the request's weights, which keeps more digits than the target would."""
    return gram_of(
        Block(b.z, -b.residuals(request.coefficients), b.row_weights) for b in site.design(request.plan).blocks()
    )


def _by_site(site: Site, request: RandomRequest) -> Footprint:
    """A random intercept rests on each site's own means, and a random slope on its own cross products too."""
    has_slopes = request.mix.shape[1] > 1 or bool(request.plan.unrotated(request.mix)[1:].round(9).any())
    shown: BySite = "all" if has_slopes else "means"
    return at_a_fit(site, request).but(by_site=shown, shows=shown)


@answers(Profile, _by_site)
def profile(site: Site, request: Profile) -> Answer:
    gram = _residual_gram(site, request)
    grams = []
    log_dets = []
    blocks = site.design(request.plan).blocks() if request.plan.selection.row_weights else ()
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
        row_weights = rows.weigh(np.full(len(rows), request.plan.mean_weight))
        return cls(request, replace(rows, row_weights=row_weights), np.zeros(request.mix.shape[1]))

    @cached_property
    def z(self) -> Floats:
        return self.rows.z @ self.request.mix

    def eta(self, coefficients: Floats, theta: Floats) -> Floats:
        """The linear predictor with the most likely u, which it keeps."""
        rows = self.rows
        loss = self.request.loss
        fixed = rows.eta(coefficients)
        a = self.z @ self.request.factor(theta)

        def expand(u: Floats) -> Expansion:
            eta = fixed + a @ u
            return Expansion(
                value=float(rows.weigh(loss.value(rows.y, eta)).sum() + u @ u / 2),
                gradient=rows.weigh(loss.gradient(rows.y, eta)) @ a + u,
                hessian=np.eye(len(u)) + a.T * rows.weigh(loss.curvature(rows.y, eta)) @ a,
            )

        found = Newton(expand=expand, tolerance=1e-13, log_likelihood=True).minimise(self.u)
        self.u = found.point if found else self.u
        return np.asarray(fixed + a @ self.u)

    def share(self, point: Floats) -> tuple[float, Floats]:
        """Σ loss + u²/2 + log det(I + Λ'Z'WZΛ)/2 at the mode, and its gradient. The mode moves with the point."""
        rows = self.rows
        loss = self.request.loss
        (coefficients, theta) = np.split(point, [self.request.plan.width])
        eta = self.eta(coefficients, theta)
        a = self.z @ self.request.factor(theta)
        g = rows.weigh(loss.gradient(rows.y, eta))
        w = rows.weigh(loss.curvature(rows.y, eta))
        inverse = np.linalg.inv(inner := np.eye(len(self.u)) + a.T * w @ a)
        bend = w * loss.link.bend(eta) * np.einsum("ij,ij->i", a @ inverse, a) / 2
        shift = inverse @ (bend @ a)
        pull = g + bend - w * (a @ shift)
        in_factor = np.outer(pull @ self.z, self.u) - np.outer(g @ self.z, shift) + self.z.T * w @ a @ inverse
        value = rows.weigh(loss.value(rows.y, eta)).sum() + (self.u @ self.u + np.linalg.slogdet(inner)[1]) / 2
        return float(value), np.concatenate([pull @ rows.z, in_factor[np.tril_indices(len(self.u))]])


def _laplace_footprint(site: Site, request: Laplace) -> Footprint:
    def feasible() -> None:
        if site.rows(request.plan.selection).large:
            raise too_large_for("a family with random effects")

    return _by_site(site, request).but(feasible=feasible)


@answers(Laplace, _laplace_footprint)
def laplace(site: Site, request: Laplace) -> Answer:
    mode = Mode.at(site, request)
    point = np.append(request.coefficients, request.theta)
    value, gradient = mode.share(point)
    hessian = np.array(
        [mode.share(point + each)[1] - mode.share(point - each)[1] for each in STEP * np.eye(len(point))]
    )
    return Answer({"loss": value, "gradient": gradient, "hessian": upper(hessian + hessian.T) / (4 * STEP)})


@answers(OwnEffects, _by_site)
def own_effects(site: Site, request: OwnEffects) -> Answer:
    factor = request.factor(request.theta)
    if not request.loss.quadratic:
        (mode := Mode.at(site, request)).eta(request.coefficients, request.theta)
        return Answer(clear=Effects(effects=factor @ mode.u))
    cross = _residual_gram(site, request)[:, :-1] @ (columns := request.mix @ factor)
    return Answer(
        clear=Effects(effects=factor @ np.linalg.solve(np.eye(len(factor)) + columns.T @ cross[:-1], cross[-1]))
    )
