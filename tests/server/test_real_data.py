"""Every strategy on the real data sets, against the pooled fit."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from sklearn.linear_model import ElasticNet, Ridge

import silofit
from support import oracles
from support.tables import DATA, REAL_SETS, errors, real_set, shipped, weights, with_ones

every_set = pytest.mark.parametrize("name", REAL_SETS)


def residuals(model, terms, target):
    return with_ones(terms) @ weights(model, terms) - target


@every_set
@pytest.mark.parametrize("strategy", ["fedavg", "fedprox"])
@pytest.mark.parametrize(("loss", "allowed"), [("mse", 0.02), ("huber", 0.02), ("mae", 0.05)])
@pytest.mark.thorough
def test_default_training_ends_near_the_pooled_objective(name, strategy, loss, allowed):
    data = real_set(name)
    terms, target = data.pooled()
    model = data.fit(strategy=strategy, loss=loss, backend="numba")  # the same steps as NumPy's, sooner
    if loss == "mae":
        best = oracles.least_absolute_error(terms, target)
    else:
        optimum = oracles.huber(terms, target, model.delta) if model.delta else oracles.least_squares(terms, target)
        best = oracles.mean_loss(loss, with_ones(terms) @ optimum - target, model.delta)
    assert -1e-9 <= oracles.mean_loss(loss, residuals(model, terms, target), model.delta) / best - 1 <= allowed


@every_set
@pytest.mark.parametrize("kind", ["classical", "hc1"])
def test_exact_equals_statsmodels_within_six_exchanges(name, kind):
    data = real_set(name)
    terms, target = data.pooled()
    model = data.fit(strategy="exact", errors=kind)
    oracle = sm.OLS(target, sm.add_constant(terms)).fit(method="qr", cov_type="HC1" if kind == "hc1" else "nonrobust")
    np.testing.assert_allclose(weights(model, terms), oracle.params, rtol=1e-9)
    np.testing.assert_allclose(errors(model, terms), oracle.bse, rtol=1e-9)
    inference = model.inference
    ours = [inference.r2, inference.adjusted_r2, inference.overall.f]
    np.testing.assert_allclose(ours, [oracle.rsquared, oracle.rsquared_adj, oracle.fvalue], rtol=1e-7)
    assert model.exchanges <= 6


@every_set
@pytest.mark.parametrize(("l1", "l2"), [(0, 0.3), (0.1, 0), (0.1, 0.3)])
def test_penalised_fits_equal_scikit_learn_with_the_same_zeros(name, l1, l2):
    data = real_set(name)
    terms, target = data.pooled()
    l1 *= target.std()
    z, scale = oracles.scaled(terms)
    alpha = l1 / 2 + l2
    oracle = ElasticNet(alpha, l1_ratio=l1 / 2 / alpha, tol=1e-14, max_iter=10**6) if l1 else Ridge(l2 * len(z))
    expected = oracle.fit(z, target).coef_ / scale
    assert expected.any()
    np.testing.assert_allclose(
        weights(data.fit(strategy="exact", l1=l1, l2=l2), terms)[1:], expected, rtol=1e-6, atol=0
    )


@every_set
def test_exact_huber_reaches_the_optimum_within_twenty_exchanges(name):
    data = real_set(name)
    terms, target = data.pooled()
    delta = 1.345 * np.median(np.abs(with_ones(terms) @ oracles.least_squares(terms, target) - target)) / 0.6745
    model = data.fit(strategy="exact", loss="huber", delta=delta)
    np.testing.assert_allclose(weights(model, terms), oracles.huber(terms, target, delta), rtol=1e-8)
    assert model.exchanges <= 20


@every_set
def test_exact_huber_with_automatic_delta_equals_rlm(name):
    data = real_set(name)
    terms, target = data.pooled()
    model, oracle = data.fit(strategy="exact", loss="huber"), sm.RLM(target, sm.add_constant(terms)).fit()
    np.testing.assert_allclose(weights(model, terms), oracle.params, rtol=1e-3)
    np.testing.assert_allclose(errors(model, terms), oracle.bse, rtol=1e-3)


@every_set
def test_exact_mae_equals_the_linear_program(name):
    data = real_set(name)
    terms, target = data.pooled()
    ours = np.abs(residuals(data.fit(strategy="exact", loss="mae"), terms, target)).mean()
    assert ours == pytest.approx(oracles.least_absolute_error(terms, target), rel=1e-6)


@every_set
@pytest.mark.parametrize(("fraction", "rounds"), [(1, 50), (0.5, 200)])
@pytest.mark.thorough
def test_fedsvrg_reaches_the_pooled_coefficients(name, fraction, rounds):
    data = real_set(name)
    terms, target = data.pooled()
    model = data.fit(strategy="fedsvrg", fraction=fraction, rounds=rounds, backend="numba")
    np.testing.assert_allclose(weights(model, terms), oracles.least_squares(terms, target), rtol=1e-6)


@every_set
@pytest.mark.parametrize("strategy", ["fedavg", "fedprox", "fedsgd", "fedsvrg", "exact"])
def test_masked_and_clear_runs_have_the_same_bits(name, strategy):
    data, options = real_set(name), {"strategy": strategy, "rounds": 2, "local_epochs": 1}
    masked, clear = data.fit(secure="on", **options), data.fit(secure="off", **options)
    assert masked.secure and not clear.secure
    assert (masked.coefficients, masked.standard_errors) == (clear.coefficients, clear.standard_errors)


def powers(x, degree):
    return pd.DataFrame({f"x{n}": x**n for n in range(1, degree + 1)})


def ill_conditioned(name):
    """Longley's table, and polynomials after those of Wampler, Pontius and Filip in NIST's reference sets."""
    random = np.random.default_rng(0)
    if name == "longley":
        return shipped("longley").rename(columns={"TOTEMP": "y"})
    if name.startswith("wampler"):
        table = powers(np.arange(21.0), 5)
        return table.assign(y=1 + table.sum(axis=1) + float(name[7:]) * random.normal(size=21).round(2))
    if name == "pontius":
        table = powers(np.repeat(np.arange(1, 21) * 150_000.0, 2), 2)
        return table.assign(y=7e-4 + 7e-7 * table.x1 - 3e-15 * table.x2 + random.normal(0, 2e-4, 40))
    table = powers(random.uniform(-9, -3, 82), 10)
    return table.assign(y=0.85 + 0.06 * np.tanh(2 * (table.x1 + 6.3)) + random.normal(0, 0.003, 82))


@pytest.mark.parametrize("name", ["longley", "wampler1", "wampler1e4", "wampler1e7", "pontius", "filip"])
@pytest.mark.parametrize("secure", ["off", "on"])
@pytest.mark.parametrize("intercept", [True, False])
def test_ill_conditioned_sets_keep_six_digits(name, secure, intercept):
    table = ill_conditioned(name)
    model = silofit.fit(
        [table[n::3] for n in range(3)], "y", strategy="exact", secure=secure, no_intercept=not intercept
    )
    terms = table.drop(columns="y")
    wanted = oracles.rational_least_squares(with_ones(terms) if intercept else terms.to_numpy(), table.y)
    ours = [model.intercept] * intercept + list(model.coefficients.values()), list(model.standard_errors.values())
    np.testing.assert_allclose(ours, wanted, rtol=1e-6)


if DATA:

    @pytest.mark.parametrize("name", sorted(path.stem for path in DATA.glob("nist/*.csv")))
    def test_nist_sets_keep_six_digits(name, tmp_path):
        certified = json.loads((DATA / "nist" / "certified.json").read_text())[name]
        header, *rows = (DATA / "nist" / f"{name}.csv").read_text().splitlines()
        for site in range(3):
            (tmp_path / f"{site}.csv").write_text("\n".join([header, *rows[site::3]]))
        model = silofit.fit(sorted(tmp_path.iterdir()), "y", strategy="exact", no_intercept=not certified["intercept"])
        ours = [model.intercept] * certified["intercept"] + list(model.coefficients.values())
        for found, wanted in zip(
            [*ours, *model.standard_errors.values()], certified["coef"] + certified["se"], strict=True
        ):
            assert abs(found - wanted) < 1e-6 * (abs(wanted) or 1)


@pytest.mark.parametrize(
    ("name", "loss", "expected"),
    [
        ("stackloss", "huber", [-41.02650, 0.82938, 0.92607, -0.12785]),
        ("stackloss", "mae", [-39.68986, 0.83188, 0.57391, -0.06087]),
        ("engel", "huber", [99.42841, 0.53684]),
        ("engel", "mae", [81.48225, 0.56018]),
    ],
)
def test_textbook_robust_fits(name, loss, expected):
    table, target = shipped(name), {"stackloss": "STACKLOSS", "engel": "foodexp"}[name]
    model = silofit.fit([table[0::2], table[1::2]], target, strategy="exact", loss=loss)
    np.testing.assert_allclose([model.intercept, *model.coefficients.values()], expected, rtol=2e-4)


def test_row_losses_are_shown_by_site_and_the_empty_site_is_named(sites):
    sites["site1"].loc[1:, "dose"] = sites["site2"]["dose"] = np.nan
    model = silofit.fit(sites, "y", strategy="exact")
    assert [site.rows for site in model.sites.values()] == [120, 1, 0, 171]
    assert any("'site2' has no usable row" in note and "dose 154" in note for note in model.notes)
    assert any("'site1' drops 136 of 137" in note for note in model.notes)
