"""Ordinal regression against R's MASS::polr, masked and under the default policy."""

import numpy as np
import pandas as pd
import pytest

import silofit
from support.followed import cohort, fit_guarded

FORMULA = "grade ~ age + arm + stage"
WORDS = ["none", "mild", "moderate", "severe"]
# m = polr(factor(grade) ~ age + arm + stage, cohort, Hess = TRUE, control = list(ndeps = rep(1e-6, 7)))
# c(coef(m), m$zeta, sqrt(diag(vcov(m)))). At its default step, polr's numerical Hessian is itself 2e-4 off.
# fmt: off
WANTED = [0.0334773571, -0.470897805, 0.535429251, 0.770274294, 0.874028698, 2.21336719, 3.42818469,
          0.00639031146, 0.121916776, 0.147696402, 0.150174255, 0.393476785, 0.399076646, 0.408268389]
# fmt: on


def figures(model):
    parts = model.coefficients, model.thresholds, model.standard_errors, model.threshold_errors
    return [value for each in parts for value in each.values()]


def in_words(ordered):
    words = pd.Categorical.from_codes(cohort().grade - 1, WORDS, ordered=True)
    return cohort().assign(grade=words if ordered else words.astype(str))


@pytest.mark.parametrize(
    ("table", "formula"),
    [
        (cohort(), FORMULA),
        (in_words(True), FORMULA),
        (in_words(False), FORMULA.replace("grade", "factor(grade, levels = c('none', 'mild', 'moderate', 'severe'))")),
    ],
    ids=["numbers", "a stored order", "the formula's order"],
)
def test_it_is_polrs(table, formula):
    np.testing.assert_allclose(figures(fit_guarded(table, formula, family="ordinal")), WANTED, rtol=1e-4)


def test_words_without_an_order_are_not_sorted_by_the_alphabet():
    with pytest.raises(silofit.InputError, match=r"no single order.*levels = c\("):
        fit_guarded(in_words(False), FORMULA, family="ordinal")


def test_it_predicts_the_chance_of_each_level_and_the_likeliest(tmp_path, cli):
    fit_guarded(in_words(True), FORMULA, family="ordinal", out=tmp_path)
    model, new = silofit.load(tmp_path), pd.DataFrame({"age": [70], "arm": ["new"], "stage": ["II"]})
    # predict(m, new, type = "probs")
    wanted = dict(zip(WORDS, [0.177421196, 0.274086891, 0.283510918, 0.264980995], strict=True))
    assert model.predict_proba(new).iloc[0].to_dict() == pytest.approx(wanted, rel=1e-5)
    new.to_csv(path := tmp_path / "new.csv", index=False)
    header, line = cli("predict", tmp_path, path)[1].splitlines()
    assert header.endswith("prediction,probability none,probability mild,probability moderate,probability severe")
    assert line.startswith("70,new,II,moderate,0.177") and next(iter(model.thresholds)) == "none|mild"


def test_with_two_levels_it_is_logistic_regression():
    ordinal, logistic = (fit_guarded(cohort(), "died ~ age + arm", family=each) for each in ("ordinal", "binomial"))
    assert ordinal.coefficients == pytest.approx(logistic.coefficients)
    assert ordinal.thresholds == pytest.approx({"0|1": -logistic.intercept})


def test_it_is_imputed_and_fitted_by_site():
    table = cohort().query("site < 'e'")
    gappy = table.assign(age=table.age.mask(np.random.default_rng(0).random(892) < 0.1 * table.grade))
    whole = fit_guarded(table, FORMULA, family="ordinal", by_site=True)
    model = fit_guarded(gappy, FORMULA, family="ordinal", missing="impute", imputations=5)
    assert abs(model.coefficients["age"] - whole.coefficients["age"]) < model.standard_errors["age"]
    assert model.thresholds == pytest.approx(whole.thresholds, abs=0.4)
    own = fit_guarded(table.query("site == 'b'"), FORMULA, family="ordinal", secure="off")
    assert whole.heterogeneity["age"].sites["b"] == pytest.approx((own.coefficients["age"], own.standard_errors["age"]))
