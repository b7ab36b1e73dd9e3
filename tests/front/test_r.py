"""silofit.R, in R itself. Each script ends with an error if a comparison fails."""

import sys

import pytest

from support.followed import cohort, treated_by_choice
from support.r import NEEDS_R, in_r
from support.tables import write_sites

pytestmark = NEEDS_R

SPLINED = "relapsed ~ ns(age, knots = c(55, 65), Boundary.knots = c(40, 80)) + stage * arm + log(bmi) + I(bmi > 30)"


def test_a_model_with_a_spline_a_factor_and_an_interaction_is_glms(tmp_path):
    script = f"""
    library(splines); own <- glm({SPLINED}, binomial, d, control = tight)
    stopifnot(identical(names(coef(fit)), names(coef(own))), nobs(fit) == nobs(own))
    same(coef(fit), coef(own)); same(vcov(fit), vcov(own))
    same(confint(fit, level = 0.9), confint.default(own, level = 0.9))
    new <- transform(d, age = age * 1.3 - 15); new$bmi[1] <- NA
    same(predict(fit, new), predict(own, new))
    same(predict(fit, new, type = "response", se.fit = TRUE), predict(own, new, type = "response", se.fit = TRUE))
    same(predict(fit, transform(new, stage = tolower(stage))), predict(own, new))
    stopifnot(grepl("new level IV", tryCatch(predict(fit, transform(d, stage = "IV")), error = conditionMessage)))
    same(coef(summary(fit)), coef(summary(own))); print(summary(fit)); print(fit)
    same(tidy(fit)$p.value, coef(summary(own))[, 4]); same(c(glance(fit)$AIC, AIC(fit)), rep(AIC(own), 2))
    """
    in_r(tmp_path, script, formula=SPLINED.replace("(bmi > 30)", "(bmi>30)"), family="binomial")


@pytest.mark.parametrize(
    ("family", "formula"),
    [("binomial", "relapsed ~ age + stage * arm"), ("gaussian", "cost ~ poly(age, 2) + stage * arm")],
)
def test_coeftest_emmeans_and_broom(tmp_path, family, formula):
    script = f"""
    own <- {"lm(" + formula + ", d)" if family == "gaussian" else "glm(" + formula + ", binomial, d, control = tight)"}
    same(lmtest::coeftest(fit)[, ], lmtest::coeftest(own)[, ])
    library(emmeans); library(broom)
    same(as.data.frame(tidy(fit)), as.data.frame(tidy(own))); same(broom::glance(fit)$nobs, nobs(own))
    means <- function(model, ...) emmeans(model, ~ arm | stage, type = "response", ...)
    same(as.data.frame(means(fit))[3:7], as.data.frame(means(own))[3:7])
    at_70 <- function(model) as.data.frame(pairs(means(model, at = list(age = 70))))[3:5]
    same(at_70(fit), at_70(own))
    """
    in_r(tmp_path, script, ("lmtest", "emmeans", "broom"), formula=formula, family=family)


def test_site_effects_an_offset_an_aliased_term_and_expressions(tmp_path):
    formula = "stays ~ cut(age, c(0, 55, 65, 120)) + factor(died) + bmi + I(2 * bmi) + offset(log(time))"
    script = f"""
    own <- glm(update({formula}, ~ 0 + site + .), poisson, d, control = glm.control(1e-10))
    same(names(coef(fit)), names(coef(own)))
    same(coef(fit), coef(own)); same(predict(fit, d, type = "response"), fitted(own))
    stopifnot(identical(read.csv("out/vcov.csv")$term, read.csv("out/coefficients.csv")$term))
    same(sqrt(read.csv("out/vcov.csv")[1, 2]), read.csv("out/coefficients.csv")$std.error[1])
    """
    in_r(tmp_path, script, formula=formula, family="poisson", site_effects=True)


