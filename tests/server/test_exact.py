from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import statsmodels.api as sm
import statsmodels.formula.api as smf
from sklearn.linear_model import ElasticNet, Lasso, QuantileRegressor, Ridge
from sklearn.model_selection import PredefinedSplit
from statsmodels.stats.outliers_influence import variance_inflation_factor

import silofit
from silofit_common.errors import InputError, RunError
from silofit_common.seeds import generator
from silofit_server.solvers import bfgs
from support import oracles
from support.tables import errors, make_sites, pooled, weights, with_ones
from support.wiring import Wiring


def exact(sites, **job):
    return silofit.fit(sites, "y", strategy="exact", **job)


@pytest.mark.parametrize("intercept", [True, False])
def test_the_coefficient_table_and_intervals_equal_statsmodels(sites, intercept):
    terms, target = pooled(sites)
    design = sm.add_constant(terms)
    if not intercept:  # the reference level takes its place, as in R
        design = terms.copy()
        design.insert(2, "ward=east", 1 - terms["ward=north"] - terms["ward=west"])
    model, oracle = exact(sites, no_intercept=not intercept), sm.OLS(target, design).fit()
    table = [[row.estimate, row.error, row.t, row.p, row.low, row.high] for row in model.coefficient_lines()]
    np.testing.assert_allclose(table, oracle.summary2().tables[1], rtol=1e-7)
    np.testing.assert_allclose(model.covariance.matrix, oracle.cov_params(), rtol=1e-8)
    inference = model.inference
    assert [inference.adjusted_r2, inference.overall.f, inference.overall.p] == pytest.approx(
        [oracle.rsquared_adj, oracle.fvalue, oracle.f_pvalue]
    )
    intervals = np.transpose(model.predict_interval(pd.concat(sites.values()), 0.9))
    np.testing.assert_allclose(intervals, oracle.get_prediction(design).conf_int(obs=True, alpha=0.1), atol=1e-9)
    if intercept:
        assert list(inference.vif.values()) == pytest.approx(
            [variance_inflation_factor(design, j) for j in range(1, 5)]
        )


@pytest.mark.parametrize(
    ("job", "reason"),
    [({"l2": 0.1}, "penalty"), ({"loss": "mae"}, "MAE"), ({"strategy": "fedavg", "rounds": 1}, "--strategy exact")],
)
def test_there_are_no_standard_errors_where_they_would_not_be_valid(sites, job, reason):
    model = silofit.fit(sites, "y", **{"strategy": "exact"} | job)
    assert model.standard_errors is None and reason in model.summary()
    with pytest.raises(InputError, match=reason):
        model.predict_interval(sites["site0"])


@pytest.mark.parametrize("tilt", [0, 0.5])
def test_site_effects_and_the_test_of_slopes_equal_statsmodels(sites, tilt):
    sites["site1"]["y"] += tilt * sites["site1"].dose
    table = pd.concat(sites, names=["site"]).reset_index()
    common = smf.ols("y ~ 0 + site + age + dose + ward", table).fit()
    f, p, freedom = smf.ols("y ~ site * (age + dose + ward)", table).fit().compare_f_test(common)
    model = exact(sites, site_effects=True)
    assert list(model.site_intercepts.values()) == pytest.approx(common.params[:4].tolist())
    assert [model.standard_errors[name] for name in ("(intercept site2)", "dose")] == pytest.approx(
        common.bse[["site[site2]", "dose"]].tolist()
    )
    test = model.inference.slopes_differ
    assert (test.f, test.p, test.df[0]) == pytest.approx((f, p, freedom))
    assert (test.p < 0.01) == bool(tilt)
    expected = common.get_prediction(table[table.site == "site3"]).conf_int(obs=True)
    np.testing.assert_allclose(np.transpose(model.predict_interval(sites["site3"], site="site3")), expected, atol=1e-9)


