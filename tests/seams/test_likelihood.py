"""The contracts of a Likelihood, of an Outcome, and of a fitted model as an expression."""

from dataclasses import replace

import numpy as np
import pytest

from silofit_client.gate.policy import Policy
from silofit_common.design.bands import Bands
from silofit_common.design.block import Block, Times
from silofit_common.errors import InputError
from silofit_common.likelihoods import LIKELIHOODS
from silofit_common.likelihoods.glm import Poisson
from silofit_common.likelihoods.residuals import Squared
from support.clinic import clinics, fit_clinics, pooled_clinics
from support.wiring import Wiring

RANDOM = np.random.default_rng(0)
Z = np.column_stack([np.ones(50), RANDOM.normal(size=(50, 2))])
BLOCK = Block(z=Z, y=RANDOM.poisson(3, 50).astype(float), row_weights=RANDOM.uniform(0.5, 2, 50))


@pytest.fixture(params=LIKELIHOODS)
def likelihood(request):
    kind = LIKELIHOODS[request.param]
    examples = {"loss": Poisson(), "levels": 20, "bands": Bands(made_for="ratios", cuts=(6, 12)), "columns": (1, 2)}
    if "correlation" in kind.model_fields:  # only squared error's equations are a gradient
        examples = {"loss": Squared(), "correlation": 0.3}
    return kind(**{name: value for name, value in examples.items() if name in kind.model_fields})


def block_for(likelihood):
    if not likelihood.row_loss().outcome.is_timed:
        return replace(BLOCK, cluster=np.arange(50) % 17)
    stop = RANDOM.integers(2, 20, 50).astype(float)
    return replace(BLOCK, y=BLOCK.y % 2, times=Times(stop // 3, stop, np.arange(50) % 2, (BLOCK.y == 2)))


def test_the_gradient_and_the_hessian_are_the_derivatives_and_the_scores_add_up(likelihood):
    block = block_for(likelihood)
    at = np.append([1.0, 0.2, -0.1], likelihood.start() + 0.1)
    here = likelihood.expand(block, at)
    sides = [(likelihood.expand(block, at + h), likelihood.expand(block, at - h)) for h in 1e-5 * np.eye(len(at))]
    np.testing.assert_allclose(
        [(up.value - down.value) / 2e-5 for up, down in sides], here.gradient, rtol=1e-6, atol=1e-5
    )
    np.testing.assert_allclose(
        [(up.gradient - down.gradient) / 2e-5 for up, down in sides], here.hessian, rtol=1e-6, atol=1e-5
    )
    np.testing.assert_allclose(likelihood.scores(block, at).sum(axis=0), here.gradient, atol=1e-10)


@pytest.mark.parametrize(
    ("family", "value", "words"),
    [("binomial", 2, "outside 0 to 1"), ("negative-binomial", -1, "a negative count"), ("gamma", 0, "not positive")],
)
def test_an_outcome_refuses_a_value_that_it_cannot_have(family, value, words):
    table = pooled_clinics().assign(y=lambda rows: np.where(rows.index < 40, value, 0.5 + rows.died / 2))
    with pytest.raises(InputError, match=words):
        fit_clinics("y ~ age", table, family=family)


@pytest.mark.parametrize("job", [{}, {"no_intercept": True}, {"family": "poisson"}])
def test_one_model_has_one_answer_however_it_is_spelled(job):
    sites = clinics(pooled_clinics().assign(months=lambda rows: 12 * rows.age))
    spellings = (
        {"target": "visits", "features": "age,months,ward"},
        {"target": None, "formula": "visits ~ age + months + ward"},
    )
    flat, formula = (Wiring(sites, Policy()).fit(strategy="exact", **job, **each) for each in spellings)
    assert (flat.coefficients, flat.standard_errors) == (formula.coefficients, formula.standard_errors)
