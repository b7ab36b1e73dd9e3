"""Standardised effects, subgroups and propensity weights equal R's on the pooled rows, masked and guarded.

In R, d is treated_by_choice(), and each glm has control = glm.control(1e-14, 100).
"""

import numpy as np
import pandas as pd
import pytest

import silofit
from silofit.study_files import read_study
from silofit_common.statistics.exposure import ByTreatment
from silofit_common.statistics.fitting import Gram
from silofit_common.statistics.request import Fault
from support.followed import fit_guarded, guarded, run_guarded, treated_by_choice
from support.wiring import Killed, dying_after

# standardise <- function(m) {
#   X <- lapply(c("control", "new"), \(a) model.matrix(terms(m), transform(d, arm = factor(a, c("control", "new")))))
#   mu <- sapply(X, \(x) mean(family(m)$linkinv(x %*% coef(m))))
#   G <- t(sapply(X, \(x) colMeans(x * c(family(m)$mu.eta(x %*% coef(m))))))
#   G <- rbind(G, G[2, ] - G[1, ], mu[2] / mu[1] * (G[2, ] / mu[2] - G[1, ] / mu[1]))
#   c(mu, diff(mu), mu[2] / mu[1], sqrt(diag(G %*% vcov(m) %*% t(G))))
# }
STANDARDISED = [
    (
        "relapsed ~ arm * age + stage",
        {"family": "binomial"},
        [
            0.5575861311,
            0.3997957707,
            -0.1577903603,
            0.7170116839,
            0.01974295824,
            0.02003304615,
            0.02827123479,
            0.04420617362,
        ],
    ),
    (
        "cost ~ arm * stage + ns(age, knots = 60, Boundary.knots = c(40, 80))",
        {},
        [104.8745467, 93.01142825, -11.86311845, 0.8868827678, 0.6109811802, 0.6308044608, 0.8849601432, 0.00798983514],
    ),
    (
        "stays ~ arm + age",
        {"family": "poisson", "site_effects": True},
        [
            1.164639579,
            0.8208170921,
            -0.3438224869,
            0.704782069,
            0.04465250958,
            0.0373233682,
            0.05863681628,
            0.04223606458,
        ],
    ),
]


@pytest.mark.parametrize(("formula", "job", "expected"), STANDARDISED)
def test_standardised_effects_and_their_errors(formula, job, expected):
    model = fit_guarded(treated_by_choice(), formula, exposure="arm", **job)
    table = silofit.Model(model).tables()["effects"]
    assert model.secure and list(table.contrast) == ["control", "new", "difference", "ratio"]
    assert [*table.estimate, *table["std.error"]] == pytest.approx(expected, rel=1e-6)


def test_a_flexible_models_risks_are_the_mean_of_its_predictions():
    table = treated_by_choice()
    model = fit_guarded(table, "Surv(time, died) ~ arm + age", family="flexible", exposure="arm", at=365)
    for level, risk in model.effects.means.items():
        assert risk == pytest.approx(1 - silofit.Model(model).predict(table.assign(arm=level), at=365).mean())

    def difference(values):
        moved = model.with_centred_values(values)
        moved.coefficients = dict(zip(model.coefficients, values[-2:], strict=True))
        moved.covariance = model.covariance
        survival = [silofit.Model(moved).predict(table.assign(arm=each), at=365).mean() for each in ("control", "new")]
        return survival[0] - survival[1]

    values = model.centred_values
    gradient = np.array([difference(values + h) - difference(values - h) for h in 1e-6 * np.eye(len(values))]) / 2e-6
    error = np.sqrt(gradient @ model.centred_covariance @ gradient)
    assert model.effects.contrasts()["difference", "new"].error == pytest.approx(error, rel=1e-6)


def test_subgroups():
    model = fit_guarded(
        treated_by_choice(), "relapsed ~ arm + age", family="binomial", exposure="arm", subgroups=["sex", "I(age > 65)"]
    )
    table = silofit.Model(model).tables()["subgroups"]
    assert list(table.level) == ["f", "m", "FALSE", "TRUE"] and table.n.sum() == 2 * model.rows
    # glm(relapsed ~ sex / arm + age, binomial, d), and the p of sex:arm in glm(relapsed ~ sex * arm + age, ...)
    expected = [-0.7772730393, -0.4176967242, 0.171968885, 0.1694652147, 0.1317002037]
    assert [*table.estimate[:2], *table["std.error"][:2], table["p.interaction"][0]] == pytest.approx(
        expected, rel=1e-6
    )


WEIGHTED = """
[[analysis]]
name = "treatment"
formula = "arm ~ age + stage"
family = "binomial"
"""
ON_THE_WEIGHTS = {
    "odds": 'formula = "relapsed ~ arm"\nfamily = "binomial"',
    "mean": 'formula = "cost ~ arm"',
    "hazard": 'formula = "Surv(time, died) ~ arm"',
    "table": 'describe = ["age"]\nby = "arm"',
    "curves": 'curves = "Surv(time, died) ~ arm"\ntimes = [200]',
}


def weighted_study(folder, estimand="ate", source=WEIGHTED):
    tables = (
        f'[[analysis]]\nname = "{name}"\n{keys}\npropensity = "treatment"\nestimand = "{estimand}"\n'
        + 'treated = "new"\n' * (estimand == "att")
        for name, keys in ON_THE_WEIGHTS.items()
    )
    (folder / "study.toml").write_text(source + "".join(tables))
    return read_study(folder / "study.toml")


