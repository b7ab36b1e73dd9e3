"""A model's performance equals R's on the pooled rows, masked and guarded. In R, d is treated_by_choice().

perf <- function(y, eta) c(pROC::ci.auc(y, eta)[c(2, 1, 3)], mean((y - plogis(eta))^2), sum(y) / sum(plogis(eta)),
                           coef(glm(y ~ eta, binomial))[2])
"""

import pandas as pd
import pytest

import silofit
from silofit.study_files import read_study
from support.followed import fit_guarded, guarded, run_guarded, treated_by_choice
from support.tables import write_sites

RISK = "relapsed ~ arm + age + stage + bmi"


def validated(folder, formula, **job):
    """Fitted at site a, and validated at the others."""
    table = treated_by_choice()
    silofit.fit(table[table.site == "a"], formula=formula, out=folder / "old", **job)
    study = read_study(None, validate=str(folder / "old" / "model.json"))
    [result] = run_guarded(guarded(table[table.site != "a"]), study, folder / "out").values()
    assert result.secure
    return pd.read_csv(folder / "out" / "validation.csv", index_col=["site", "statistic"])


def check(table, site, expected):
    assert list(table.loc[site, "auc"]) == pytest.approx(expected[:3], abs=1e-3 if site == "all" else 1e-6)
    others = [table.estimate[site, name] for name in ("brier", "observed_expected", "calibration_slope")]
    assert others == pytest.approx(expected[3:], rel=1e-6)


def test_a_stored_risk_model_at_other_sites(tmp_path):
    table = validated(tmp_path, RISK, family="binomial")
    check(table, "all", [0.6346633892, 0.5989985735, 0.6703282049, 0.2355344391, 1.0013307, 0.9998787901])
    check(table, "b", [0.6312744141, 0.567052668, 0.6954961601, 0.2334959227, 0.9173061511, 1.046289561])


def test_a_linear_model(tmp_path):
    found = validated(tmp_path, "cost ~ arm + age + stage").estimate["all"]
    # sqrt(mean((y - p)^2)), 1 - sum((y - p)^2) / sum((y - mean(y))^2), coef(lm(y ~ p))[2]
    assert list(found[["rmse", "r2", "calibration_slope"]]) == pytest.approx(
        [15.05021459, 0.3208584063, 0.9801071951], rel=1e-6
    )


def test_a_cox_model(tmp_path):
    found = validated(tmp_path, "Surv(time, died) ~ age + stage + bmi").estimate["all"]
    # concordance(Surv(time, died) ~ lp + strata(site), reverse = TRUE), and coxph of the same
    assert list(found[["concordance", "calibration_slope"]]) == pytest.approx([0.6281891496, 0.9574313341], rel=1e-6)


def test_each_site_is_predicted_by_the_fit_without_it():
    model = fit_guarded(treated_by_choice(), RISK, family="binomial", leave_site_out=True)
    table = silofit.Model(model).tables()["validation"].set_index(["site", "statistic"]).sort_index()
    check(table, "all", [0.6337488583, 0.6024268458, 0.6650708708, 0.2359828077, 1.001581941, 0.9278650758])
    check(table, "b", [0.6337158203, 0.5691216968, 0.6983099438, 0.2351583798, 0.8937960984, 0.9399784411])
    assert b'"b",' not in b"".join(line for line in model.copies_for(["a"])["a"].split(b'"performance"')[1:])


@pytest.mark.parametrize(
    "job", [{"formula": RISK, "family": "binomial", "l1": 0.02}, {"formula": "cost ~ arm + age + stage", "l2": 0.5}]
)
def test_a_site_is_predicted_by_the_penalised_fit_without_it(job):
    table, job = treated_by_choice(), job | {"scaling": "none"}
    model = fit_guarded(table, leave_site_out=True, **job)
    found = {line.statistic: line.estimate for line in model.performance.lines if line.site == "b"}
    own = table[table.site == "b"]
    predictions = silofit.fit(table[table.site != "b"], site_column="site", **job).predict(own)
    squares = ((own[model.target] - predictions) ** 2).mean()
    assert (found["brier"] if "brier" in found else found["rmse"] ** 2) == pytest.approx(squares, rel=1e-7)


def test_the_command_and_python_read_the_new_files_as_the_model_knows_them(cli, tmp_path):
    table = treated_by_choice()
    silofit.fit(table, formula=RISK, family="binomial", out=tmp_path / "old")
    sites = {name: rows.drop(columns="site") for name, rows in table.groupby("site")}
    respelled = {name: rows.rename(columns=str.upper).replace("new", "NEW") for name, rows in sites.items()}
    files = write_sites(tmp_path / "data", respelled)
    status, shown, said = cli("validate", tmp_path / "old", *files, "--out", tmp_path / "out", "--runtime", "inline")
    assert status == 0 and "Calibration slope" in shown, said
    expected = silofit.validate(tmp_path / "old" / "model.json", sites)
    assert list(pd.read_csv(tmp_path / "out" / "validation.csv").estimate) == pytest.approx(list(expected.estimate))
    with pytest.raises(silofit.InputError, match="does not know the level IV"):
        silofit.validate(tmp_path / "old", table.replace("III", "IV"), site_column="site")