@pytest.mark.parametrize("penalty", [{}, {"l2": 1}, {"l1": 1, "l2": 0.5}])
def test_cross_validation_equals_scikit_learns_on_the_same_folds(sites, penalty):
    terms, target = pooled(sites)
    z, _ = oracles.scaled(terms)
    model = exact(sites, cv=5, **penalty)
    folds = np.concatenate([generator(0, "folds", name).permutation(len(table)) % 5 for name, table in sites.items()])
    for l1, l2, loss in model.validation.path[5::18]:
        squares = 0.0
        for train, test in PredefinedSplit(folds).split():
            net = ElasticNet(l1 / 2 + l2, l1_ratio=l1 / 2 / (l1 / 2 + l2), tol=1e-12, max_iter=10**5)
            oracle = (net if l1 else Ridge(l2 * len(train))).fit(z.iloc[train], target.iloc[train])
            squares += np.sum((oracle.predict(z.iloc[test]) - target.iloc[test]) ** 2)
        assert loss == pytest.approx(squares / len(target), rel=1e-7)
    chosen = model.validation
    assert (chosen.l1, chosen.l2) == min(chosen.path, key=lambda point: point[2])[:2]
    assert model.coefficients == pytest.approx(exact(sites, l1=chosen.l1, l2=chosen.l2).coefficients)
    assert model.exchanges <= exact(sites).exchanges + 1


@pytest.mark.parametrize("loss", ["huber", "mae"])
def test_cross_validation_with_a_robust_loss_keeps_the_signal_and_drops_noise(loss):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(90, 12))).add_prefix("x")
    table["y"] = 3 * table.x0 + random.standard_t(2, 90)
    model = exact([table[:40], table[40:]], loss=loss, cv=3)
    assert model.coefficients["x0"] == pytest.approx(3, abs=0.8)
    assert list(model.coefficients.values()).count(0) >= 4


@pytest.mark.parametrize(("l1", "l2"), [(0, 0.1), (0.15, 0), (0.15, 0.1)])
def test_penalised_huber_equals_a_bounded_quasi_newton_oracle(sites, l1, l2):
    terms, target = pooled(sites)
    z, scale = oracles.scaled(terms)
    z, y = z.to_numpy(), target.to_numpy()

    def objective(split):  # w = positive part − negative part
        w = split[1:5] - split[5:]
        residuals = split[0] + z @ w - y
        slopes = np.clip(residuals, -1.2, 1.2) / len(y)
        smooth = z.T @ slopes + 2 * l2 * w
        value = oracles.mean_loss("huber", residuals, 1.2) + l1 * split[1:].sum() + l2 * w @ w
        return value, np.concatenate([[slopes.sum()], smooth + l1, l1 - smooth])

    bounds, options = [(None, None)] + [(0, None)] * 8, {"ftol": 0, "gtol": 1e-12}
    best = scipy.optimize.minimize(objective, np.zeros(9), jac=True, bounds=bounds, options=options).x
    ours = weights(exact(sites, loss="huber", delta=1.2, l1=l1, l2=l2), terms)[1:]
    np.testing.assert_allclose(ours, (best[1:5] - best[5:]) / scale, rtol=1e-5, atol=0)


def test_mae_with_the_lasso_equals_the_linear_program(sites):
    terms, target = pooled(sites)
    z, scale = oracles.scaled(terms)
    oracle, ours = QuantileRegressor(alpha=0.05).fit(z, target), weights(exact(sites, loss="mae", l1=0.1), terms)
    best = np.abs(oracle.predict(z) - target).mean() + 0.1 * np.abs(oracle.coef_).sum()
    assert np.abs(with_ones(terms) @ ours - target).mean() + 0.1 * np.abs(ours[1:] * scale).sum() == pytest.approx(
        best, rel=1e-6
    )
    assert (ours[1:] == 0).tolist() == (oracle.coef_ == 0).tolist() == [False, False, True, False]


@pytest.mark.parametrize("delta", [1.3, "auto"])
def test_huber_asks_for_no_matrix_once_it_has_weights(sites, delta):
    wiring = Wiring(sites)
    wiring.fit(strategy="exact", loss="huber", delta=delta)
    assert wiring.routes() == {
        f"query.{each}" for each in ("propose", "hello", "declare", "means", "spread", "gram", "finish")
    } | {"evaluate.measure", "evaluate.final"}
    assert all(b"coefficients" not in each.asked["request"][0] for each in wiring.log if each.route == "query.gram")


@pytest.mark.parametrize("loss", ["huber", "mae"])
def test_robust_fits_survive_a_perfect_line_with_enormous_outliers(loss):
    table = pd.DataFrame({"x": np.arange(40.0), "y": 1 + 2 * np.arange(40.0)})
    assert exact([table[::2], table[1::2]], loss=loss).coefficients["x"] == pytest.approx(2, rel=1e-8)
    table.loc[[3, 17, 30], "y"] = 1e6
    assert exact([table[::2], table[1::2]], loss=loss).coefficients["x"] == pytest.approx(2, rel=1e-4)


