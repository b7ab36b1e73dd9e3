"""Tweedie regression, against statsmodels."""

import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import silofit
from silofit_client.gate.policy import Policy
from silofit_common.errors import InputError
from support.wiring import Wiring


def policies(count=1200):
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {"age": random.uniform(20, 80, count), "car": random.choice(["city", "family", "sport"], count)}
    )
    table["years"] = random.uniform(0.2, 1, count)
    claims = random.poisson(table.years * np.exp(-0.01 * (table.age - 50) + 0.5 * (table.car == "sport") - 0.5))
    return table.assign(cost=random.gamma(1.5 * claims, 400))


TABLE = policies()
SITES = {name: TABLE[place::3] for place, name in enumerate("abc")}
FORMULA = "cost ~ age + car + offset(log(years))"


@pytest.mark.parametrize("power", [1.2, 1.7])
def test_it_equals_statsmodels_masked_and_under_the_default_policy(power):
    model = Wiring(SITES, Policy()).fit(target=None, formula=FORMULA, family="tweedie", power=power)
    family = sm.families.Tweedie(var_power=power)
    pooled = smf.glm("cost ~ age + car", TABLE, family=family, exposure=TABLE.years).fit(tol=1e-13)
    order = ["Intercept", "age", "car[T.family]", "car[T.sport]"]
    assert model.secure
    np.testing.assert_allclose(list(model.values.values()), pooled.params[order], rtol=1e-6)
    np.testing.assert_allclose(list(model.standard_errors.values()), pooled.bse[order], rtol=1e-6)
    assert model.glm.deviance == pytest.approx(pooled.deviance, rel=1e-9)
    assert model.glm.aic is None


def test_it_trains_by_rounds_towards_the_exact_fit():
    job = {"target": "cost", "features": "age,car", "family": "tweedie", "power": 1.5}
    exact, trained = (silofit.fit(SITES, **job, strategy=each) for each in ("exact", "fedavg"))
    np.testing.assert_allclose(trained.predict(TABLE), exact.predict(TABLE), rtol=0.03)


def test_a_database_scores_it_as_predict_does():
    model = silofit.fit(SITES, formula=FORMULA, family="tweedie", power=1.5)
    with closing(sqlite3.connect(":memory:")) as database:
        TABLE.to_sql("policies", database, index=False)
        scored = pd.read_sql(model.to_sql("policies"), database)
    np.testing.assert_allclose(scored.prediction, model.predict(TABLE), rtol=1e-9)


def test_a_negative_amount_is_refused():
    with pytest.raises(InputError, match="a negative amount"):
        silofit.fit({"a": TABLE.assign(cost=TABLE.cost - 1)}, formula=FORMULA, family="tweedie", power=1.5)
