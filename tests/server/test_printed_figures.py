"""Each printed figure is right, and says what it is a figure of."""

import re
import zipfile

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import silofit
from silofit.study_files import read_study
from silofit_server.report.exhibits import exhibits_of
from silofit_server.report.summary import summary_text
from silofit_server.report.svg import Figure
from support.followed import cohort, fit_guarded, guarded, in_periods, run_guarded, treated_by_choice


def fit(table, formula, **job):
    return silofit.fit(table, site_column="site", formula=formula, **job).file


def effects(model):
    [sheet] = [each.sheets["effects.csv"] for each in exhibits_of(model) if "effects.csv" in each.sheets]
    return {line[0]: line[1:] for line in sheet[1:]}


def in_one_line(model):
    return " ".join(summary_text(model).split())


def test_the_interval_of_a_small_risk_stays_above_zero():
    table = treated_by_choice()[:150].assign(y=lambda rows: 1 * (rows.cost > 118))
    risk, _, low, high = effects(fit(table, "y ~ arm + age", family="binomial", exposure="arm"))["new"]
    # The mean of predict(glm(...), transform(rows, arm = "new"), "response"), and the delta method on its logit
    assert [risk, low, high] == pytest.approx([0.0617951469, 0.0263524557, 0.138143109])


@pytest.mark.parametrize("outcome", ["log(cost)", "log2(cost / 100)", "log(cost * 7, 10)"])
def test_a_logged_outcome_gives_the_ratio_of_geometric_means_in_any_unit(outcome):
    model = fit(treated_by_choice(), f"{outcome} ~ arm + age", exposure="arm")
    ratio, _, low, high = effects(model)["ratio"]
    # m = lm(log(cost) ~ arm + age, rows); exp(c(coef(m)[2], confint(m)[2, ]))
    assert [ratio, low, high] == pytest.approx([0.897401473, 0.880032494, 0.915113259])
    assert "Geometric mean ratio, new against control" in in_one_line(model)
    if outcome == "log(cost)":  # exp(mean(predict(m, transform(rows, arm = "control")))) is 102.686512
        assert "Geometric mean if arm = control 102.69" in in_one_line(model)


def test_a_centred_outcome_has_no_ratio():
    assert "ratio" not in effects(fit(treated_by_choice(), "scale(cost) ~ arm + age", exposure="arm"))


def test_a_poisson_model_with_no_intercept_gives_rates_and_no_false_warning():
    model = fit(cohort(), "died ~ 0 + arm + offset(log(time))", family="poisson")
    table = exhibits_of(model)[0].table
    assert table.headings == ["", "N", "Events", "Rate (95% CI)"]
    # exp(coef(glm(died ~ 0 + arm + offset(log(time)), poisson, cohort))) are 0.00271035235 and 0.00189665376
    assert [line[-1].split()[0] for line in table.lines[1:]] == ["0.00271", "0.00190"]
    assert "overdispersion" not in " ".join(model.notes)
    mixed = fit(cohort(), "died ~ 0 + arm + age + offset(log(time))", family="poisson")
    assert "Rate or rate ratio (95% CI)" in exhibits_of(mixed)[0].table.headings


def overdispersed():
    return treated_by_choice().assign(y=lambda rows: rows.stays * (1 + 2 * (rows.index % 3 == 0)))


def test_automatic_errors_of_an_overdispersed_poisson_model_are_robust_and_say_so():
    # m = glm(y ~ arm + age, poisson, rows); sqrt(diag(sandwich::vcovHC(m, "HC1"))), and sqrt(diag(vcov(m)))
    model = fit_guarded(overdispersed(), "y ~ arm + age", family="poisson")
    assert list(model.standard_errors.values()) == pytest.approx([0.228828065, 0.077364528, 0.00383969592])
    assert "the standard errors are robust" in " ".join(model.notes)
    assert "Standard errors are robust" in exhibits_of(model)[0].table.footnote
    asked = fit(overdispersed(), "y ~ arm + age", family="poisson", errors="classical")
    assert list(asked.standard_errors.values()) == pytest.approx([0.143825997, 0.0476211387, 0.00235790488])


def test_counts_that_are_not_overdispersed_keep_classical_errors():
    model = fit(treated_by_choice(), "stays ~ arm + age", family="poisson")
    assert list(model.standard_errors.values()) == pytest.approx([0.181970546, 0.0599236974, 0.00296856194])


