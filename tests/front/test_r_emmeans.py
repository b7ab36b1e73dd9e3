"""emmeans of a silofit model is that of R's own fit to the pooled rows, or an error that says what to give."""

import pytest

from support.followed import visits
from support.r import MODELS, NEEDS_R, in_r, patients

pytestmark = NEEDS_R
# `agree` makes one call with `model` as each of the two fits, and compares the headings and the figures.
OPENING = """
library(emmeans); library(splines)
agree <- function(call, tolerance = 1e-6) {
  tables <- lapply(list(fit, own), function(model, call) as.data.frame(summary(eval(call))), substitute(call))
  same(names(tables[[1]]), names(tables[[2]]))
  figures <- setdiff(names(Filter(is.numeric, tables[[1]])), names(d))
  same(tables[[1]][figures], tables[[2]][figures], tolerance)
}
"""


def with_emmeans(folder, script, packages=(), table=None, **job):
    return in_r(folder, OPENING + script, ("emmeans", *packages), patients() if table is None else table, **job)


@pytest.mark.parametrize("kind", MODELS)
def test_means_contrasts_and_trends(tmp_path, kind):
    job, own = MODELS[kind]
    script = f"""
    own <- {own}
    agree(emmeans(model, ~ arm)); agree(emmeans(model, ~ arm, type = "response"))
    agree(pairs(emmeans(model, ~ arm, regrid = "response"))); agree(emtrends(model, ~ arm, "age"))
    agree(emmeans(model, ~ arm, vcov. = 2 * vcov(own), df = 10, level = 0.9))
    """
    with_emmeans(tmp_path, script, ("MASS",), **job)


def test_the_trend_of_a_spline(tmp_path):
    formula = "cost ~ arm * ns(age, knots = 60, Boundary.knots = c(40, 80))"
    script = f"""
    own <- lm({formula}, d)
    agree(emtrends(model, ~ arm | age, "age", at = list(age = c(50, 70)), delta.var = 0.05))
    agree(emtrends(model, ~ arm, "age"), 1e-3)
    """
    with_emmeans(tmp_path, script, formula=formula)


def test_an_offset_must_be_given(tmp_path):
    formula = "stays ~ age + arm + offset(log(time))"
    script = f"""
    own <- glm({formula}, poisson, d, control = tight)
    refused(emmeans(fit, ~ arm), "Give offset = 0"); refused(ref_grid(fit, at = list(time = 1)), "Give offset = 0")
    refused(emmeans(fit, ~ arm, offset = 0, regrid = "response"), "give it to ref_grid")
    agree(emmeans(model, ~ arm, offset = 0)); agree(emmeans(model, ~ arm, offset = log(365), type = "response"))
    rates <- predict(emmeans(ref_grid(fit, offset = log(365), regrid = "response"), ~ arm))
    same(rates, predict(emmeans(own, ~ arm, offset = log(365)), type = "response"))
    same(predict(emtrends(fit, ~ 1, "age", offset = 0)), coef(own)[["age"]])
    """
    with_emmeans(tmp_path, script, formula=formula, family="poisson", errors="classical")


def test_weights_that_need_the_counts_of_cells_are_refused(tmp_path):
    script = """
    own <- lm(cost ~ arm + factor(ward), d)
    for (weights in c("proportional", "prop", "outer", "cells", "flat")) {
      refused(emmeans(fit, ~ arm, weights = weights), "Give the weights as numbers")
      agree(emmeans(model, ~ arm, weights = weights, data = d))
    }
    for (weights in c("proportional", "cells", "flat")) {
      refused(emmeans(ref_grid(fit), ~ arm, weights = weights), "Give the weights as numbers")
      refused(emmeans(emmeans(fit, ~ arm * ward), ~ arm, weights = weights), "Give the weights as numbers")
    }
    stopifnot(inherits(try(summary(emmeans(ref_grid(fit), ~ arm, weights = "outer"))), "try-error"))
    counts <- sapply(fit$model$level_counts$ward, `[[`, 1)
    same(predict(emmeans(fit, ~ arm, weights = counts)), predict(emmeans(own, ~ arm, weights = "proportional")))
    """
    with_emmeans(tmp_path, script, formula="cost ~ arm + factor(ward)")


