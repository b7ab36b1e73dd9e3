"""Formulas give what R 4 gives on the pooled rows."""

import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import silofit
from silofit_client.gate.policy import Policy
from support.clinic import clinics, estimates, fit_clinics, pooled_clinics
from support.views import split_by_columns
from support.wiring import Killed, Wiring, dying_after

UNRESTRICTED = Policy.unrestricted()
# m = lm(FORMULA, d); c(df.residual(m), deviance(m), head(fitted(m), 3))
# fmt: off
FITS = [
    ('cost ~ age',
     [798, 105023.382433, 25.5983374845, 22.9824159594, 19.0415471684]),
    ('cost ~ 1',
     [799, 116845.12519, 25.68169875, 25.68169875, 25.68169875]),
    ('log(cost) ~ age * sex + factor(ward) + I(bmi^2) + offset(log(years))',
     [793, 341.281077628, 2.72936072749, 3.59718676359, 2.88016685806]),
    ('cost ~ age + bmi + age:bmi',
     [796, 104817.840702, 25.8981942642, 22.7348683372, 20.2958522312]),
    ('cost ~ sex * ward',
     [794, 110793.947882, 25.5344055944, 23.7555, 21.3279354839]),
    ('cost ~ sex:ward',
     [794, 110793.947882, 25.5344055944, 23.7555, 21.3279354839]),
    ('cost ~ 0 + ward',
     [797, 114422.173724, 27.8480145455, 25.46, 23.594844358]),
    ('cost ~ ward + age - 1',
     [796, 102418.386853, 27.9466133311, 22.4600784126, 16.9875393558]),
    ('cost ~ 0 + age + sex:ward',
     [793, 99620.9914353, 26.1507021517, 21.0467176324, 14.9337837945]),
    ('cost ~ age:ward',
     [796, 102593.445342, 27.831674657, 22.5800841146, 17.8299918938]),
    ('cost ~ ward / age',
     [794, 102405.08508, 27.9436246966, 22.4866445293, 16.641789006]),
    ('cost ~ sex + ward %in% sex',
     [794, 110793.947882, 25.5344055944, 23.7555, 21.3279354839]),
    ('cost ~ (age + sex + ward)^2',
     [790, 97899.162905, 26.3372625404, 19.9772810277, 11.5502249623]),
    ('cost ~ sex * ward * age',
     [788, 97642.4116722, 26.4550486009, 20.3470906839, 12.1530482562]),
    ('cost ~ sex * ward * age - sex:ward:age - sex',
     [790, 97899.162905, 26.3372625404, 19.9772810277, 11.5502249623]),
    ('cost ~ factor(educ)',
     [796, 116837.814764, 25.6011021505, 25.5776119403, 25.8099227273]),
    ('cost ~ C(educ) * sex',
     # lm(cost ~ factor(educ) * sex, d)
     [792, 113257.446109, 23.3610824742, 23.1572803738, 23.6012843137]),
    ('cost ~ educ + factor(educ)',
     [796, 116837.814764, 25.6011021505, 25.5776119403, 25.8099227273]),
    ('cost ~ unit',
     [797, 116259.46229, 25.6755210084, 25.6755210084, 25.6755210084]),
    ('cost ~ unit * sex + age',
     [793, 102017.948964, 23.8877431308, 21.3896693795, 17.6263374944]),
    ('cost ~ ward * plan',
     [795, 114400.522587, 27.8480145455, 25.1518455285, 23.6107244094]),
    ('cost ~ plan * ward * sex',
     [790, 110653.14925, 25.5344055944, 23.1812711864, 21.8680175439]),
    ('cost ~ relevel(ward, ref="west") * sex',
     [794, 110793.947882, 25.5344055944, 23.7555, 21.3279354839]),
    ('cost ~ relevel(factor(educ), "3") + age',
     [795, 105004.388181, 25.6901846645, 22.9608646257, 19.1885243977]),
    ('cost ~ factor(educ, levels=c(4, 3, 2, 1))',
     [796, 116837.814764, 25.6011021505, 25.5776119403, 25.8099227273]),
    ('sqrt(cost) ~ log1p(visits) + exp(-years) + abs(age - 50)',
     [796, 933.240603032, 4.50846128808, 4.72195007202, 5.02842693407]),
    ('cost ~ log(age, 2) + log10(bmi) + I(1 / years)',
     [796, 107737.113162, 25.8787013528, 24.5183287177, 20.6530502454]),
    ('I(cost / years) ~ I(age * bmi) + I((age - 50)^2)',
     [797, 95662.8759334, 12.6959797685, 13.0465291033, 13.9723359946]),
    ('scale(cost) ~ scale(age) * scale(log(bmi))',
     [796, 716.714911836, 0.0206603249087, -0.247435482285, -0.436052158461]),
    ('cost ~ 0 + scale(age, center=FALSE)',
     [799, 106918.098777, 25.24806537, 21.6074267305, 16.1228282606]),
    ('cost ~ poly(age, 3)',
     [796, 96928.1609506, 23.4360342342, 22.1782919045, 23.1996161726]),
    ('cost ~ poly(age, 2) * sex',
     [794, 92366.1124662, 21.6921015604, 18.9248409662, 18.7386206882]),
    ('cost ~ poly(log(bmi), degree=2, raw=TRUE)',
     [797, 116739.931226, 26.1307657301, 25.4857631621, 26.1679431512]),
    ('cost ~ bs(age, df=5)',
     [794, 96802.6667919, 23.7350149256, 22.1916983794, 22.6993178593]),
    ('cost ~ bs(age)',
     [796, 96928.1609506, 23.4360342342, 22.1782919045, 23.1996161726]),
    ('cost ~ bs(age, knots=c(45, 60), degree=2) + sex',
     [794, 94450.5523313, 22.0797145648, 20.612451901, 21.0848940593]),
    ('cost ~ bs(age, df=3, degree=1) * ward',
     [788, 94552.2933176, 24.8227086976, 22.4691231024, 22.2130736589]),
    ('cost ~ ns(age, knots=c(45, 60), Boundary.knots=c(30, 80))',
     [796, 97247.7303077, 23.236660061, 22.3159281324, 23.4072015581]),
    ('cost ~ ns(age, 3)',
     # lm(cost ~ ns(age, knots=quantile(age, 1:2/3), Boundary.knots=quantile(age, c(.01, .99))), d)
     [796, 97252.1969818, 23.237578389, 22.3203597707, 23.3503132375]),
    ('cost ~ ns(age, df=4) * sex',
     # lm(cost ~ ns(age, knots=quantile(age, 1:3/4), Boundary.knots=quantile(age, c(.01, .99))) * sex, d)
     [790, 92138.8571715, 21.7517831582, 19.5317865189, 19.311990086]),
    ('cost ~ ns(bmi, 2):ward',
     # lm(cost ~ ns(bmi, knots=quantile(bmi, 1:1/2), Boundary.knots=quantile(bmi, c(.01, .99))):ward, d)
     [793, 114426.390585, 27.1807914588, 25.1824731112, 25.6786080008]),
    ('cost ~ cut(age, c(0, 45, 60, Inf)) * sex',
     [794, 102821.678963, 21.5350224215, 21.5350224215, 20.1157471264]),
    ('cost ~ cut(educ, c(1, 2, 4), c("low", "high"), include.lowest=TRUE)',
     [798, 116838.669864, 25.5889018088, 25.5889018088, 25.768653753]),
    ('cost ~ cut(age, breaks=c(40, 50, 70), right=FALSE)',
     [650, 74869.715423, 25.6382098214, 22.396254902, 22.396254902]),
    ('cost ~ ifelse(age > 55, age - 55, 0) + age',
     [797, 98343.9120031, 22.4772268959, 22.7436763501, 23.1450807227]),
    ('cost ~ ifelse(ward == "west" | bmi > 28, "yes", "no") * sex',
     [796, 112391.61862, 24.4310182648, 24.4310182648, 22.6980380435]),
    ('cost ~ I(age >= 50 & sex != "f") + I(educ %in% c(1, 2))',
     [797, 113226.630747, 24.1586574992, 24.1586574992, 24.3176883164]),
    ('cost ~ pmin(age, 60) + pmax(bmi, 25) + floor(years)',
     [796, 110113.717786, 25.4030593467, 25.5017578878, 20.9976282366]),
    ('cost ~ log(visits) + `age`',
     # lm(cost ~ log(visits) + age, subset(d, visits > 0))
     [727, 95229.7707085, 23.8106473572, 23.6310285359, 17.7568481515]),
    ('cost ~ . - home - died',
     # lm(cost ~ . - home - died - site, d)
     [787, 96786.3993634, 24.6830034476, 20.9400195911, 14.6736063879]),
    ('cost ~ -1 + bmi + 1',
     [798, 116742.121321, 26.1055671985, 25.5113486856, 26.1349663153]),
]
# coef(summary(lm(FORMULA, d)))[, 1:2]
TABLES = [
    ('cost ~ ns(age, knots=c(45, 60), Boundary.knots=c(30, 80)) + sex',
     [22.5914709369, 0.734135627069, 10.5481693034, 21.7965440164, 3.38598910092],
     [1.43531195526, 1.65964192275, 3.18638218461, 1.85361937005, 0.775308651101]),
    ('cost ~ bs(age, knots=50, Boundary.knots=c(10, 100))',
     [37.1239608061, -14.8435802862, -18.9750643535, -1.07389778176, 64.1240045938],
     [9.56465628689, 12.933451743, 8.25813428364, 13.4061616572, 16.9928234655]),
    ('cost ~ poly(age, 3) + scale(bmi)',
     [25.68169875, 108.567892525, 88.459761568, 15.9153181903, -0.180910638158],
     [0.390335410661, 11.0457622761, 11.0431456963, 11.0430023707, 0.390963413208]),
    ('cost ~ plan * ward',
     [23.5793307692, 0.0313936402181, 2.14206923077, 4.26868377622, -0.600948111763],
     [1.05210422272, 1.49666107898, 1.44890899801, 1.27679134006, 2.09817237246]),
]
# fmt: on


