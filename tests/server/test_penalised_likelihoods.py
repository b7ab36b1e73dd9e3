"""Penalties, cross-validation, held-out rows and site effects of models with a baseline, under the default policy."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

import silofit
from silofit_common.design.block import Block, Times
from silofit_common.likelihoods.cox import Cox
from silofit_common.results.loading import parse_model
from silofit_common.seeds import generator
from support.followed import cohort, fit_guarded, guarded
from support.wiring import Killed, dying_after

SCALED = "Surv(time, died) ~ age + treated + late + w"
TIMED = "Surv(time, died) ~ age + arm + stage"
ORDERED = "grade ~ age + arm + stage"
MODELS = {"cox": TIMED, "flexible": TIMED, "ordinal": ORDERED}
PATIENT = pd.DataFrame({"age": [70], "arm": ["new"], "stage": ["II"]})


@cache
def four_sites():
    """Without the hospital at which nobody dies, which glmnet cannot take."""
    return cohort().query("site < 'e'")


@cache
def untied_and_scaled():
    """In R, `x` is its four columns, `n` is its rows, and y = stratifySurv(Surv(time, died), site)."""
    table = four_sites()
    x = (
        pd.DataFrame({"age": table.age, "treated": table.arm == "new", "late": table.stage == "III", "w": table.w})
        * 1.0
    )
    return table.assign(time=table.time + table.index / 1000, **(x - x.mean()) / x.std(ddof=0))


def slopes(model):
    return np.array(list(model.coefficients.values()))


def test_ridge_cox_is_coxphs():
    # m = coxph(Surv(time, died) ~ ridge(x, theta = 2 * n * 0.05, scale = FALSE) + strata(site),
    #           control = coxph.control(eps = 1e-11)); coef(m); m$loglik[2]; m$concordance["concordance"]
    model = fit_guarded(untied_and_scaled(), SCALED, l2=0.05)
    np.testing.assert_allclose(slopes(model), [0.2663426848, -0.1959672441, 0.2560359612, 0.0374505356], atol=1e-8)
    assert model.log_likelihood == pytest.approx(-2423.98411, abs=1e-5)
    assert model.concordance == pytest.approx(0.634216695)
    assert model.standard_errors is None
    assert not model.proportional_hazards


@pytest.mark.parametrize(
    ("penalty", "wanted"),
    [
        # coef(glmnet(x, y, family = "cox", lambda = 0.03, standardize = FALSE, thresh = 1e-14))
        ({"l1": 0.03}, [0.255265817, -0.175305007, 0.247689838, 0.0]),
        # The same with lambda = 0.06 and alpha = 0.5
        ({"l1": 0.03, "l2": 0.015}, [0.241361025, -0.165371137, 0.234647170, 0.0]),
    ],
)
def test_lasso_cox_is_glmnets(penalty, wanted):
    model = fit_guarded(untied_and_scaled(), SCALED, **penalty)
    np.testing.assert_allclose(slopes(model), wanted, atol=1e-4)
    assert model.coefficients["w"] == 0


def test_an_ordinal_model_with_site_effects_is_polrs():
    # m = polr(factor(grade) ~ site + age + arm + stage, Hess = TRUE,
    #          control = list(ndeps = rep(1e-6, 10), reltol = 1e-14))
    # coef(m); sqrt(diag(vcov(m))); m$zeta; deviance(m); predict(m, PATIENT at site d, type = "probs")
    wanted = [0.271208103, 0.216967624, 0.576897462, 0.0333904769, -0.453696072, 0.565681422, 0.784068332]
    errors = [0.176910113, 0.171520800, 0.172743120, 0.00645627157, 0.122745813, 0.148991198, 0.151289160]
    fitted = fit_guarded(four_sites(), ORDERED, family="ordinal", site_effects=True)
    model = silofit.Model(fitted)
    against_a = [model.test(f"(intercept {site}) - (intercept a)") for site in "bcd"]
    found = [*against_a, *map(model.test, model.coefficients)]
    np.testing.assert_allclose([each.estimate for each in found], wanted, rtol=1e-6)
    np.testing.assert_allclose([each.se for each in found], errors, rtol=1e-4)
    at_a = np.array(list(model.thresholds.values())) - model.site_intercepts["a"]
    np.testing.assert_allclose(at_a, [1.159654458, 2.514104156, 3.739604214], rtol=1e-6)
    assert -2 * model.log_likelihood == pytest.approx(2389.16685, abs=1e-5)
    chances = [0.133940060, 0.240758485, 0.296450811, 0.328850644]
    np.testing.assert_allclose(model.predict_proba(PATIENT, site="d").iloc[0], chances, rtol=1e-6)

    own = silofit.Model(parse_model(fitted.copies_for("d")["d"], "the copy"))
    assert list(own.site_intercepts) == ["d"]
    np.testing.assert_allclose(own.predict_proba(PATIENT, site="d").iloc[0], chances, rtol=1e-6)
    with pytest.raises(silofit.InputError, match="does not hold the intercept of 'a'"):
        own.predict(PATIENT, site="a")
    with pytest.raises(silofit.InputError, match="has only ratios"):
        silofit.adapt(model, four_sites())


def test_a_weibull_model_with_site_effects_is_survregs():
    # m = survreg(Surv(time, died) ~ site + age + arm); -coef(m) / m$scale; logLik(m)
    # 1 - psurvreg(365, predict(m, PATIENT at site d, type = "lp"), m$scale)
    job = {"family": "flexible", "baseline_df": 1, "site_effects": True, "exposure": "arm", "at": 365}
    fitted = fit_guarded(table := four_sites(), "Surv(time, died) ~ age + arm", **job)
    model = silofit.Model(fitted)
    a, *others = model.site_intercepts.values()
    wanted = [0.0108867960, 0.2155892660, 0.3063535058, 0.0309496151, -0.4452599917]
    np.testing.assert_allclose([*np.subtract(others, a), *slopes(model)], wanted, rtol=1e-6)
    assert model.log_likelihood == pytest.approx(-3758.51276, abs=1e-5)
    assert model.predict(PATIENT, "d", at=365) == pytest.approx(0.334534938)
    survival = [model.predict(rows.assign(arm="new"), site, at=365) for site, rows in table.groupby("site")]
    assert model.effects.means["new"] == pytest.approx(1 - np.concatenate(survival).mean())

    own = silofit.Model(parse_model(fitted.copies_for("d")["d"], "the copy"))
    intervals = (each.predict_interval(PATIENT, site="d", kind="confidence", at=365) for each in (model, own))
    np.testing.assert_allclose(*intervals)


@pytest.mark.parametrize("penalty", [{}, {"l2": 0.01}])
def test_a_site_with_one_outcome_is_named_and_leaves_the_other_sites_effects_alone(penalty):
    table = cohort().assign(grade=lambda rows: rows.grade.where(rows.site != "e", 1))
    job = {"site_column": "site", "formula": ORDERED, "family": "ordinal", "site_effects": True}
    model = silofit.fit(table, **job, **penalty)
    without = silofit.fit(four_sites(), **job, **{name: value * 900 / 892 for name, value in penalty.items()})
    assert any("separation" in note and "(intercept e)" in note for note in model.notes)
    assert model.site_intercepts["a"] == pytest.approx(without.site_intercepts["a"], abs=1e-4)
    assert model.thresholds == pytest.approx(without.thresholds, abs=1e-3)


def folds_of(table, folds):
    """Return each row's fold, as the sites deal them."""
    for name, rows in table.groupby("site"):
        dealt = np.resize(np.arange(folds, dtype=np.int8), len(rows))
        generator(0, "folds", name).shuffle(dealt)
        yield pd.Series(dealt, rows.index)