def test_other_options_that_need_the_rows_are_refused(tmp_path):
    script = """
    own <- lm(cost ~ age * arm + stage * sex, d)
    refused(emmeans(fit, ~ arm, cov.reduce = median), "Give at = list(age = ...)")
    refused(emmeans(fit, ~ arm, cov.reduce = age ~ arm), "Give at = list(age = ...)")
    refused(emmeans(fit, ~ arm, cov.keep = "age"), "Give at = list(age = ...)")
    refused(emmeans(fit, ~ arm, counterfactuals = "arm"), "--exposure")
    refused(emmeans(fit, ~ arm, submodel = "minimal"), "needs the rows")
    refused(emmeans(fit, ~ arm, nesting = "stage %in% sex"), "needs the rows")
    refused(joint_tests(fit), "Give at = list(age = ...)")
    agree(joint_tests(model, at = list(age = c(50, 70))))
    agree(emmeans(model, ~ arm, nuisance = c("stage", "sex")))
    """
    with_emmeans(tmp_path, script, formula="cost ~ age * arm + stage * sex")


@pytest.mark.parametrize(
    "formula",
    [
        "cost ~ arm + side",
        "cost ~ arm + scale(bmi) + I((age - 60) / 10)",
        "cost ~ arm + log(age) + I(age > 65) + age",
        "scale(cost) ~ arm",
    ],
)
def test_the_grid_of_a_coded_or_transformed_column_is_rs(tmp_path, formula):
    script = f'own <- lm({formula}, d); agree(emmeans(model, ~ arm, type = "response"))'
    with_emmeans(tmp_path, script, formula=formula)


def test_a_category_inside_an_expression_is_averaged_over_its_own_levels(tmp_path):
    """emmeans cannot read a formula with quotes, so R's own fit has names for the words."""
    script = """
    late <- "III"; own <- lm(cost ~ arm + factor(ward) + I(stage == late), d)
    agree(emmeans(model, ~ arm, params = "late"))
    """
    formula = 'cost ~ arm + factor(ward, levels = c(1, 2, 10), labels = c("x", "y", "z")) + I(stage == "III")'
    with_emmeans(tmp_path, script, formula=formula)


@pytest.mark.parametrize("term", ["log(age)", "I(age > 65)", "age + cut(age, c(0, 55, 120))"])
def test_a_number_whose_mean_is_not_known_or_not_enough_must_be_given(tmp_path, term):
    script = f"""
    own <- lm(cost ~ arm + {term}, d)
    refused(emmeans(fit, ~ arm), "Give at = list(age = ...)")
    agree(emmeans(model, ~ arm, at = list(age = c(50, 70))))
    """
    with_emmeans(tmp_path, script, formula=f"cost ~ arm + {term}")


def test_a_choice_of_levels_does_not_make_factors_seem_nested(tmp_path):
    script = """
    own <- lm(cost ~ arm + sex + factor(grade), d)
    agree(emmeans(model, ~ arm, at = list(grade = 2:3)))
    """
    with_emmeans(tmp_path, script, formula="cost ~ arm + sex + factor(grade)")


def test_an_empty_cell_has_no_mean(tmp_path):
    table = patients().query("not (arm == 'new' and stage == 'III')")
    script = "own <- lm(cost ~ arm * stage, d); agree(emmeans(model, ~ arm * stage)); agree(emmeans(model, ~ arm))"
    with_emmeans(tmp_path, script, table=table, formula="cost ~ arm * stage")


def test_a_model_with_an_aliased_term_is_refused(tmp_path):
    table = patients().assign(late=lambda rows: rows.stage.where(rows.stage == "III", "early"))
    script = 'refused(emmeans(fit, ~ stage), "which means are estimable")'
    with_emmeans(tmp_path, script, table=table, formula="cost ~ stage + late")


