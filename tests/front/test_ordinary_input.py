"""What users really write gets the right result, or a message that says what to do."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import silofit
from support.admissions import admissions, halves


def fit(table, formula, **job):
    return silofit.fit(list(halves(table)), formula=formula, strategy="exact", **job)


def test_subtotals_are_left_out_only_if_their_figures_prove_them_totals(tmp_path):
    table = admissions(60)[["sex", "age", "cost"]].sort_values("sex")
    parts = []
    for sex, rows in table.groupby("sex"):
        parts += [
            rows,
            pd.DataFrame([{"sex": f"{sex} total", "age": rows.age.sum(), "cost": rows.cost.sum().round(2)}]),
        ]
    pd.concat(parts).to_csv(path := tmp_path / "north.csv", index=False)
    model = silofit.fit([path], formula="cost ~ age", strategy="exact")
    assert model.coefficients["age"] == pytest.approx(smf.ols("cost ~ age", table).fit().params.age)


def test_a_person_called_max_above_a_row_of_means_is_kept(tmp_path):
    table = admissions(30)[["age", "cost"]].assign(name=[*(f"p{n}" for n in range(29)), "Max"])[["name", "age", "cost"]]
    means = pd.DataFrame([{"name": "Mean", "age": table.age.mean(), "cost": table.cost.mean()}])
    pd.concat([table, means]).to_csv(path := tmp_path / "north.csv", index=False)
    assert silofit.fit([path], formula="cost ~ age", strategy="exact").rows == 30


def test_fractional_weights_on_a_yes_or_no_outcome_are_sampling_weights():
    table = admissions().assign(y=lambda t: 1 * (t.died == "Died"), w=np.random.default_rng(1).uniform(1e4, 4e4, 400))
    model = fit(table, "y ~ age", family="binomial", weights="w")
    oracle = smf.glm("y ~ age", table, family=sm.families.Binomial(), var_weights=table.w).fit(cov_type="HC0")
    assert model.standard_errors["age"] == pytest.approx(oracle.bse.age * (400 / 398) ** 0.5, rel=1e-5)


def test_a_huge_code_leaves_the_quartiles_right():
    chol = np.append(9999999999, np.random.default_rng(0).normal(5, 1, 399).round(2))
    found = silofit.describe(list(halves(pd.DataFrame({"chol": chol}))), ["chol"]).set_index("statistic").value
    assert list(found[["q1", "median", "q3"]]) == pytest.approx(np.quantile(chol, [0.25, 0.5, 0.75]), abs=0.005)


def test_the_first_column_of_a_description_may_be_categorical(cli, tmp_path):
    admissions().assign(hiv=np.arange(400) % 2).to_csv(path := tmp_path / "north.csv", index=False)
    status, shown, _ = cli("describe", path, "--columns", "hiv,sex", "--categorical", "hiv", "--out", tmp_path / "out")
    assert status == 0 and "200 (50" in shown


def test_a_feature_that_another_gives_away_is_left_out_under_imputation_too():
    table = admissions().assign(months=lambda t: 12 * t.age, gappy=lambda t: t.age.where(t.index % 4 > 0))
    model = fit(table, "cost ~ gappy + months", missing="impute", imputations=2)
    wanted = smf.ols("cost ~ age", table).fit().params.age
    assert model.coefficients == pytest.approx({"gappy": wanted, "months": 0}, rel=1e-5)


def test_hits_and_misses_are_a_binomial_outcome():
    table = admissions()
    trials = 5 + table.index % 20
    table["hits"] = np.random.default_rng(1).binomial(trials, 1 / (1 + np.exp(2 - 0.03 * table.age)))
    table["misses"] = trials - table.hits
    model = fit(table, "cbind(hits, misses) ~ age", family="binomial")
    oracle = smf.glm("hits + misses ~ age", table, family=sm.families.Binomial()).fit()
    assert (model.coefficients["age"], model.standard_errors["age"]) == pytest.approx(
        (oracle.params.age, oracle.bse.age)
    )


def test_every_option_can_name_the_columns_of_a_redcap_export(cli, tmp_path):
    event, history, table = "Event (choice=Death)", "History (choice=Asthma, severe)", admissions()
    words = np.array(["Unchecked", "Checked"])
    columns = {"Age (years)": table.age, event: words[1 * (table.died == "Died")], history: words[table.index % 2]}
    pd.DataFrame(columns).to_csv(path := tmp_path / "north.csv", index=False)
    job = ["--target", event, "--features", f"Age (years),{history}", "--family", "binomial", "--strategy", "exact"]
    job += ["--reference", f"{event}=Unchecked", "--recode", f"{history}:Checked=yes", "--na", "Age (years)=999"]
    assert cli("fit", path, *job, "--runtime", "inline", "--out", tmp_path / "fit")[0] == 0
    coefficients = silofit.load(tmp_path / "fit").coefficients
    assert coefficients["Age (years)"] > 0 and f"{history}=yes" in coefficients
    status, shown, _ = cli(
        "describe", path, "--columns", f"{history},Age (years)", "--by", event, "--out", tmp_path / "d"
    )
    assert status == 0 and history in shown


def test_factors_take_rs_levels_labels_and_positions():
    table = admissions().assign(dose=np.resize([5, 10, 20], 400))
    oracle = smf.ols("cost ~ C(dose, Treatment(20))", table).fit().params
    model = fit(table, "cost ~ factor(dose, levels=c(20, 10, 5), labels=c('high', 'mid', 'low'))")
    assert [name.rpartition("=")[2] for name in model.coefficients] == ["mid", "low"]
    assert list(model.coefficients.values()) == pytest.approx([oracle.iloc[2], oracle.iloc[1]])
    assert list(fit(table, "cost ~ relevel(factor(dose), 2)").reference_levels.values()) == ["10"]
    with pytest.raises(silofit.InputError, match="relevel"):
        fit(table, "cost ~ C(grade, Treatment('Low'))")


def test_knots_come_from_the_rows_inside_the_boundary():
    table = admissions(2000)
    [knots] = fit(table, "cost ~ ns(age, df=4, Boundary.knots=c(35, 75))").knots.values()
    assert knots == pytest.approx([35, *table.age[table.age.between(35, 75)].quantile([0.25, 0.5, 0.75]), 75])


@pytest.mark.parametrize("name", ["उम्र", "น้ำหนัก", "âge"])
def test_a_name_in_any_script_needs_no_backticks(name):
    table = admissions().rename(columns={"age": name})
    assert fit(table, f"cost ~ {name}", where=f"{name} > 40").coefficients[name] == pytest.approx(0.5, abs=0.1)


def test_a_log_binomial_fit_whose_risks_reach_one_points_to_a_model_that_works():
    table = admissions().assign(y=lambda t: 1 * (np.random.default_rng(0).random(400) < (t.age - 20) / 55))
    with pytest.raises(silofit.RunError, match=r"fitted risks reach 1.*--family poisson --errors hc1"):
        fit(table, "y ~ age", family="binomial", link="log")
    assert fit(table, "y ~ age", family="poisson", errors="hc1").coefficients["age"] > 0


def test_bad_input_gets_a_message(cli, tmp_path):
    (table := admissions()).to_csv(path := tmp_path / "north.csv", index=False)
    status, _, said = cli("check", path, "--formula", "grade ~ age", "--family", "binomial")
    assert status == 2 and "grade" in said
    (job := tmp_path / "job.toml").write_text("target = 'cost'\nrounds = " + "9" * 5000)
    status, _, said = cli("fit", path, "--config", job, "--out", tmp_path / "none")
    assert status == 2 and "not valid TOML" in said
    fit(table, "cost ~ sex", out=tmp_path / "out")
    stored = json.loads((file := tmp_path / "out/model.json").read_text())
    file.write_text(json.dumps(stored | {"levels": {}}))
    status, _, said = cli("predict", file, path)
    assert status == 2 and "not among its levels" in said


def test_a_vertical_run_does_not_advise_the_family_that_it_refuses():
    table = admissions().assign(id=range(400), y=lambda t: 1 * (t.died == "Died"))
    model = silofit.fit([table[["id", "y", "age"]], table[["id", "cost"]]], "y", mode="vertical", id_column="id")
    assert model.coefficients["age"] > 0 and "--family" not in model.summary() + str(model.notes)


def test_a_notebook_cell_can_run_twice_and_its_threads_take_turns(tmp_path):
    table, formulas = admissions(), ["cost ~ age", "age ~ cost", "cost ~ sex", "cost ~ age + sex"]
    for _ in range(2):
        with silofit.serve(list(halves(table)), out=tmp_path, overwrite=True, strategy="exact") as sites:
            models = list(ThreadPoolExecutor(4).map(sites.fit, formulas))
    for formula, model in zip(formulas, models, strict=True):
        assert model.intercept == pytest.approx(smf.ols(formula, table).fit().params.Intercept)