@pytest.mark.parametrize(("formula", "wanted"), FITS, ids=[each[0] for each in FITS])
def test_a_formula_gives_rs_fitted_values_and_degrees_of_freedom(formula, wanted, tmp_path):
    fit_clinics(formula, policy=UNRESTRICTED, out=tmp_path)
    model = silofit.load(tmp_path)
    with warnings.catch_warnings(action="ignore"):
        fitted = model.predict(pooled_clinics())
    assert model.df_resid == wanted[0]
    found = [model.inference.sigma**2 * model.df_resid, *fitted[~np.isnan(fitted)][:3]]
    np.testing.assert_allclose(found, wanted[1:], rtol=1e-8)


@pytest.mark.parametrize(("formula", "values", "errors"), TABLES, ids=[each[0] for each in TABLES])
def test_coefficients_and_errors_are_rs(formula, values, errors):
    np.testing.assert_allclose(estimates(fit_clinics(formula, policy=UNRESTRICTED)), [values, errors], rtol=1e-8)


def test_terms_are_named_as_typed_and_each_of_several_columns_gets_a_joint_test():
    model = fit_clinics("log(cost) ~ log(AGE) + factor(educ) + bmi:sex + ns(years, 2) + ward")
    assert list(model.coefficients)[:6] == ["log(AGE)", "educ=2", "educ=3", "educ=4", "ns(years, 2)1", "ns(years, 2)2"]
    assert list(model.tests) == ["educ", "ns(years, 2)", "ward", "bmi:sex"] and model.format == 4
    plain = fit_clinics("log(cost) ~ age + ward")
    row = sm.stats.anova_lm(smf.ols("np.log(cost) ~ age + ward", pooled_clinics()).fit(), typ=2).loc["ward"]
    assert dict(plain.tests["ward"]) == {
        "statistic": pytest.approx(row.F),
        "df": [2, 796],
        "p": pytest.approx(row["PR(>F)"]),
    }