def partial_log_likelihood(table, coefficients):
    times = Times(None, table.time.to_numpy(float), pd.factorize(table.site)[0])
    block = Block(table[list(coefficients)].to_numpy(float), table.died.to_numpy(float), times=times)
    return -Cox().expand(block, np.array(list(coefficients.values()))).value


def test_cross_validation_of_cox_scores_what_each_fold_adds_to_the_partial_likelihood():
    table = untied_and_scaled()
    model = fit_guarded(table, SCALED, cv=3)
    fold = pd.concat(folds_of(table, 3)).sort_index()
    l1, _, loss = model.validation.path[9]
    added = 0.0
    for others in (table[fold != each] for each in range(3)):
        fitted = silofit.fit(others, site_column="site", formula=SCALED, l1=l1, scaling="none").coefficients
        added += partial_log_likelihood(table, fitted) - partial_log_likelihood(others, fitted)
    assert loss == pytest.approx(-added / len(table), rel=1e-6)
    assert model.validation.l1 == min(model.validation.path, key=lambda point: point[2])[0]
    assert slopes(model) == pytest.approx(slopes(fit_guarded(table, SCALED, l1=model.validation.l1)), abs=1e-8)
    assert not slopes(fit_guarded(table, SCALED, l1=model.validation.path[-1][0] * 1.0001)).any()


@pytest.mark.parametrize("family", ["flexible", "ordinal", "negative-binomial"])
def test_cross_validation_shrinks_noise_away(family):
    random = np.random.default_rng(1)
    table = four_sites().assign(**{f"x{place}": random.normal(size=892) for place in range(10)})
    table["visits"] = random.negative_binomial(2, 2 / (2 + np.exp(table.age / 30)))
    outcome = {"flexible": "Surv(time, died)", "ordinal": "grade", "negative-binomial": "visits"}[family]
    formula = f"{outcome} ~ age + " + " + ".join(f"x{place}" for place in range(10))
    model = silofit.fit(table, site_column="site", formula=formula, family=family, cv=3)
    first, *_, last = losses = [loss for *_, loss in model.validation.path]
    assert min(losses) < min(first, last)
    assert model.coefficients["age"] > 0.01
    unpenalised = silofit.fit(table, site_column="site", formula=formula, family=family)
    assert np.abs(slopes(model)[1:]).sum() < 0.7 * np.abs(slopes(unpenalised)[1:]).sum()


