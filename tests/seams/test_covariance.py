"""The contract of a Covariance."""

import numpy as np
import pytest
import statsmodels.api as sm

from silofit_server.inference.covariance import COVARIANCES
from support.tables import pooled
from support.wiring import Wiring

ORACLES = {
    "classical": ({}, lambda y, x: sm.OLS(y, x).fit(), 1e-9),
    "hc1": ({"errors": "hc1"}, lambda y, x: sm.OLS(y, x).fit(cov_type="HC1"), 1e-9),
    "hc3": ({"errors": "hc3"}, lambda y, x: sm.OLS(y, x).fit(cov_type="HC3"), 1e-9),
    "cluster": (
        {"cluster": "site"},
        lambda y, x: sm.OLS(y, x).fit(
            cov_type="cluster", cov_kwds={"groups": np.repeat(range(4), [120, 137, 154, 171])}
        ),
        1e-9,
    ),
    "quantile": ({"loss": "quantile"}, lambda y, x: sm.QuantReg(y, x).fit(), 0.5),
    "huber": ({"loss": "huber"}, lambda y, x: sm.RLM(y, x).fit(), 1e-3),
}


@pytest.mark.parametrize("name", COVARIANCES)
def test_from_masked_sums_it_gives_the_pooled_matrix_in_no_extra_exchange(sites, name):
    (job, oracle, tolerance), (terms, target), wiring = ORACLES[name], pooled(sites), Wiring(sites)
    model = wiring.fit(strategy="exact", secure="on", **job)
    assert model.inference.kind == name
    found, wanted = np.array(model.covariance.matrix), oracle(target, sm.add_constant(terms)).cov_params()
    if name == "quantile":  # statsmodels estimates the density in another way
        found, wanted = np.diag(found), np.diag(wanted)
    np.testing.assert_allclose(found, wanted, rtol=tolerance)
    assert [each.route for each in wiring.log if each.site == "site0"][-2:] == ["evaluate.final", "query.finish"]
