"""Each method of silofit.R gives the answer of R's own fit to the pooled rows, or an error that says why not."""

import numpy as np
import pandas as pd
import pytest

import silofit
from support.followed import visits
from support.r import MODELS, NEEDS_R, in_r, patients

pytestmark = NEEDS_R
LIKELIHOOD = """
same(c(logLik(fit)), c(logLik(own))); same(attr(logLik(fit), "df"), attr(logLik(own), "df"))
same(AIC(fit, k = 3), AIC(own, k = 3)); same(BIC(fit), BIC(own))
same(nobs(fit), nobs(own)); same(df.residual(fit), df.residual(own))
"""


@pytest.mark.parametrize("kind", MODELS)
def test_the_figures_and_predictions_of_a_model_are_rs(tmp_path, kind):
    job, own = MODELS[kind]
    script = f"""
    own <- {own}
    {LIKELIHOOD}
    same(deviance(fit), deviance(own)); same(sigma(fit), sigma(own))
    same(lmtest::coeftest(fit)[, ], lmtest::coeftest(own)[, ]); same(lmtest::coefci(fit), lmtest::coefci(own))
    same(predict(fit, d, type = "response", se.fit = TRUE), predict(own, d, type = "response", se.fit = TRUE))
    same(glance(fit)$BIC, BIC(own))
    """
    in_r(tmp_path, script, ("lmtest", "MASS"), patients(), **job)


def test_several_models_are_compared_as_in_r(tmp_path):
    silofit.fit(patients(), site_column="site", out=tmp_path / "small", formula="relapsed ~ age", family="binomial")
    script = """
    small <- read_silofit("small"); own_small <- glm(relapsed ~ age, binomial, d)
    own <- glm(relapsed ~ age + stage, binomial, d)
    same(AIC(small, fit), AIC(own_small, own)); same(BIC(small, fit), BIC(own_small, own))
    same(rownames(AIC(small, fit)), c("small", "fit")); same(rownames(BIC(small, fit)), c("small", "fit"))
    refused(anova(small, fit), "lmtest::lrtest(small, large)")
    same(lmtest::lrtest(small, fit)$Chisq, anova(own_small, own)$Deviance)
    """
    in_r(tmp_path, script, ("lmtest",), patients(), formula="relapsed ~ age + stage", family="binomial")


def test_no_argument_is_ignored(tmp_path):
    script = """
    for (method in list(vcov, nobs, logLik, deviance, sigma, df.residual, summary, print, confint, tidy, glance)) {
      refused(method(fit, unheard = 1), "does not take unheard")
    }
    refused(predict(fit, d, dispersion = 2), "does not take dispersion")
    refused(predict(fit, d, type = "terms"), "should be one of")
    refused(predict(fit, d, interval = "confidence"), "Give se.fit = TRUE")
    refused(predict(fit, d, level = 0.9), "level is for")
    refused(predict(fit, d, times = 365), "times is for")
    refused(predict(fit, d, weights = 2), "weights is for")
    refused(predict(fit, d, reference = "zero"), "reference is for")
    refused(predict(fit, d, re.form = NA), "re.form is for")
    refused(tidy(fit, conf.level = 0.9), "conf.level is for")
    refused(confint(fit, level = 95), "between 0 and 1")
    for (method in list(residuals, fitted, weights, model.frame)) refused(method(fit), "needs the rows")
    stopifnot(grepl("Wald", tryCatch(confint(fit), message = conditionMessage)))
    """
    in_r(tmp_path, script, formula="relapsed ~ age + arm", family="binomial")


def test_the_intervals_of_a_linear_model_are_lms(tmp_path):
    script = """
    own <- lm(cost ~ age + relevel(stage, "II"), transform(d, stage = factor(stage)))
    same(names(coef(fit)), names(coef(own)))
    for (interval in c("confidence", "pred")) {
      ends <- function(model, ...) predict(model, transform(d, stage = factor(stage)), interval = interval, ...)
      same(ends(fit, level = 0.9), ends(own, level = 0.9)); same(ends(fit, se.fit = TRUE), ends(own, se.fit = TRUE))
      same(colnames(ends(fit)), colnames(ends(own)))
    }
    same(summary(fit)$r.squared, summary(own)$r.squared)
    """
    in_r(tmp_path, script, formula='cost ~ age + relevel(stage, "II")')


def test_a_weighted_linear_model(tmp_path):
    script = """
    own <- lm(cost ~ age, d, weights = w); ends <- function(model, ...) predict(model, d, interval = "prediction", ...)
    same(ends(fit, weights = d$w), ends(own, weights = d$w)); same(deviance(fit), deviance(own))
    same(tryCatch(ends(fit), warning = conditionMessage), trimws(tryCatch(ends(own), warning = conditionMessage)))
    refused(AIC(fit), "needs the weights")
    """
    in_r(tmp_path, script, table=patients(), formula="cost ~ age", weights="w")


