"""Negative binomial regression, against MASS::glm.nb on the pooled rows, `counts().to_csv()`."""

import json

import numpy as np
import pytest

import silofit
from silofit_client.gate.policy import Policy
from support.clinic import clinics, estimates, fit_clinics, pooled_clinics
from support.tables import write_sites
from support.wiring import Killed, Wiring, dying_after

FORMULA = "stays ~ age + sex + offset(log(years))"
# fmt: off
# Each holds c(coef(m), sqrt(diag(vcov(m))), m$theta, m$SE.theta, m$deviance, m$aic), with epsilon = 1e-14.
FROM_R = [
    # m = glm.nb(stays ~ age + sex + offset(log(years)), d)
    (FORMULA, {},
     [-2.24498924043, 0.0406886056948, 0.453655158207, 0.191626443472, 0.00334319097824, 0.0742023860746,
      1.53154736783, 0.133661917108, 872.184491697, 3326.21333144]),
    # m = glm.nb(stays ~ age * sex + site, d, weights = educ). It takes θ's error one step early, so that is
    # attr(theta.ml(m$y, fitted(m), weights = d$educ, limit = 100, eps = 1e-12), "SE")
    ("stays ~ age * sex + clinic", {"weights": "educ"},
     [-1.34323673463, 0.0377449133057, 0.415020662807, -0.0346546258199, 0.153055099603, 0.0860217837636,
      0.00213466412286, 0.193610823673, 0.0035109208833, 0.262515097404, 0.0655953872305, 0.0761338761926,
      0.0764863149679, 0.00468462799846, 1.09749264906, 0.0546122630996, 2170.80014836, 8539.53818334]),
]
# fmt: on


def counts():
    table, random = pooled_clinics(), np.random.default_rng(5)
    mean = table.years * np.exp((table.age - 54) / 25 + 0.4 * (table.sex == "m"))
    return table.assign(stays=random.poisson(random.gamma(1.5, mean / 1.5)), clinic=table.site)


def fitted(formula=FORMULA, table=None, **job):
    return fit_clinics(
        formula, counts() if table is None else table, Policy.unrestricted(), family="negative-binomial", **job
    )


@pytest.mark.parametrize(("formula", "job", "wanted"), FROM_R)
def test_masked_it_equals_glm_nb(formula, job, wanted):
    model = fitted(formula, **job)
    found = [*np.ravel(estimates(model)), model.theta, model.extra_errors["theta"], model.glm.deviance, model.glm.aic]
    assert model.secure
    np.testing.assert_allclose(found, wanted, rtol=1e-6)


def test_robust_errors_are_rs():
    # s = model.matrix(m) * residuals(m, "working") * weights(m, "working")
    # sqrt(diag(vcov(m) %*% crossprod(s) %*% vcov(m)) * 800 / 797)
    wanted = [0.18722390752475, 0.00324971467235, 0.07317047894379]
    np.testing.assert_allclose(estimates(fitted(errors="hc1"))[1], wanted, rtol=1e-6)


def test_without_overdispersion_it_gives_poissons_coefficients_and_says_so():
    table = counts().assign(stays=np.random.default_rng(1).binomial(4, 0.5, 800))
    model = fitted("stays ~ age", table)
    assert any("no more than Poisson's" in note for note in model.notes)
    assert model.coefficients == pytest.approx(
        fit_clinics("stays ~ age", table, family="poisson").coefficients, rel=1e-5
    )


def test_it_goes_with_by_site_and_with_imputation():
    table = counts()
    alone = silofit.fit(table[table.site == "a"], formula=FORMULA, family="negative-binomial")
    assert fitted(by_site=True).heterogeneity["age"].sites["a"][0] == pytest.approx(alone.coefficients["age"])
    imputed = fitted(table=table.assign(age=table.age.where(table.index % 10 > 0)), missing="impute", imputations=3)
    assert (imputed.coefficients["age"], imputed.theta) == pytest.approx((0.04, 1.5), rel=0.15)


def test_a_killed_fit_resumes(tmp_path):
    job = {"target": None, "formula": FORMULA, "family": "negative-binomial", "secure": "on", "out": tmp_path}
    with pytest.raises(Killed):
        Wiring(clinics(counts()), meddle=dying_after(50)).fit(**job)
    assert Wiring(clinics(counts())).fit(resume=True, **job).coefficients == fitted().coefficients


@pytest.mark.parametrize(
    ("job", "named"),
    [
        ({"strategy": "fedavg"}, "--strategy exact"),
        ({"epsilon": 1}, "epsilon"),
        ({"formula": "stays ~ age + (1 | site)"}, "Random effects cannot go with --family negative-binomial"),
    ],
)
def test_what_it_cannot_go_with_is_refused_by_name(job, named):
    with pytest.raises(silofit.InputError, match=named):
        fitted(**job)


def test_the_commands_check_fit_and_predict_it(cli, tmp_path):
    files, out = write_sites(tmp_path, clinics(counts())), tmp_path / "out"
    job = "--formula", FORMULA, "--family", "negative-binomial"
    assert cli("check", files[0], *job)[0] == 0
    status, shown, _ = cli("fit", *files, *job, "--runtime", "inline", "--out", out)
    assert status == 0 and "Theta is 1.53155" in shown and "Theta" in (out / "report.html").read_text()
    assert json.loads((out / "model.json").read_text())["theta"] == pytest.approx(1.53154736783)
    row = counts().query("site == 'a'").iloc[0]
    wanted = row.years * np.exp(-2.24498924043 + 0.0406886056948 * row.age + 0.453655158207 * (row.sex == "m"))
    assert float(cli("predict", out, files[0])[1].splitlines()[1].split(",")[-1]) == pytest.approx(wanted)