def test_every_imputed_table_of_overdispersed_counts_gets_robust_errors():
    table = overdispersed().assign(age=lambda rows: rows.age.mask(rows.index % 10 == 0))
    model = fit(table, "y ~ arm + age", family="poisson", missing="impute", imputations=3)
    assert model.standard_errors["arm=new"] == pytest.approx(0.077364528, rel=0.05)


RISK = {"family": "flexible", "exposure": "arm", "at": 365}


@pytest.mark.parametrize(("job", "policy"), [({"cluster": "whose"}, {}), ({}, {"person": "whose"})], ids=str)
def test_risks_and_counts_are_of_people_and_not_of_rows(job, policy):
    whole = fit(cohort(), "Surv(time, died) ~ arm + age", **RISK)
    wiring = guarded(in_periods(cohort()).rename(columns={"id": "whose"}), **policy)
    split = wiring.fit(target=None, formula="Surv(start, time, died) ~ arm + age", secure="on", **RISK, **job)
    assert split.effects.means == pytest.approx(whole.effects.means)
    table = exhibits_of(split)[0].table
    assert [line[1] for line in table.lines[1:3]] == [str(each) for each in cohort().groupby("arm").size()]
    assert table.footnote.startswith(f"N = 900 people, in {split.rows:,} rows")


def test_rows_that_may_or_may_not_be_one_persons_are_called_rows_and_give_no_risk():
    formula = "Surv(start, time, died) ~ arm + age"
    assert exhibits_of(fit(in_periods(cohort()), formula))[0].table.headings[1] == "Rows"
    with pytest.raises(silofit.InputError, match="Give --cluster COLUMN"):
        fit(in_periods(cohort()), formula, **RISK)
    stated = guarded(in_periods(cohort()), one_row_each=True).fit(target=None, formula=formula, secure="on", **RISK)
    assert stated.people == stated.rows


def test_a_risk_that_would_censor_a_competing_cause_is_refused():
    table = cohort().assign(ending=np.array(["censored", "relapse", "death"])[cohort().cause])
    formula = 'Surv(time, ending == "relapse") ~ arm'
    with pytest.raises(silofit.InputError, match=r"would count death as censored.*--curves"):
        fit(table, formula, **RISK)
    assert fit(table, formula, censored="censored,death", **RISK).effects
    assert "censored, death included" in exhibits_of(fit(table, formula))[0].table.footnote


def test_the_figure_of_a_hazard_ratio_is_1_at_a_named_reference(monkeypatch):
    lines, draw = [], Figure.line

    def recorded(figure, points, *style, **more):
        lines.append(points := list(points))
        draw(figure, points, *style, **more)

    model = fit(cohort(), "Surv(time, died) ~ ns(age, knots=60, Boundary.knots=c(45, 75)) + stage")
    monkeypatch.setattr(Figure, "line", recorded)
    figure = exhibits_of(model)[0].figures["effect-1.svg"]
    assert "Against age = 60" in figure
    # exp(diff(predict(coxph(...), data.frame(age = c(60, 70), stage = "I", site = "a"))))
    assert np.interp([60, 70], *np.transpose(max(lines, key=len))) == pytest.approx([1, 1.30632154], abs=1e-3)


def test_counts_that_the_guards_changed_are_marked():
    table = cohort().query("site < 'e'").copy()
    at_a = table.index[table.site == "a"]
    table.loc[at_a[:8], "age"] = table.loc[at_a[8:10], "w"] = table.loc[table.index[-40:], "w"] = np.nan
    model = fit_guarded(table, "time ~ age + w")
    assert re.search(r"Site 'a' drops about \d+ of about \d+ rows", " ".join(model.notes))
    assert re.search(r"Site 'a' drops \d+ of \d+ rows", " ".join(fit(table, "time ~ age + w").notes))


@pytest.mark.parametrize(
    "job", [{"formula": "Surv(time, died) ~ age"}, {"formula": "died ~ age", "family": "binomial"}]
)
def test_a_large_site_with_no_events_is_not_said_to_have_too_few_rows(job):
    table = cohort().assign(died=lambda rows: rows.died * (rows.site != "a"))
    assert "pass over 'a': it has no events" in " ".join(fit(table, by_site=True, **job).notes)


def test_only_the_separated_coefficients_lose_their_errors_beside_a_year():
    table = treated_by_choice().assign(year=lambda rows: 2010 + rows.index % 14)
    table.loc[table.site == "b", "relapsed"] = 0
    model = fit(table, "relapsed ~ year + age + I(age^2)", family="binomial", site_effects=True)
    assert [name for name, error in model.standard_errors.items() if error is None] == ["(intercept)", "(intercept b)"]