def test_robust_errors_give_a_confidence_interval_but_none_for_a_new_row(tmp_path):
    script = """
    own <- lm(cost ~ age, d); rows <- model.matrix(own)
    reach <- qt(0.975, 3) * sqrt(rowSums(rows %*% sandwich::vcovCL(own, ~ site) * rows))
    same(predict(fit, d, interval = "confidence")[, "upr"], fitted(own) + reach)
    refused(predict(fit, d, interval = "prediction"), "classical errors")
    """
    in_r(tmp_path, script, ("sandwich",), formula="cost ~ age", cluster="site")


def test_an_aliased_term_is_left_out_where_r_leaves_it_out(tmp_path):
    script = f"""
    own <- lm(cost ~ bmi + I(2 * bmi) + age, d)
    {LIKELIHOOD}
    same(vcov(fit, complete = FALSE), vcov(own, complete = FALSE)); same(coef(summary(fit)), coef(summary(own)))
    """
    in_r(tmp_path, script, formula="cost ~ bmi + I(2 * bmi) + age")


@pytest.mark.parametrize("formula", ["cost ~ 0 + arm", "cost ~ arm + offset(bmi)"])
def test_r_squared_is_left_out_where_lm_measures_it_otherwise(tmp_path, formula):
    in_r(tmp_path, "stopifnot(is.null(glance(fit)$r.squared))", formula=formula)


@pytest.mark.parametrize("weights", [None, "trials"])
def test_a_cox_model(tmp_path, weights):
    script = f"""
    library(survival); own <- coxph(Surv(time, died) ~ arm + age + strata(site), d, {weights or ""})
    {LIKELIHOOD}
    same(coef(summary(fit)), coef(summary(own))); same(colnames(coef(summary(fit))), colnames(coef(summary(own))))
    risk <- function(model) predict(model, d, type = "risk", se.fit = TRUE, reference = "zero")
    same(risk(fit), risk(own))
    refused(predict(fit, d, reference = "strata"), 'Give reference = "zero"')
    stopifnot(grepl("pooled means", tryCatch(predict(fit, d), message = conditionMessage)))
    zero <- predict(own, d, reference = "zero"); same(suppressMessages(predict(fit, d)), zero - mean(zero))
    """
    in_r(tmp_path, script, ("survival",), patients(), formula="Surv(time, died) ~ arm + age", weights=weights)


def test_a_cox_model_with_an_offset_gives_no_predictions(tmp_path):
    script = 'refused(predict(fit, d, reference = "zero"), "centres an offset")'
    in_r(tmp_path, script, formula="Surv(time, died) ~ arm + offset(log(bmi))")


def test_a_weibull_models_likelihood_is_survregs(tmp_path):
    script = "own <- survival::survreg(survival::Surv(time, died) ~ arm + age, d)" + LIKELIHOOD
    in_r(tmp_path, script, ("survival",), formula="Surv(time, died) ~ arm + age", family="flexible", baseline_df=1)


def test_an_ordinal_model_has_polrs_thresholds_and_default_prediction(tmp_path):
    script = f"""
    own <- MASS::polr(factor(grade) ~ arm + age, d, Hess = TRUE, control = list(reltol = 1e-14))
    {LIKELIHOOD}
    same(vcov(fit), vcov(own), 1e-3); same(rownames(vcov(fit)), rownames(vcov(own)))
    same(coef(summary(fit))[, 1:3], coef(summary(own)), 1e-3); same(deviance(fit), deviance(own))
    same(tidy(fit)$coef.type, broom::tidy(own)$coef.type)
    same(as.character(predict(fit, d)), as.character(predict(own, d)))
    """
    in_r(tmp_path, script, ("MASS", "broom"), patients(), formula="grade ~ arm + age", family="ordinal")


def test_a_weighted_ordinal_model_has_no_count_of_observations(tmp_path):
    script = """
    same(AIC(fit), AIC(MASS::polr(factor(grade) ~ age, d, trials)))
    refused(nobs(fit), "sum of the weights"); refused(BIC(fit), "sum of the weights")
    """
    in_r(tmp_path, script, ("MASS",), patients(), formula="grade ~ age", family="ordinal", weights="trials")