def test_cox_and_ordinal_models(tmp_path):
    script = """
    library(survival); own <- coxph(Surv(time, died) ~ arm + age + strata(site), d)
    same(coef(fit), coef(own)); same(vcov(fit), vcov(own))
    same(predict(fit, d, reference = "zero"), predict(own, d, reference = "zero"))
    """
    in_r(tmp_path, script, ("survival",), formula="Surv(time, died) ~ arm + age")
    script = 'same(predict(fit, d, "probs"), predict(MASS::polr(factor(grade) ~ arm + age, d), d, "probs"), 1e-4)'
    in_r(tmp_path, script, ("MASS",), cohort(), formula="grade ~ arm + age", family="ordinal", overwrite=True)


def test_a_flexible_models_survival_is_pythons(tmp_path):
    script = 'writeLines(format(predict(fit, d, "survival", times = 365), digits = 15), "survival.txt")'
    model = in_r(tmp_path, script, formula="Surv(time, died) ~ arm + age", family="flexible")
    found = list(map(float, (tmp_path / "survival.txt").read_text().split()))
    assert found == pytest.approx(model.predict(treated_by_choice(), at=365))


def test_models_of_competing_causes_predict_ratios_and_refuse_a_survival(tmp_path):
    table = treated_by_choice()
    table["cause"] = table.died.map({0: "censored", 1: "relapse"}).mask(table.index % 5 == 0, "death")
    job = {"formula": "Surv(time, cause) ~ arm + age", "event": "relapse"}
    script = 'same(predict(fit, d, "risk", reference = "zero"), exp(predict(fit, d, "lp", reference = "zero")))'
    in_r(tmp_path, script, (), table, **job, family="fine-gray")
    script = 'stopifnot(grepl("compete", tryCatch(predict(fit, d, "survival", times = 9), error = conditionMessage)))'
    in_r(tmp_path, script, (), table, **job, family="flexible", competing="death", overwrite=True)


def test_a_study_runs_from_r_and_no_name_is_run_as_code(tmp_path):
    odd = "stop('x'); a"
    table = treated_by_choice().rename(columns={"age": odd})
    write_sites(tmp_path / "my data", {name: rows.drop(columns="site") for name, rows in table.groupby("site")})
    (tmp_path / "study.toml").write_text(
        '[[analysis]]\nname = "table1"\ndescribe = ["cost"]\n'
        f'[[analysis]]\nname = "fit"\nformula = "cost ~ arm + `{odd}`"\nexposure = "arm"\n'
    )
    script = """
    results <- run_silofit("study.toml", Sys.glob("my data/*.csv"), "my results", options = c("--runtime", "inline"))
    d <- read.csv("d.csv", check.names = FALSE); own <- lm(cost ~ arm + `stop('x'); a`, d)
    stopifnot(identical(names(coef(results$fit)), names(coef(own))), is.data.frame(results$table1))
    same(predict(results$fit, d), fitted(own)); same(results$fit$effects$estimate[3], coef(own)[2])
    """
    in_r(tmp_path, script, table=table, formula="cost ~ arm")


@pytest.mark.skipif(sys.platform != "linux", reason="R sets LD_LIBRARY_PATH on Linux")
@pytest.mark.parametrize("own", ["", "/opt/my python/lib:/opt/lib"])
def test_the_command_gets_the_users_library_path_and_not_rs(tmp_path, monkeypatch, own):
    monkeypatch.setenv("LD_LIBRARY_PATH", own)
    (tmp_path / "command").write_text('#!/bin/sh\nprintf %s "$LD_LIBRARY_PATH" > path.txt\n')
    (tmp_path / "command").chmod(0o755)
    in_r(tmp_path, 'run_silofit("study.toml", "d.csv", "out", command = "./command")', formula="cost ~ arm")
    assert (tmp_path / "path.txt").read_text() == own


def test_emmeans_holds_a_function_of_a_number_where_r_does(tmp_path):
    script = """
    own <- lm(cost ~ arm + log(bmi), d)
    refused(emmeans::emmeans(fit, ~ arm), "Give at = list(bmi = ...)")
    means <- emmeans::emmeans(fit, ~ arm, at = list(bmi = mean(d$bmi)))
    same(summary(means)$emmean, summary(emmeans::emmeans(own, ~ arm))$emmean)
    """
    in_r(tmp_path, script, ("emmeans",), formula="cost ~ arm + log(bmi)")