def is_held_out(table):
    for name, rows in table.groupby("site"):
        yield from rows.index[generator(0, "test", name).permutation(len(rows))[: len(rows) // 4]]


def test_held_out_rows_are_left_out_of_a_cox_fit_and_scored_among_themselves():
    table = untied_and_scaled()
    held_out = table.loc[list(is_held_out(table))]
    model = fit_guarded(table, SCALED, test_fraction=0.25)
    rest = fit_guarded(table.drop(held_out.index), SCALED)
    assert model.coefficients == pytest.approx(rest.coefficients)
    assert model.test_figures.rows == len(held_out)
    assert model.test_figures.log_likelihood == pytest.approx(partial_log_likelihood(held_out, model.coefficients))
    held_out["risk"] = silofit.Model(model).predict(held_out)
    pairs = held_out[held_out.died == 1].merge(held_out, on="site").query("time_x < time_y")
    assert model.test_figures.concordance == pytest.approx((pairs.risk_x > pairs.risk_y).mean())
    assert "held-out rows" in silofit.Model(model).summary()


def test_an_ordinal_models_held_out_likelihood_is_that_of_its_predictions():
    table = four_sites().assign(copies=lambda rows: rows.w.round() + 1)
    held_out = table.loc[list(is_held_out(table))]
    model = silofit.Model(fit_guarded(table, ORDERED, family="ordinal", weights="copies", test_fraction=0.25))
    chances = model.predict_proba(held_out).to_numpy()[np.arange(len(held_out)), held_out.grade - 1]
    assert model.test_figures.log_likelihood == pytest.approx(held_out.copies @ np.log(chances))


@pytest.mark.parametrize("events", [1, 2])
def test_a_site_keeps_back_held_out_rows_with_one_or_two_events(events):
    table = four_sites().copy()
    own = [each for each in is_held_out(table) if table.site[each] == "a"]
    table.loc[own, "died"] = 1 * (np.arange(len(own)) < events)
    model = fit_guarded(table, TIMED, test_fraction=0.25)
    assert model.test_figures.rows == len(list(is_held_out(table))) - len(own)
    assert any(f"{len(own)} held-out rows are not in" in note for note in model.notes)


@pytest.mark.parametrize("family", ["cox", "flexible"])
def test_a_fold_with_one_event_is_refused_before_any_sum(family):
    table = four_sites().copy()
    in_a_fold = table.index[pd.concat(folds_of(table, 3)).sort_index() == 0]
    table.loc[in_a_fold, "died"] = 1 * (np.arange(len(in_a_fold)) < 1)
    wiring = guarded(table)
    with pytest.raises(silofit.InputError, match="refuse"):
        wiring.fit(target=None, formula=TIMED, family=family, cv=3, secure="on")
    assert not wiring.sent_sums()


@pytest.mark.parametrize("family", MODELS)
def test_it_resumes_to_the_same_model(tmp_path, family):
    job = {"family": family, "l1": 0.01, "test_fraction": 0.25, "site_effects": family != "cox"}
    whole = guarded(four_sites())
    wanted = whole.fit(target=None, formula=MODELS[family], secure="on", **job)
    wiring = guarded(four_sites())
    wiring.meddle = dying_after(len(whole.log) - 25)
    with pytest.raises(Killed):
        wiring.fit(target=None, formula=MODELS[family], secure="on", out=tmp_path, **job)
    model = fit_guarded(four_sites(), MODELS[family], out=tmp_path, resume=True, **job)
    assert (model.values, model.test_figures) == (wanted.values, wanted.test_figures)
    assert silofit.load(tmp_path).test_figures == wanted.test_figures
    assert "held-out rows" in (tmp_path / "report.html").read_text()


def test_a_penalised_model_says_why_it_has_no_intervals():
    model = silofit.fit(cohort(), site_column="site", formula=TIMED, family="flexible", l2=0.01)
    assert 0 < model.predict(PATIENT, at=365) < 1
    with pytest.raises(silofit.InputError, match="a penalty biases"):
        model.predict_interval(PATIENT, kind="confidence", at=365)


@pytest.mark.parametrize("family", ["flexible", "ordinal"])
def test_site_effects_go_with_imputation(family):
    table = four_sites()
    job = {"site_column": "site", "formula": MODELS[family], "family": family, "site_effects": True}
    whole = silofit.fit(table, **job)
    gappy = table.assign(age=table.age.mask(np.random.default_rng(0).random(892) < 0.1))
    model = silofit.fit(gappy, missing="impute", imputations=3, **job)
    assert model.site_intercepts == pytest.approx(whole.site_intercepts, abs=0.05)
    assert model.baseline == pytest.approx(whole.baseline, abs=0.05)
    assert model.standard_errors == pytest.approx(whole.standard_errors, rel=0.2)