def test_an_interaction_within_a_level_that_has_no_events_has_no_error():
    table = treated_by_choice().assign(relapsed=lambda rows: rows.relapsed * (rows.stage != "III"))
    model = fit(table, "relapsed ~ arm * stage", family="binomial")
    assert [name for name, error in model.standard_errors.items() if error is None] == [
        "stage=III",
        "arm=new:stage=III",
    ]


def test_an_additive_poisson_model_whose_mean_reaches_zero_is_refused():
    table = treated_by_choice().assign(stays=lambda rows: (rows.stays + 3) * (rows.site != "b"))
    with pytest.raises(silofit.RunError, match="has no solution"):
        fit(table, "stays ~ age", family="poisson", link="identity", site_effects=True)


@pytest.mark.parametrize(("stage", "sex"), [("III", "f"), ("III", "m"), ("I", "f")])
def test_an_empty_cell_costs_only_the_subgroup_effects_that_need_it(stage, sex):
    table = treated_by_choice().query("stage != @stage or sex != @sex")
    [found] = fit(table, "cost ~ stage", exposure="stage", subgroups=["sex"]).subgroups
    means = table.groupby(["sex", "stage"]).cost.mean().unstack()
    wanted = [means.loc[level, other] - means.loc[level, "I"] for other in ("II", "III") for level in "fm"]
    np.testing.assert_allclose(np.array([each.estimate for each in found.effects], float), wanted)


def test_the_auc_of_a_weak_model_is_right_to_its_three_decimals():
    table = treated_by_choice()[:371].assign(noise=np.random.default_rng(3).normal(size=371))
    model = silofit.fit(table, site_column="site", formula="relapsed ~ noise", family="binomial")
    ranks = pd.Series(model.predict(table)).rank()[table.relapsed == 1]
    exact = (ranks.mean() - (len(ranks) + 1) / 2) / (371 - len(ranks))
    assert model.file.glm.auc == pytest.approx(exact, abs=5e-4)


def test_a_papers_tables_name_the_event_the_comparison_and_the_population(tmp_path):
    table = cohort().assign(status=np.where(cohort().died, "Died", "Discharged"))
    (tmp_path / "study.toml").write_text("""
    event = "Died"
    where = "age >= 45"
    [[analysis]]
    name = "curves"
    curves = "Surv(time, status) ~ arm"
    [[analysis]]
    name = "model"
    formula = "Surv(time, status) ~ arm + age"
    family = "flexible"
    exposure = "arm"
    at = 365
    subgroups = ["stage"]
    """)
    results = run_guarded(guarded(table), read_study(tmp_path / "study.toml"), tmp_path / "out")
    for paper in (each.table for result in results.values() for each in exhibits_of(result)):
        assert "status = Died" in paper.caption
        assert "with age >= 45, from 5 sites" in paper.footnote
        assert "control" in str([paper.headings, paper.lines, paper.footnote])
    assert "time to status = Died" in zipfile.ZipFile(tmp_path / "out/tables.docx").read("word/document.xml").decode()


def test_the_auc_of_a_model_whose_number_has_hardly_any_effect_beside_its_levels():
    """The scores then lie in a few tight clumps, and the order within each decides the third digit."""
    random = np.random.default_rng(3)
    table = pd.DataFrame({"arm": random.choice(["a", "b"], 200), "pressure": random.normal(130, 15, 200)})
    table["y"] = 1 * (random.random(200) < np.where(table.arm == "a", 0.3, 0.6))
    within = table.y - table.groupby("arm").y.transform("mean")
    table["pressure"] -= within * (within @ table.pressure) / (within @ within) * 0.999
    model = silofit.fit({"a": table[:90], "b": table[90:]}, formula="y ~ arm + pressure", family="binomial")
    assert model.glm.auc == pytest.approx(roc_auc_score(table.y, model.predict(table)), abs=1e-3)


def test_the_auc_where_half_of_many_rows_share_one_dose():
    random = np.random.default_rng(0)
    dose = random.gamma(2, 1, 10_000) * (random.random(10_000) < 0.5)
    table = pd.DataFrame({"dose": dose, "y": 1 * (random.random(10_000) < 1 / (1 + np.exp(1 - dose / 2)))})
    model = silofit.fit({"a": table[:5000], "b": table[5000:]}, formula="y ~ dose", family="binomial")
    assert model.glm.auc == pytest.approx(roc_auc_score(table.y, table.dose), abs=1e-4)
