"""The contract of a Loss with one linear predictor. The multinomial's is in server/test_multinomial.py."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch

import silofit
from silofit_common.design.outcome import NumericOutcome
from silofit_common.design.plan import Plan
from silofit_common.design.selection import Selection
from silofit_common.likelihoods import LOSSES
from silofit_common.statistics.training import Measure
from support.tables import pooled, weights
from support.wiring import Wiring

RANDOM = np.random.default_rng(0)
Y, ETA = RANDOM.uniform(0.05, 0.95, 200), RANDOM.uniform(0.1, 3, 200)


@pytest.fixture(params=[*(name for name in LOSSES if name != "multinomial-logit"), "counts"])
def loss(request):
    return LOSSES[request.param]().rescaled(1.3)


def etas(loss):
    return -ETA if loss.kind == "binomial-log" else ETA


@pytest.mark.parametrize("smoothing", [0, 0.3])
def test_gradient_and_curvature_are_the_derivatives_of_the_value(loss, smoothing):
    loss, ETA = loss.smoothed(smoothing), etas(loss)
    for function, derivative in ((loss.value, loss.gradient), (loss.gradient, loss.curvature)):
        slope = (function(Y, ETA + 1e-6) - function(Y, ETA - 1e-6)) / 2e-6
        np.testing.assert_allclose(derivative(Y, ETA), slope, rtol=1e-6, atol=1e-8)
    eta = torch.tensor(ETA, requires_grad=True)
    loss.in_torch(torch.tensor(Y), eta).backward()
    np.testing.assert_allclose(loss.gradient(Y, ETA), eta.grad, rtol=1e-12)


def test_it_is_what_it_declares(loss):
    ETA = etas(loss)
    assert (loss.value(Y, ETA) >= 0).all() and (loss.information(Y, ETA) >= 0).all()
    assert (loss.curvature(Y, ETA) >= 0).all() or not loss.convex
    np.testing.assert_allclose(loss.gradient(Y, loss.link.to_eta(Y)), 0, atol=1e-12)
    least = 1.3 * np.log(2) if loss.kind == "quantile" else 0  # its smoothing lifts it
    np.testing.assert_allclose(loss.value(Y, loss.link.to_eta(Y)), least, atol=1e-12)
    assert loss.link.to_mean(loss.start(0.4)) == pytest.approx(0.4)
    assert np.allclose(loss.value(Y + 1, ETA + 1), loss.value(Y, ETA)) == loss.of_residual
    assert np.allclose(loss.curvature(Y, ETA), loss.steepest) == loss.quadratic
    assert np.abs(loss.smoothed(0.01).value(Y, ETA) - loss.value(Y, ETA)).max() <= 0.01
    assert loss.smooth or loss.gradient_leak(Y, ETA)


def test_it_crosses_the_wire(loss):
    request = Measure(
        plan=Plan.unscaled(Selection(outcome=NumericOutcome(name="y"), features=()), (), {}),
        coefficients=np.zeros(1),
        loss=loss,
    )
    assert Measure.unpack(request.pack()).loss == loss


@pytest.mark.parametrize(
    ("job", "tolerance"),
    [
        ({"strategy": "exact"}, 1e-8),
        *(({"strategy": "fedsvrg", "backend": each, "rounds": 60}, 1e-4) for each in ("numpy", "numba")),
        ({"strategy": "fedsvrg", "backend": "torch", "rounds": 60, "local_epochs": 1}, 1e-4),
    ],
)
def test_a_loss_from_outside_runs_masked_and_equals_statsmodels(sites, job, tolerance, tmp_path):
    sites = {name: t.assign(y=np.random.default_rng(1).poisson(np.exp(t.y / 10))) for name, t in sites.items()}
    wiring, (terms, target) = Wiring(sites), pooled(sites)
    wiring.fit(loss="counts", secure="on", out=tmp_path, **job)
    model, oracle = silofit.load(tmp_path), sm.GLM(target, sm.add_constant(terms), sm.families.Poisson()).fit(tol=1e-13)
    np.testing.assert_allclose(weights(model, terms), oracle.params, rtol=tolerance)
    np.testing.assert_allclose(model.predict(pd.concat(sites.values())), oracle.fittedvalues, rtol=tolerance)
    assert not any("sums" in each.answered for each in wiring.log)