def test_an_empty_cell_and_a_misspelt_level_are_named():
    assert "Term 'ward=west:plan=full' is left out: no row is in that cell." in fit_clinics("cost ~ ward * plan").notes
    assert 'ward == "wset" holds in no row' in " ".join(fit_clinics("cost ~ age", where='ward != "wset"').notes)


@pytest.mark.parametrize("job", [{}, {"strategy": "fedsvrg", "rounds": 40}, {"strategy": "fedavg", "secure": "off"}])
def test_a_filter_recodes_and_weights_give_the_weighted_fit_of_those_rows(job):
    where, table = 'age > 40 & educ != 4 | !(sex %in% c("f"))', pooled_clinics()
    model = fit_clinics("cost ~ age + ward + offset(years)", where=where, weights="w", recode="ward:north=east", **job)
    kept = table[(table.age > 40) & (table.educ != 4) | (table.sex != "f")].replace("north", "east")
    oracle = smf.wls("I(cost - years) ~ age + ward", kept, weights=kept.w).fit()
    np.testing.assert_allclose(
        estimates(model)[0][1:], oracle.params.iloc[[2, 1]], rtol=0.01 if "secure" in job else 1e-8
    )
    if not job:
        found = [model.inference.r2, model.inference.overall.f, model.inference.sigma**2]
        np.testing.assert_allclose(found, [oracle.rsquared, oracle.fvalue, oracle.scale], rtol=1e-9)