def test_a_cox_model(tmp_path):
    script = """
    library(survival); own <- coxph(Surv(time, died) ~ age * arm + stage + strata(site), d)
    agree(emmeans(model, ~ stage, type = "response")); agree(emtrends(model, ~ arm, "age"))
    agree(pairs(emmeans(model, ~ stage))); agree(pairs(emmeans(model, ~ stage), type = "response"))
    """
    with_emmeans(tmp_path, script, ("survival",), formula="Surv(time, died) ~ age * arm + stage")


def test_a_flexible_models_contrast_is_its_hazard_ratio(tmp_path):
    script = 'same(summary(pairs(emmeans(fit, ~ arm), reverse = TRUE), type = "response")$ratio, exp(coef(fit)[1]))'
    with_emmeans(tmp_path, script, formula="Surv(time, died) ~ arm + age", family="flexible")


def test_an_ordinal_model_in_each_mode(tmp_path):
    script = """
    d$grade <- factor(d$grade)
    own <- MASS::polr(grade ~ age + arm + stage, d, Hess = TRUE, control = list(reltol = 1e-14))
    agree(emmeans(model, ~ arm), 1e-3); agree(emmeans(model, ~ arm, rescale = c(1, 2)), 1e-3)
    agree(emmeans(model, ~ arm | grade, mode = "prob"), 1e-3); agree(emtrends(model, ~ arm, "age"), 1e-3)
    agree(emmeans(model, ~ arm, mode = "mean.class"), 1e-3)
    for (mode in c("linear.predictor", "cum.prob", "exc.prob")) agree(emmeans(model, ~ arm | cut, mode = mode), 1e-3)
    """
    with_emmeans(tmp_path, script, ("MASS",), formula="grade ~ age + arm + stage", family="ordinal")


def test_each_mean_of_a_linear_mixed_model_has_its_own_degrees_of_freedom(tmp_path):
    """The figures are those of emmeans(own, ..., lmer.df = "satterthwaite") with lmerTest 3.1.3."""
    script = """
    own <- lme4::lmer(score ~ week * treated + (1 | patient), d)
    agree(emmeans(model, ~ treated, lmer.df = "asymptotic"), 1e-4)
    same(summary(emmeans(fit, ~ treated))$df, c(151.482, 151.561), 1e-4)
    same(summary(emtrends(fit, ~ treated, "week"))$df, c(510.55, 510.156), 1e-4)
    refused(emmeans(fit, ~ treated, lmer.df = "kenward-roger"), 'Give lmer.df = "satterthwaite"')
    """
    with_emmeans(tmp_path, script, ("lme4",), visits(), formula="score ~ week * treated + (1 | patient)")


def test_a_family_with_random_site_effects_needs_its_degrees_of_freedom(tmp_path):
    script = """
    own <- lme4::glmer(fits ~ week + treated + (1 | site), d, poisson)
    refused(emmeans(fit, ~ treated), "df = 2, or df = Inf")
    agree(emmeans(model, ~ treated, df = Inf, type = "response"), 1e-3)
    """
    with_emmeans(tmp_path, script, ("lme4",), visits(), formula="fits ~ week + treated + (1 | site)", family="poisson")


def test_an_imputed_model_needs_its_degrees_of_freedom(tmp_path):
    script = """
    refused(emmeans(fit, ~ arm), "Give the fewest")
    same(summary(pairs(emmeans(fit, ~ arm, df = 20)))$SE, sqrt(vcov(fit)["armnew", "armnew"]))
    """
    with_emmeans(tmp_path, script, formula="cost ~ gappy + arm", missing="impute", imputations=2)


def test_a_penalised_model_is_refused(tmp_path):
    with_emmeans(tmp_path, 'refused(emmeans(fit, ~ arm), "a penalty biases")', formula="cost ~ age + arm", l2=0.1)
