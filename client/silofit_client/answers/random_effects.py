"""A site's share of a model with random effects, for the site or for groups within it. It solves for those itself."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.exact import gram_of
from silofit_client.answers.footprint import Footprint, at_a_fit, with_products
from silofit_client.answers.roughening import roughened
from silofit_client.rows.matrix import Design
from silofit_client.rows.selected import too_large_for
from silofit_client.site import Site
from silofit_client.uses.additions import Shown
from silofit_common.arrays import Floats, Ints
from silofit_common.design.block import Block
from silofit_common.maths.grouping import sums_by
from silofit_common.maths.newton import MOST_HALVINGS
from silofit_common.maths.triangles import upper
from silofit_common.statistics.centres import Effects, Laplace, OwnEffects, Profile, RandomRequest

STEP = 1e-4
MOST_STEPS = 100


def _residual_gram(site: Site, request: RandomRequest) -> Floats:
    """Return the Gram matrix of the design and the residuals, which keeps more digits than the target would."""
    return gram_of(
        Block(b.z, -b.residuals(request.coefficients), b.row_weights) for b in site.design(request.plan).blocks()
    )


def _groups(site: Site, request: RandomRequest) -> Ints:
    """Return each row's group, from 0."""
    design = site.design(request.plan)
    if request.plan.selection.cluster is None:
        return np.zeros(len(design), np.int64)
    return np.unique(design.rows.clusters[design.chosen], return_inverse=True)[1]


def _blur_of_groups(block: Block, groups: Ints) -> Floats:
    """Return each group's mean secret weight, by which its whole share counts."""
    return np.asarray(np.bincount(groups, block.counts) / np.bincount(groups))


def _cross_products(site: Site, request: RandomRequest, gram: Floats) -> Floats:
    """Return, for each group, the design and the residuals times the random columns."""
    if request.plan.selection.cluster is None:
        return np.asarray(gram[:, :-1] @ request.mix)[None]
    block = site.design(request.plan).whole
    groups = _groups(site, request)
    columns = np.column_stack([block.z, -block.residuals(request.coefficients)])
    each = (sums_by(groups, columns * block.weigh(own)[:, None], groups.max() + 1) for own in (block.z @ request.mix).T)
    return np.stack(list(each), axis=-1)


def _by_group(site: Site, request: RandomRequest) -> Footprint:
    return at_a_fit(site, request) if request.plan.selection.clusters_have_effects else _of_the_site(site, request)


def _of_the_site(site: Site, request: RandomRequest) -> Footprint:
    """Describe a site's random effect. An intercept rests on its own means, and a slope on its cross products too."""
    has_slopes = request.mix.shape[1] > 1 or bool(request.plan.unrotated(request.mix.T).T[1:].round(9).any())
    shown: Shown = "all" if has_slopes else "means"
    return at_a_fit(site, request).seen_alone(shown).but(shows=shown)


@answers(Profile, _by_group)
def profile(site: Site, request: Profile) -> Answer:
    gram = _residual_gram(site, request)
    grams = []
    log_dets = []
    blocks = site.design(request.plan).blocks() if request.plan.selection.row_weights else ()
    of_weights = sum(block.counts @ np.log(block.own_weights) for block in blocks)
    products = _cross_products(site, request, gram)
    blur = np.ones(1)
    if request.plan.selection.cluster:
        blur = _blur_of_groups(site.design(request.plan).whole, _groups(site, request))
    for theta in request.thetas:
        factor = request.factor(theta)
        cross = products @ factor / blur[:, None, None]
        inner = np.eye(len(factor)) + (request.mix @ factor).T @ cross[:, :-1]
        explained = np.tensordot(cross @ np.linalg.inv(inner), cross * blur[:, None, None], ([0, 2], [0, 2]))
        grams.append(upper(gram - explained))
        log_dets.append(blur @ np.linalg.slogdet(inner)[1] - of_weights)
    return Answer({"gram": grams, "log_det": log_dets, "groups": len(products)})


