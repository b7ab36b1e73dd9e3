"""What a user does with a model of a formula or a family."""

import io
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
import torch
from sklearn.base import clone

import silofit
from support.clinic import clinics, fit_clinics, pooled_clinics
from support.tables import write_sites

FORMULA = "visits ~ age * sex + ward + offset(log(years))"


@pytest.fixture(scope="module")
def model():
    return fit_clinics(FORMULA, family="poisson", errors="classical")


@pytest.fixture(scope="module")
def oracle():
    table = pooled_clinics()
    return smf.glm("visits ~ age * sex + ward", table, family=sm.families.Poisson(), offset=np.log(table.years)).fit(
        tol=1e-13
    )


def test_contrasts_are_statsmodels(model, oracle):
    for ours, theirs in {
        "ward=west - ward=north": "ward[T.west] - ward[T.north]",
        "10*age + 10 * `age:sex=m` = 0.1": "10*age + 10*age:sex[T.m] = 0.1",
        "ward=west = 2 ward=north": "ward[T.west] = 2*ward[T.north]",
    }.items():
        found, wanted = model.test(ours), oracle.t_test(theirs)
        assert [found.estimate, found.se, found.p] == pytest.approx(
            [wanted.effect.item(), wanted.sd.item(), wanted.pvalue.item()]
        )
    joint = oracle.wald_test("ward[T.north], ward[T.west], age", scalar=True)
    assert model.test("ward", {"age": 1}).statistic == pytest.approx(joint.statistic)
    with pytest.raises(silofit.InputError, match="Did you mean 'age'"):
        model.test("agee = 0")


def test_predictions_at_chosen_values_have_statsmodels_intervals(model, oracle):
    found = model.predict_at(age=[40, 60], sex=["f", "m"], years=2)
    wanted = oracle.get_prediction(found.assign(ward="east"), offset=np.log(found.years)).summary_frame()
    np.testing.assert_allclose(found[["prediction", "lower", "upper"]], wanted.drop(columns="mean_se"), rtol=1e-7)
    with pytest.raises(silofit.InputError, match="only the levels f, m"):
        model.predict_at(sex="x")


def test_exports_and_the_estimator_predict_alike(model, oracle):
    table = pooled_clinics()
    estimator = silofit.FederatedRegressor(formula=FORMULA, family="poisson")
    for found in (
        model.to_sklearn().predict(table),
        model.to_torch()(torch.tensor(model.design(table))).detach()[:, 0],
        clone(estimator).fit(table.drop(columns="visits"), table.visits, sites=table.site).predict(table),
    ):
        np.testing.assert_allclose(found, oracle.fittedvalues, rtol=1e-7)


def test_adapt_moves_a_glm_toward_a_site_that_differs(model):
    table = pooled_clinics().assign(visits=lambda rows: np.random.default_rng(0).poisson(3 * model.predict(rows)))
    own = silofit.adapt(model, table)
    assert np.median(own.predict(table) / model.predict(table)) == pytest.approx(3, rel=0.05)


@pytest.mark.thorough
def test_the_commands_fit_check_and_predict_a_logistic_model(cli, tmp_path):
    files, out = write_sites(tmp_path, clinics()), tmp_path / "out"
    job = "--formula", "died ~ ns(age, 3) * sex", "--family", "binomial", "--where", "bmi < 33", "--strategy", "exact"
    status, shown, _ = cli("check", files[0], *job)
    assert status == 0 and "The filter (bmi < 33) excludes" in shown and "weighted by the fit" in shown
    assert cli("fit", *files, *job, "--out", out)[0] == 0
    assert pd.read_csv(out / "coefficients.csv")["std.error"].to_numpy() ** 2 == pytest.approx(
        np.diag(pd.read_csv(out / "vcov.csv", index_col=0))
    )
    for name in ("effect-1.svg", "calibration.svg"):
        assert ElementTree.parse(out / name).getroot().tag == "{http://www.w3.org/2000/svg}svg"
        assert (out / name).read_text().partition(">")[2] in (out / "report.html").read_text()
    status, shown, _ = cli("predict", out, files[0], "--confidence", "--where", "sex == 'm'")
    scored = pd.read_csv(io.StringIO(shown))
    assert (
        set(scored.sex) == {"m"}
        and ((scored.lower > 0) & (scored.lower < scored.prediction) & (scored.upper < 1)).all()
    )
    status, _, said = cli("fit", *files, "--formula", "died ~ system('ls')", "--out", out)
    assert status == 2 and "no function 'system'" in said