# e <- fitted(glm(I(arm == "new") ~ age + stage, binomial, d)), and w is made from it as each estimand asks.
# The coefficient and its error: of glm(relapsed ~ arm, quasibinomial, weights = w) and lm(cost ~ arm, weights = w)
# with vcovHC(type = "HC1"), and of coxph(Surv(time, died) ~ arm + strata(site), weights = w, robust = TRUE).
# Then age's weighted difference over its pooled sd; and of the treated, sum(w)^2 / sum(w^2), weighted.mean(age, w),
# and survfit(Surv(time, died) ~ 1, weights = w) at 200.
IN_R = {
    "ate": [
        -0.6346454907,
        0.1200820545,
        -11.76219041,
        1.07422774,
        -0.0213866787,
        0.07661547496,
        0.0005842447131,
        545.8095147,
        59.82036104,
        0.638698049,
    ],
    "att": [
        -0.6140440261,
        0.1237788227,
        -11.63234691,
        1.096867089,
        -0.02325937632,
        0.07574282511,
        -0.01424548356,
        577,
        61.55285962,
        0.6083861378,
    ],
    "overlap": [
        -0.6405947231,
        0.1198894658,
        -11.86118187,
        1.049520874,
        -0.01992791944,
        0.07597416345,
        -1.447174144e-15,
        549.0046451,
        59.89505058,
        0.6390687262,
    ],
}


@pytest.mark.parametrize("estimand", IN_R)
def test_weighted_fits_tables_and_curves(estimand, tmp_path):
    results = run_guarded(guarded(treated_by_choice()), weighted_study(tmp_path, estimand), tmp_path / "out")
    fits = [results[name] for name in ("odds", "mean", "hazard")]
    found = [figure for fit in fits for figure in (fit.coefficients["arm=new"], fit.standard_errors["arm=new"])]
    balance = pd.read_csv(tmp_path / "out" / "odds" / "balance.csv", index_col="term")
    described = {line[:4]: line.value for line in results["table"].lines}
    found += [balance.smd_after["age"], results["mean"].balance.effective_rows[1], described["new", "age", "", "mean"]]
    *expected, survival = IN_R[estimand]
    assert found == pytest.approx(expected, rel=1e-6, abs=1e-8)
    assert results["curves"].curves[1].at(200).estimate == pytest.approx(survival, abs=0.005)
    figures = results["odds"].glm
    assert (figures.events, figures.aic, figures.auc) == (treated_by_choice().relapsed.sum(), None, None)


def test_an_approval_binds_the_model_that_the_weights_come_from(tmp_path):
    wiring = guarded(treated_by_choice())
    approved = weighted_study(tmp_path)
    wiring.approve_only(approved)
    assert set(run_guarded(wiring, approved, tmp_path / "approved")) == {"treatment", *ON_THE_WEIGHTS}
    other = weighted_study(tmp_path, source=WEIGHTED.replace("age + stage", "age + stage + bmi"))
    with pytest.raises(silofit.InputError, match="approv"):
        run_guarded(wiring, other, tmp_path / "other")


def test_a_weighted_study_resumes_to_the_same_results(tmp_path):
    study = weighted_study(tmp_path)
    run_guarded(whole := guarded(treated_by_choice()), study, tmp_path / "whole")
    dying = guarded(treated_by_choice())
    dying.meddle = dying_after(len(whole.log) * 2 // 3)
    with pytest.raises(Killed):
        run_guarded(dying, study, tmp_path / "out")
    run_guarded(guarded(treated_by_choice()), study, tmp_path / "out", resume=True)
    assert (tmp_path / "out" / "tables.tex").read_text() == (tmp_path / "whole" / "tables.tex").read_text()


def test_the_rows_of_a_balance_table_serve_no_other_sum(tmp_path):
    (tmp_path / "study.toml").write_text(
        f'{WEIGHTED}[[analysis]]\nname = "m"\n{ON_THE_WEIGHTS["mean"]}\npropensity = "treatment"'
    )
    run_guarded(wiring := guarded(treated_by_choice()), read_study(tmp_path / "study.toml"), tmp_path / "out")
    asked = next(each.asked for each in wiring.log if each.route == ByTreatment.route)
    gram = Gram(plan=ByTreatment.unpack(asked["request"]).plan)
    answer = wiring.gates["a"].answer(Gram, {"protocol": asked["protocol"], "request": gram.pack()})
    assert "serve nothing else" in Fault.unpack(answer["fault"]).text


def test_weights_that_rest_on_one_person_are_refused(tmp_path):
    table = treated_by_choice().copy()
    table["arm"] = np.where(np.random.default_rng(0).logistic(2 * (table.age - 60) / 10) > 0, "new", "control")
    table.loc[0, ["age", "arm"]] = 20, "new"
    with pytest.raises(silofit.InputError, match="weights"):
        run_guarded(guarded(table), weighted_study(tmp_path), tmp_path / "out")


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ({"formula": "cost ~ arm + age", "exposure": "age"}, "must be a category"),
        ({"formula": "cost ~ arm", "exposure": "arn"}, "Did you mean 'arm'"),
        ({"formula": "Surv(time, died) ~ arm", "exposure": "arm"}, "--family flexible"),
        ({"formula": "cost ~ arm", "subgroups": ["sex"]}, "subgroups"),
        ({"formula": "cost ~ arm", "propensity": "treatment"}, "earlier"),
        ({"formula": "cost ~ arm", "exposure": "arm", "strategy": "fedavg"}, "exposure"),
    ],
)
def test_what_cannot_work_is_refused_by_name(job, words):
    with pytest.raises(silofit.InputError, match=words):
        silofit.fit(treated_by_choice(), site_column="site", **job)