def test_predictions_have_the_sites_random_effects_as_in_lme4(tmp_path):
    table = visits().assign(score=lambda rows: rows.score + rows.week * (rows.site == "a") + 2 * (rows.site == "b"))
    script = f"""
    own <- lme4::lmer(score ~ week + (1 + week | site), d)
    {LIKELIHOOD}
    same(predict(fit, d), predict(own, d), 1e-4); same(sigma(fit), sigma(own), 1e-4)
    same(predict(fit, d["week"], re.form = NA), predict(own, d, re.form = ~0), 1e-4)
    refused(predict(fit, d["week"]), "give re.form = NA")
    refused(predict(fit, d, se.fit = TRUE), "Give re.form = NA")
    refused(predict(fit, d, re.form = ~ (1 | site)), "re.form is NULL")
    file.copy("out/model.json", "alone.json"); same(read_silofit("alone.json")$df, read.csv("out/coefficients.csv")$df)
    """
    in_r(tmp_path, script, ("lme4",), table, formula="score ~ week + (1 + week | site)")


def test_predictions_without_the_patients_random_effects_must_be_asked_for(tmp_path):
    script = f"""
    own <- lme4::glmer(fits ~ week + (1 | patient), d, poisson, lme4::glmerControl(tolPwrss = 1e-12))
    {LIKELIHOOD}
    refused(predict(fit, d), "Give re.form = NA"); refused(deviance(fit), "no deviance")
    same(predict(fit, d, type = "response", re.form = NA), predict(own, d, type = "response", re.form = NA), 1e-3)
    """
    in_r(tmp_path, script, ("lme4",), visits(), formula="fits ~ week + (1 | patient)", family="poisson")


@pytest.mark.parametrize(
    "job", [{"formula": "relapsed ~ gappy", "family": "binomial"}, {"formula": "Surv(time, died) ~ gappy"}]
)
def test_an_imputed_model_does_not_pass_off_one_tables_fit_as_its_own(tmp_path, job):
    script = """
    refused(AIC(fit), "pools several fits"); refused(deviance(fit), "pools several fits")
    same(intersect(names(glance(fit)), c("logLik", "deviance", "auc", "concordance")), character())
    """
    in_r(tmp_path, script, table=patients(), missing="impute", imputations=2, **job)


def test_a_penalised_model_says_why_it_has_no_errors(tmp_path):
    script = """
    refused(vcov(fit), "a penalty biases"); refused(confint(fit), "a penalty biases")
    refused(predict(fit, d, se.fit = TRUE), "a penalty biases"); refused(logLik(fit), "no log-likelihood")
    same(tidy(fit)$estimate, coef(fit)); print(summary(fit))
    """
    in_r(tmp_path, script, formula="cost ~ age + arm", l2=0.1)


def test_a_quantile_has_no_likelihood_and_no_interval_for_a_new_row(tmp_path):
    script = """
    refused(logLik(fit), "no log-likelihood"); refused(sigma(fit), "no deviance")
    refused(predict(fit, d, interval = "prediction"), "needs least squares")
    """
    in_r(tmp_path, script, formula="cost ~ age + arm", loss="quantile")


def test_an_ordinal_model_with_site_effects_predicts_as_polr_does(tmp_path):
    script = """
    own <- MASS::polr(factor(grade) ~ site + age + arm, d, Hess = TRUE, control = list(reltol = 1e-14))
    same(predict(fit, d, type = "probs"), predict(own, d, type = "probs"), 1e-5)
    same(logLik(fit), logLik(own)); same(attr(logLik(fit), "df"), attr(logLik(own), "df"))
    between_sites <- function(model) summary(pairs(emmeans::emmeans(model, "site")))[c("estimate", "SE")]
    same(between_sites(fit), between_sites(own), 1e-3)
    """
    job = {"formula": "grade ~ age + arm", "family": "ordinal", "site_effects": True}
    in_r(tmp_path, script, ("MASS", "emmeans"), patients(), **job)


@pytest.mark.parametrize(
    ("job", "predicting"),
    [
        ({"formula": "grade ~ age + arm", "family": "ordinal"}, 'type = "probs"'),
        ({"formula": "Surv(time, died) ~ age + arm", "family": "flexible"}, 'type = "survival", times = 365'),
    ],
)
@pytest.mark.parametrize("site", ["b", None])
def test_a_penalised_model_with_a_baseline_predicts_as_in_python(tmp_path, job, predicting, site):
    script = f"""
    print(fit); print(summary(fit)); tidy(fit); glance(fit)
    refused(logLik(fit), "no penalty"); refused(vcov(fit), "a penalty biases")
    rows <- transform(d[1:5, ], site = {f"'{site}'" if site else "NULL"})
    write.csv(predict(fit, rows, {predicting}), "predicted.csv", row.names = FALSE)
    """
    model = in_r(tmp_path, script, (), patients(), l2=0.01, site_effects=True, **job)
    rows = patients()[:5]
    wanted = model.predict_proba(rows, site) if model.thresholds else model.predict(rows, site, at=365)[:, None]
    np.testing.assert_allclose(pd.read_csv(tmp_path / "predicted.csv"), wanted, rtol=1e-9)
