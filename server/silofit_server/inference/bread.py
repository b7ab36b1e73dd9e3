"""The pooled curvature at the fit. Standard errors are worked out in a basis that makes it the identity."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.losses.family import Family
from silofit_common.losses.quantile import Quantile
from silofit_common.maths.triangles import symmetric
from silofit_common.protocol.evaluation import Densities, Information
from silofit_common.protocol.request import Request
from silofit_server.session.method import Fit


def curvature_requests(fit: Fit) -> list[Request]:
    """None where the Gram matrix is the curvature, or stands in for it."""
    if isinstance(fit.loss, Family):
        return [Information(plan=fit.plan, weights=fit.weights, loss=fit.loss)]
    if not isinstance(fit.loss, Quantile):
        return []
    gap = fit.weights if fit.gap is None else fit.gap  # a manifest has no gap yet
    usual = math.sqrt(max(float(gap @ fit.basis.gram[:-1, :-1] @ gap), 0.0)) if fit.basis else 0.0
    return [Densities(plan=fit.plan, gap=gap, smallest=max(usual / 4, fit.loss.bandwidth))]


def rebased(fit: Fit, sums: Mapping[str, Floats]) -> Fit:
    if fit.basis is None or "information" not in sums:
        return fit
    step = fit.basis.step
    values, vectors = np.linalg.eigh(step.T @ symmetric(sums["information"]) @ step / fit.rows)
    return replace(fit, basis=replace(fit.basis, step=step @ vectors / np.sqrt(np.maximum(values, 1e-16 * values[-1]))))