def test_a_fit_that_has_not_converged_fails(sites, monkeypatch):
    monkeypatch.setattr(bfgs, "MOST_STEPS", 2)
    with pytest.raises(RunError, match="did not converge"):
        exact(sites, loss="huber", delta=0.5)


def test_a_dependent_column_is_named_and_left_out_as_in_r_but_ridge_fits_it(sites):
    sites = {
        name: table.assign(male=1.0 * (table.index % 3 == 0), female=1.0 * (table.index % 3 > 0))
        for name, table in sites.items()
    }
    terms, target = pooled(sites)
    model, reduced = exact(sites), sm.OLS(target, sm.add_constant(terms.drop(columns="female"))).fit()
    assert "female follows from the terms before it" in model.notes[0]
    assert [name for name, error in model.standard_errors.items() if error is None] == ["female"]
    assert (model.standard_errors["male"], model.df_resid) == pytest.approx((reduced.bse["male"], reduced.df_resid))
    np.testing.assert_allclose(model.predict(pd.concat(sites.values())), reduced.fittedvalues, atol=1e-9)
    z, scale = oracles.scaled(terms)
    np.testing.assert_allclose(
        weights(exact(sites, l2=0.1), terms)[1:], Ridge(0.1 * len(z)).fit(z, target).coef_ / scale
    )


def test_a_column_that_is_the_sum_of_others_is_found_among_later_ones(sites):
    sites = {
        name: table.assign(both=table.age + table.dose + 1e6)[["age", "dose", "both", "ward", "y"]]
        for name, table in sites.items()
    }
    model = exact(sites)
    assert [name for name, error in model.standard_errors.items() if error is None] == ["both"]
    assert model.coefficients["both"] == 0


def test_more_terms_than_rows_needs_a_penalty():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(12, 31))).add_prefix("x").rename(columns={"x30": "y"})
    with pytest.raises(InputError, match=r"more terms \(31\) than rows \(12\).*--l2"):
        exact([table[:1], table[1:]])
    z, scale = oracles.scaled(terms := table.drop(columns="y"))
    oracle = Lasso(0.01, tol=1e-14, max_iter=10**6).fit(z, table.y)
    np.testing.assert_allclose(
        weights(exact([table[:1], table[1:]], l1=0.02), terms)[1:], oracle.coef_ / scale, rtol=1e-6, atol=0
    )


@pytest.mark.parametrize("seed", range(12))
def test_the_fit_does_not_depend_on_the_deal_the_column_order_the_unit_or_the_offset(seed):
    random, table = np.random.default_rng(seed), pd.concat(make_sites(2, seed=seed).values(), ignore_index=True)
    table["age"] = table.age.round()  # so that an offset is added exactly
    job = [{}, {"l1": 0.1, "l2": 0.1}, {"loss": "huber", "delta": 1.0}][seed % 3]
    unit, offset = 10.0 ** random.integers(-12, 13), 10.0 ** random.integers(0, 10)
    moved = table.assign(dose=table.dose * unit, age=table.age + offset)[random.permutation(table.columns)]
    cuts = [0, 1, *np.sort(random.choice(np.arange(2, len(table)), random.integers(1, 6), replace=False)), len(table)]
    moved = moved.sample(frac=1, random_state=seed)
    whole, dealt = exact(table, **job), exact([moved[a:b] for a, b in pairwise(cuts)], **job)
    terms, units = pooled({"all": table})[0], np.array([1, unit, 1, 1])
    np.testing.assert_allclose(weights(dealt, terms)[1:] * units, weights(whole, terms)[1:], rtol=1e-8)
    if whole.standard_errors:
        np.testing.assert_allclose(errors(dealt, terms)[1:] * units, errors(whole, terms)[1:], rtol=1e-8)


def test_huber_gives_no_standard_errors_when_tied_targets_collapse_delta(sites):
    model = exact(
        {name: table.assign(y=table.y.where(table.index % 4 == 0, 0)) for name, table in sites.items()}, loss="huber"
    )
    assert model.standard_errors is None and "give a --delta" in model.notes[0]