@dataclass
class Mode:
    """Each group's most likely u, for a family with its canonical link. Each search starts from the last."""

    request: RandomRequest
    rows: Block
    groups: Ints
    u: Floats  # a row for each group
    blur: Floats  # of each group

    @classmethod
    def at(cls, site: Site, request: RandomRequest, design: Design | None = None) -> Self:
        rows = (design or site.design(request.plan)).whole
        groups = _groups(site, request)
        blur = _blur_of_groups(rows, groups)
        row_weights = rows.weigh(request.plan.mean_weight / blur[groups])
        u = np.zeros((groups.max() + 1, request.mix.shape[1]))
        return cls(request, replace(rows, row_weights=row_weights), groups, u, blur)

    @cached_property
    def z(self) -> Floats:
        return self.rows.z @ self.request.mix

    def _by_group(self, values: Floats) -> Floats:
        return sums_by(self.groups, values, len(self.u))

    def _moved(self, a: Floats, effects: Floats) -> Floats:
        """Return what its group's effects add to each row's η."""
        return np.asarray(np.einsum("ij,ij->i", a, effects[self.groups]))

    def _curvatures(self, a: Floats, eta: Floats) -> Floats:
        weights = self.rows.weigh(self.request.loss.curvature(self.rows.y, eta))
        return np.eye(a.shape[1]) + self._by_group(np.einsum("i,ij,ik->ijk", weights, a, a))

    def eta(self, coefficients: Floats, theta: Floats) -> Floats:
        """Return the linear predictor with the most likely u, which it keeps. All the groups step at once."""
        rows = self.rows
        loss = self.request.loss
        fixed = rows.eta(coefficients)
        a = self.z @ self.request.factor(theta)

        def objective(u: Floats) -> Floats:
            losses = self._by_group(rows.weigh(loss.value(rows.y, fixed + self._moved(a, u))))
            return np.asarray(losses + (u * u).sum(axis=1) / 2)

        for _ in range(MOST_STEPS):
            eta = fixed + self._moved(a, self.u)
            gradient = self._by_group(a * rows.weigh(loss.gradient(rows.y, eta))[:, None]) + self.u
            step = -np.linalg.solve(self._curvatures(a, eta), gradient[..., None])[..., 0]
            length = np.abs(step).max()
            if length > 1e-4:
                before = objective(self.u)
                for _ in range(MOST_HALVINGS):
                    if not (worse := ~(objective(self.u + step) <= before * (1 + 1e-12))).any():
                        break
                    step[worse] /= 2
            self.u = self.u + np.nan_to_num(step)
            if not length > 1e-8:
                break
        return np.asarray(fixed + self._moved(a, self.u))

    def share(self, point: Floats) -> tuple[float, Floats]:
        """Σ loss + u²/2 + log det(I + Λ'Z'WZΛ)/2 at the mode, and its gradient. The mode moves with the point."""
        rows = self.rows
        loss = self.request.loss
        coefficients, theta = np.split(point, [self.request.plan.width])
        eta = self.eta(coefficients, theta)
        a = self.z @ self.request.factor(theta)
        g = rows.weigh(loss.gradient(rows.y, eta))
        w = rows.weigh(loss.curvature(rows.y, eta))
        inner = self._curvatures(a, eta)
        inverse = np.linalg.inv(inner)
        spread = np.einsum("ij,ijk->ik", a, inverse[self.groups])
        bend = w * loss.link.bend(eta) * np.einsum("ij,ij->i", spread, a) / 2
        shift = self._by_group(spread * bend[:, None])
        pull = g + bend - w * self._moved(a, shift)
        by_row = pull[:, None] * self.u[self.groups] - g[:, None] * shift[self.groups] + w[:, None] * spread
        blur = self.blur[self.groups]
        of_groups = (self.u**2).sum(axis=1) + np.linalg.slogdet(inner)[1]
        value = blur @ rows.weigh(loss.value(rows.y, eta)) + self.blur @ of_groups / 2
        of_theta = (self.z.T * blur @ by_row)[np.tril_indices(a.shape[1])]
        return float(value), np.concatenate([blur * pull @ rows.z, of_theta])


def _laplace_footprint(site: Site, request: Laplace) -> Footprint:
    def feasible() -> None:
        if site.rows(request.plan.selection).large:
            raise too_large_for("a family with random effects")

    return with_products(_by_group(site, request)).but(feasible=feasible)


@answers(Laplace, _laplace_footprint)
def laplace(site: Site, request: Laplace) -> Answer:
    mode = Mode.at(site, request)
    point = np.append(request.coefficients, request.theta)
    value, gradient = mode.share(point)
    if rough := roughened(site, request.plan, point, "hessian"):
        mode = replace(Mode.at(site, request, rough), u=mode.u)
    hessian = np.array(
        [mode.share(point + each)[1] - mode.share(point - each)[1] for each in STEP * np.eye(len(point))]
    )
    return Answer(
        {
            "loss": value,
            "gradient": gradient,
            "hessian": upper(hessian + hessian.T) / (4 * STEP),
            "groups": len(mode.u),
        },
        is_rough=rough is not None,
    )


@answers(OwnEffects, _of_the_site)
def own_effects(site: Site, request: OwnEffects) -> Answer:
    factor = request.factor(request.theta)
    if not request.loss.quadratic:
        (mode := Mode.at(site, request)).eta(request.coefficients, request.theta)
        return Answer(clear=Effects(effects=factor @ mode.u[0]))
    cross = _residual_gram(site, request)[:, :-1] @ (columns := request.mix @ factor)
    return Answer(
        clear=Effects(effects=factor @ np.linalg.solve(np.eye(len(factor)) + columns.T @ cross[:-1], cross[-1]))
    )