def test_the_flow_table_accounts_for_every_row_and_suppresses_small_counts(tmp_path):
    table = pooled_clinics().copy()
    table.loc[table.index[table.site == "a"][:20], "bmi"] = np.nan
    table.loc[table.index[(table.site == "b") & (table.age > 40)][:2], "bmi"] = np.nan
    model = fit_clinics("cost ~ log(visits) + bmi", table, where="age > 40", out=tmp_path)
    flow, own = pd.read_csv(tmp_path / "flow.csv", index_col=0, dtype=str), table[table.site == "a"]
    kept = own[own.age > 40]
    used = (kept.bmi.notna() & (kept.visits > 0)).sum()
    wanted = [len(own), len(own) - len(kept), kept.bmi.isna().sum(), (kept.visits == 0).sum(), len(kept) - used, used]
    assert list(flow) == ["read", "excluded", "missing bmi", "undefined log(visits)", "dropped", "used"]
    assert flow.loc["a", "used"] == str(used) and flow.loc["a", "missing bmi"] == "suppressed"  # it hides b's two
    assert set(flow.loc[["b", "c"], "missing bmi"]) == {"<3"} and model.sites["b"].missing == {}
    totals = flow.loc["(all)", ["read", "excluded", "missing bmi"]].tolist()
    assert totals == list(map(str, [800, (table.age <= 40).sum(), table[table.age > 40].bmi.isna().sum()]))
    fit_clinics("cost ~ log(visits) + bmi", table, Policy.unrestricted(), where="age > 40", out=tmp_path / "open")
    assert pd.read_csv(tmp_path / "open" / "flow.csv", index_col=0).loc["a"].tolist() == wanted


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ({"formula": "cost ~ agee"}, "Did you mean 'age'"),
        ({"formula": "cost ~ age - wrad"}, "Did you mean 'ward'"),
        ({"formula": "cots ~ age"}, "Did you mean 'cost'"),
        ({"formula": "cost ~ age", "where": "bim > 3"}, "Did you mean 'bmi'"),
        ({"formula": "cost ~ log(ward)"}, "holds text where a number is expected"),
        ({"formula": "cost ~ ns(ward, 3)"}, "'ward' is a category"),
        ({"formula": "cost ~ poly(died, 2)"}, "Lower the degree"),
        ({"formula": "cost ~ age", "weights": "ward"}, "must be a number"),
        ({"formula": "cost ~ factor(home) * factor(educ) * ward * sex"}, "2,000"),
        ({"formula": "sex ~ age"}, "--family binomial"),
        ({"formula": "cost ~ age", "family": "binomial"}, "outside 0 to 1"),
        ({"formula": "visits ~ age", "family": "gamma"}, "not positive"),
        ({"formula": "ward ~ age", "family": "binomial"}, "more than two levels"),
    ],
)
def test_a_job_that_does_not_fit_the_columns_is_refused_with_the_cause(job, words):
    with pytest.raises(silofit.InputError, match=words):
        fit_clinics(**job, policy=UNRESTRICTED)


def test_a_run_by_rounds_resumes_with_its_knots(tmp_path):
    job = {"target": None, "formula": "died ~ ns(age, 3) * sex", "family": "binomial", "rounds": 8, "secure": "on"}
    whole = Wiring(clinics()).fit(**job)
    with pytest.raises(Killed):
        Wiring(clinics(), meddle=dying_after(4 * (whole.exchanges - 8))).fit(out=tmp_path, **job)
    wiring = Wiring(clinics())
    assert wiring.fit(out=tmp_path, resume=True, **job).coefficients == whole.coefficients
    assert "Resuming" in wiring.heard


def test_a_vertical_run_takes_a_formula_a_filter_held_out_rows_and_ids_of_other_names():
    owners = {"bank": ["cost", "age", "sex"], "shop": ["bmi", "ward", "years"]}
    parties, joined = split_by_columns(pooled_clinics(), owners)
    parties["shop"] = parties["shop"].rename(columns={"id": "client"})
    job = {"mode": "vertical", "id_column": "id", "party_id": "shop=client", "where": "age > 35 & years < 3.5"}
    formula, kept = "log(cost) ~ poly(age, 2) * sex + log(bmi) + ward", joined[(joined.age > 35) & (joined.years < 3.5)]
    model = silofit.fit(parties, formula=formula, **job)
    oracle = smf.ols("np.log(cost) ~ (age + I(age**2)) * sex + np.log(bmi) + ward", kept).fit()
    np.testing.assert_allclose(model.predict(kept), oracle.fittedvalues, rtol=1e-6)
    assert model.df_resid == oracle.df_resid
    with pytest.warns(UserWarning, match="cannot be scored"):
        assert np.isfinite(model.predict(list(parties.values()))).sum() == len(joined)
    tested = silofit.fit(parties, formula=formula, test_fraction=0.25, **job)
    squares = sum(each.rows * each.rmse**2 for each in (tested.metrics, tested.test_metrics))
    assert tested.test_metrics.rows == len(kept) // 4
    assert squares == pytest.approx(((tested.predict(kept) - np.log(kept.cost)) ** 2).sum(), rel=1e-6)
    with pytest.raises(silofit.InputError, match="age:bmi needs columns from bank and shop"):
        silofit.fit(parties, formula="cost ~ age * bmi", **job)
