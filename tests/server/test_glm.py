"""Families, quantiles and every kind of standard error, against R 4 on the pooled rows."""

import re

import numpy as np
import pytest
import statsmodels.formula.api as smf
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler

import silofit
from silofit.compare.baselines import coefficient_error
from silofit_client.gate.policy import Policy
from support.clinic import clinics, estimates, fit_clinics, pooled_clinics
from support.wiring import Wiring

UNRESTRICTED = Policy.unrestricted()
# fmt: off
# Each holds c(coef(m), sqrt(diag(v))), with the sandwich package.
LINEAR = [
    # m = lm(cost ~ age * sex + ward, d); v = vcov(m)
    ({},
     [-3.03053834193, 0.462195139185, 17.4043238682, 1.67197430924, 4.69006109791, -0.25518810962, 2.76884399893,
      0.0498771318974, 3.82394340303, 0.971237919367, 0.966196648487, 0.0697425110864]),
    # m = lm(cost ~ age * sex + ward, d); v = vcovHC(m, "HC1")
    ({'errors': 'hc1'},
     [-3.03053834193, 0.462195139185, 17.4043238682, 1.67197430924, 4.69006109791, -0.25518810962, 3.29556180042,
      0.0622969871496, 4.78566670168, 0.896320704032, 0.995916724697, 0.0903970983061]),
    # m = lm(cost ~ age * sex + ward, d); v = vcovHC(m, "HC3")
    ({'errors': 'hc3'},
     [-3.03053834193, 0.462195139185, 17.4043238682, 1.67197430924, 4.69006109791, -0.25518810962, 3.34484216312,
      0.0632339202727, 4.85879716703, 0.900661964925, 1.00179993063, 0.0917316517846]),
    # m = lm(cost ~ age * sex + ward, d); v = vcovCL(m, ~site, type="HC1")
    ({'cluster': 'site'},
     [-3.03053834193, 0.462195139185, 17.4043238682, 1.67197430924, 4.69006109791, -0.25518810962, 3.65035405298,
      0.0815054422019, 4.37568193996, 1.11030775522, 0.984729706801, 0.0748682165179]),
    # m = lm(cost ~ age * sex + ward, d); v = vcovCL(m, ~home, type="HC1")
    ({'cluster': 'home'},
     [-3.03053834193, 0.462195139185, 17.4043238682, 1.67197430924, 4.69006109791, -0.25518810962, 3.11439100314,
      0.061509216132, 4.46037018824, 0.896775519707, 0.955278774196, 0.0860069916202]),
    # m = lm(cost ~ age * sex + ward, d, coefficients=w); v = vcov(m)
    ({'weights': 'w'},
     [-3.6997711954, 0.478385738093, 16.3512599401, 1.40698603859, 4.04150945311, -0.239430330138, 2.78447425781,
      0.050299694829, 3.81817519375, 0.956943369357, 0.959424192167, 0.0693201881962]),
    # m = lm(cost ~ age * sex + ward, d, coefficients=w); v = vcovHC(m, "HC1")
    ({'weights': 'w', 'errors': 'hc1'},
     [-3.6997711954, 0.478385738093, 16.3512599401, 1.40698603859, 4.04150945311, -0.239430330138, 3.65598378085,
      0.0684767446047, 5.01162214041, 0.945569914974, 1.06909172206, 0.0948597595983]),
    # m = lm(cost ~ age * sex + ward, d, coefficients=w); v = vcovHC(m, "HC3")
    ({'weights': 'w', 'errors': 'hc3'},
     [-3.6997711954, 0.478385738093, 16.3512599401, 1.40698603859, 4.04150945311, -0.239430330138, 3.72274004208,
      0.0697381880375, 5.09372164138, 0.95245048077, 1.07794126752, 0.0964098081569]),
    # m = lm(cost ~ age * sex + ward, d, coefficients=w); v = vcovCL(m, ~home, type="HC1")
    ({'weights': 'w', 'cluster': 'home'},
     [-3.6997711954, 0.478385738093, 16.3512599401, 1.40698603859, 4.04150945311, -0.239430330138, 3.4883206465,
      0.0674216767815, 4.70523633604, 0.927771902079, 1.05879755757, 0.0910727593793]),
]
# The same and then c(deviance(m), AIC(m)), with epsilon = 1e-15.
GLMS = [
    # m = glm(died ~ age * sex + ward, binomial, d); v = vcov(m)
    ('died ~ age * sex + ward', {'family': 'binomial', 'link': 'auto'},
     [-3.82612486833, 0.0539553231013, 2.60407273316, -0.00607325579157, 0.381542081096, -0.037661120227,
      0.624567753028, 0.0109714146895, 0.790825154448, 0.187157176685, 0.184166060545, 0.0141574626335,
      1013.26230737, 1025.26230737]),
    # m = glm(died ~ age * sex + ward, binomial("probit"), d); v = vcov(m)
    ('died ~ age * sex + ward', {'family': 'binomial', 'link': 'probit'},
     [-2.28632085917, 0.0320381211826, 1.53060305158, -0.00373867142888, 0.23409465718, -0.0219661546584,
      0.361596251807, 0.00641337399916, 0.47069818473, 0.114277801052, 0.11282664608, 0.00848775956796,
      1013.58766433, 1025.58766433]),
    # m = glm(died ~ age * sex + ward, binomial("logit"), d); v = vcovHC(m, "HC1")
    ('died ~ age * sex + ward', {'family': 'binomial', 'link': 'logit', 'errors': 'hc1'},
     [-3.82612486833, 0.0539553231013, 2.60407273316, -0.00607325579157, 0.381542081096, -0.037661120227,
      0.638138406696, 0.0111122813992, 0.812415434612, 0.187573924558, 0.18514744902, 0.0144482116027, 1013.26230737,
      1025.26230737]),
    # m = glm(died ~ age * sex + ward, binomial("probit"), d); v = vcovHC(m, "HC3")
    ('died ~ age * sex + ward', {'family': 'binomial', 'link': 'probit', 'errors': 'hc3'},
     [-2.28632085917, 0.0320381211826, 1.53060305158, -0.00373867142888, 0.23409465718, -0.0219661546584,
      0.375183164204, 0.00658947691736, 0.490014549068, 0.115162443508, 0.113940293845, 0.00877288591353,
      1013.58766433, 1025.58766433]),
    # m = glm(died ~ age * sex + ward, binomial("logit"), d); v = vcovCL(m, ~home, type="HC1")
    ('died ~ age * sex + ward', {'family': 'binomial', 'link': 'logit', 'cluster': 'home'},
     [-3.82612486833, 0.0539553231013, 2.60407273316, -0.00607325579157, 0.381542081096, -0.037661120227,
      0.670971949188, 0.0116468633021, 0.807731155008, 0.185821453215, 0.171124833655, 0.0144516348516,
      1013.26230737, 1025.26230737]),
    # m = glm(visits ~ age * sex + ward + offset(log(years)), poisson, d); v = vcov(m)
    ('visits ~ age * sex + ward + offset(log(years))', {'family': 'poisson', 'link': 'auto'},
     [-1.43293131484, 0.0298956306016, 0.824794973792, 0.0110881546494, 0.188910575521, -0.0116792583678,
      0.154385139562, 0.00264904618403, 0.200400794156, 0.0494625155699, 0.0472787775474, 0.00347387445642,
      902.245884366, 3083.66453492]),
    # m = glm(visits ~ age * sex + ward + offset(log(years)), poisson, d, coefficients=w)
    # v = vcovHC(m, "HC3")
    ('visits ~ age * sex + ward + offset(log(years))',
     {'family': 'poisson', 'link': 'auto', 'weights': 'w', 'errors': 'hc3'},
     [-1.51536122141, 0.0319203785391, 0.904551934077, -0.00464269476788, 0.138462371799, -0.0131700262201,
      0.243505640029, 0.00426034300227, 0.285391522822, 0.0523503667808, 0.0520753362727, 0.00505020755473,
      1559.80822633, 5427.12094921]),
    # m = glm(cost ~ age * sex + ward, Gamma, d); v = vcov(m)
    ('cost ~ age * sex + ward', {'family': 'gamma', 'link': 'auto'},
     [0.0883228868204, -0.000771796666314, -0.0343277214466, -0.00260836126941, -0.00665017646458, 0.000507274008701,
      0.00437560966964, 7.24775235965e-05, 0.00573283740986, 0.00149120687484, 0.00142239331979, 9.79949566667e-05,
      144.104644781, 5956.13444578]),
    # m = glm(cost ~ age * sex + ward, Gamma("log"), d, coefficients=w); v = vcov(m)
    ('cost ~ age * sex + ward', {'family': 'gamma', 'link': 'log', 'weights': 'w'},
     [2.17297849748, 0.0166652631008, 0.627650625228, 0.0654577429349, 0.16381440774, -0.00875068409087,
      0.107656565946, 0.00194474500824, 0.147622707729, 0.0369984519201, 0.0370943683623, 0.0026801373333,
      255.080231296, 10498.5079301]),
    # m = glm(cost ~ age * sex + ward, Gamma("log"), d); v = vcovCL(m, ~site, type="HC1")
    ('cost ~ age * sex + ward', {'family': 'gamma', 'link': 'log', 'cluster': 'site'},
     [2.17559740361, 0.016535256567, 0.689179996883, 0.0731831015586, 0.185407328371, -0.00979331118814,
      0.111101001884, 0.00258505172731, 0.175401029644, 0.0564563548465, 0.0413483067684, 0.00287579094507,
      146.365253121, 5968.96238752]),
    # m = glm(cost ~ age * sex + ward, Gamma("identity"), d); v = vcov(m)
    ('cost ~ age * sex + ward', {'family': 'gamma', 'link': 'identity'},
     [4.97417569287, 0.305515241237, 11.2843089143, 2.09210504726, 4.69751762186, -0.135958208455, 2.17250585901,
      0.0410956020016, 3.48752907276, 0.892224931754, 0.931716135468, 0.0661105312326, 149.060185037, 5984.00597117]),
    # m = glm(cost ~ age * sex + ward, gaussian("log"), d); v = vcov(m)
    ('cost ~ age * sex + ward', {'family': 'gaussian', 'link': 'log'},
     [1.79986818571, 0.0234877760587, 0.980070272424, 0.0590105980319, 0.172834182059, -0.0150771401531,
      0.121444439277, 0.00199800900621, 0.155392075443, 0.0384505326021, 0.0367736103617, 0.00263916290284,
      95149.8646533, 6107.17903121]),
    # m = glm(cost ~ age * sex + ward, gaussian("inverse"), d); v = vcov(m)
    ('cost ~ age * sex + ward', {'family': 'gaussian', 'link': 'inverse'},
     [0.0936060962966, -0.00086854952902, -0.0359731524385, -0.00236338018338, -0.00576123767164, 0.000533575408199,
      0.00383790753751, 5.42687211953e-05, 0.00518430783866, 0.00140644515612, 0.00130042100568, 7.96857637461e-05,
      92941.185908, 6088.39000098]),
    # m = glm(I(visits + 1) ~ age * sex + ward, poisson("identity"), d); v = vcov(m)
    ('I(visits + 1) ~ age * sex + ward', {'family': 'poisson', 'link': 'identity'},
     [0.314501694717, 0.0649967154602, 0.948842641849, -0.00534394019507, 0.66537981714, -0.0059828231705,
      0.448165983138, 0.00829985024729, 0.660934502385, 0.174141351174, 0.179731537349, 0.0124526932322,
      1023.66224823, 3577.22156232]),
]
# m = quantreg::rq(cost ~ age + sex, TAU, d); c(m$rho, coef(summary(m, se = "nid"))[, 2])
QUANTILES = [
    (0.1, [1227.84802414, 2.26084574916, 0.0413111974487, 0.944106589237]),
    (0.5, [3439.35974655, 2.06604486925, 0.0390203683705, 0.901750733751]),
    (0.9, [1866.95312387, 4.23823717149, 0.0802081067899, 1.95395845933]),
]
# fmt: on


@pytest.mark.parametrize(("job", "wanted"), LINEAR, ids=[str(each[0]) for each in LINEAR])
def test_every_kind_of_linear_error_is_rs(job, wanted):
    model = fit_clinics("cost ~ age * sex + ward", policy=Policy(min_rows=5), **job)
    np.testing.assert_allclose(np.ravel(estimates(model)), wanted, rtol=1e-8)
    if job.get("cluster") == "site":
        assert model.test_df == 3 and "only 4 clusters" in model.notes[-1]


@pytest.mark.parametrize(("formula", "job", "wanted"), GLMS, ids=[str(each[1]) for each in GLMS])
def test_a_glm_is_rs_in_few_exchanges(formula, job, wanted):
    wiring = Wiring(clinics(), Policy(min_rows=5))
    model = wiring.fit(target=None, formula=formula, strategy="exact", secure="on", **{"errors": "classical"} | job)
    np.testing.assert_allclose([*np.ravel(estimates(model)), model.glm.deviance, model.glm.aic], wanted, rtol=1e-6)
    routes = [each.route for each in wiring.log if each.site == "a"]
    if job["link"] != "identity" and job["family"] != "gaussian":
        assert routes.index("query.finish") - routes.index("query.first_guess") <= 15


def test_a_logistic_fit_has_odds_ratios_events_an_auc_and_a_calibration():
    table = pooled_clinics().assign(died=lambda rows: rows.died.map({0: "no", 1: "yes"}))
    model, died = fit_clinics("died ~ age + sex", table, family="binomial"), pooled_clinics().died
    oracle = smf.logit("died ~ age + sex", pooled_clinics()).fit(disp=False)
    low, high = np.exp(oracle.conf_int().loc["age"])
    assert re.search(rf"age .* {np.exp(oracle.params.age):.4g} +{low:.4g} +{high:.4g} ", model.summary())
    assert "odds ratio" in model.summary() and "The event is died = yes." in model.summary()
    assert model.glm.events == died.sum() and model.glm.null_deviance == pytest.approx(-2 * oracle.llnull)
    assert model.glm.auc == pytest.approx(roc_auc_score(died, oracle.predict()), abs=1e-3)
    fitted, observed, rows = np.array(model.glm.calibration).T
    assert [fitted @ rows, observed @ rows] == pytest.approx([died.sum()] * 2, rel=1e-3) and len(rows) == 10
    other = fit_clinics("died ~ age + sex", table, family="binomial", reference="died=yes")
    assert other.coefficients["age"] == pytest.approx(-oracle.params.age)


def test_separation_overdispersion_and_least_squares_on_a_yes_or_no_are_named():
    table = pooled_clinics()
    model = fit_clinics("died ~ age + ward", table.assign(died=table.died * (table.ward != "west")), family="binomial")
    assert "separation. Where ward=west applies" in model.notes[-1] and model.standard_errors["ward=west"] is None
    rest = smf.logit("died ~ age + ward", table[table.ward != "west"]).fit(disp=False)
    assert [model.coefficients["age"], model.standard_errors["age"]] == pytest.approx(
        [rest.params.age, rest.bse.age], rel=1e-5
    )
    model = fit_clinics("died ~ age + ward", table.assign(died=table.died * (table.ward != "east")), family="binomial")
    assert "separation. At the reference level ward=east," in model.notes[-1]
    spared = table.assign(died=table.died * (table.ward != "west") * (table.sex != min(table.sex)))
    assert "ward=east" not in fit_clinics("died ~ age + ward + sex", spared, family="binomial").notes[-1]
    for policy in (UNRESTRICTED, Policy()):
        with pytest.raises(silofit.InputError, match="separation"):
            fit_clinics("I(age > 55) ~ age", policy=policy, family="binomial")
    assert "overdispersion" in fit_clinics("visits ~ 1", family="poisson").notes[-1]
    assert fit_clinics("visits ~ poly(age, 2) * sex + ward + offset(log(years))", family="poisson").notes == []
    assert "--family binomial" in fit_clinics("died ~ age").notes[0]


def test_a_feature_that_is_constant_within_sites_gets_a_warning_unless_errors_are_clustered():
    table = pooled_clinics().assign(beds=lambda rows: rows.site.map({"a": 10, "b": 50, "c": 20, "d": 90}))
    assert "'beds' is constant within each site" in fit_clinics("cost ~ age + beds", table).notes[0]
    assert "constant" not in str(fit_clinics("cost ~ age + beds", table, cluster="site").notes)


@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("died ~ age * sex + ward", {"family": "binomial"}),
        ("died ~ age * sex + ward", {"family": "binomial", "link": "probit"}),
        ("visits ~ age * sex + ward + offset(log(years))", {"family": "poisson", "weights": "w"}),
        ("cost ~ age * sex + ward", {"family": "gamma"}),
        ("cost ~ age * sex + ward", {"family": "gamma", "link": "log", "l2": 0.01}),
    ],
)
@pytest.mark.parametrize("strategy", ["fedavg", "fedprox", "scaffold"])
@pytest.mark.thorough
def test_training_by_rounds_comes_near_the_exact_glm_and_says_how_near(formula, family, strategy):
    exact, model = (fit_clinics(formula, strategy=each, secure="off", **family) for each in ("exact", strategy))
    error = coefficient_error(model.coefficients, exact.coefficients, exact)
    assert error < 0.02 and model.optimum_distance == pytest.approx(error, rel=0.2, abs=1e-4)


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("job", [{"family": "binomial", "link": "probit"}, {"loss": "quantile"}])
def test_every_backend_takes_the_same_steps_with_weights_and_an_offset(backend, job):
    job = job | {"formula": "died ~ age + offset(years / 9)", "weights": "w", "strategy": "fedprox", "rounds": 2}
    ours, theirs = (fit_clinics(**job, backend=each, policy=UNRESTRICTED) for each in ("numpy", backend))
    np.testing.assert_allclose(estimates(ours)[0], estimates(theirs)[0], rtol=1e-9)


@pytest.mark.parametrize(("l1", "l2"), [(0, 0.02), (0.02, 0), (0.01, 0.01)])
def test_a_penalised_logistic_fit_is_scikit_learns(l1, l2):
    table, columns = pooled_clinics(), ["age", "bmi", "years", "educ"]
    model = fit_clinics("died ~ " + " + ".join(columns), family="binomial", l1=l1, l2=l2)
    strength = l1 + 2 * l2
    oracle = LogisticRegression(
        C=1 / (800 * strength), l1_ratio=l1 / strength, solver="saga", tol=1e-12, max_iter=10**4
    )
    oracle.fit(StandardScaler().fit_transform(table[columns]), table.died)
    np.testing.assert_allclose(estimates_by_sd(model), oracle.coef_[0], atol=1e-8)


def estimates_by_sd(model):
    return [slope * model.terms[name].sd for name, slope in model.coefficients.items()]


def test_cross_validation_shrinks_a_glms_useless_terms():
    formula = "died ~ age + bmi + years + w + educ"
    free, model = (fit_clinics(formula, family="binomial", cv=cv, secure="off") for cv in (None, 4))
    losses = [loss for *_, loss in model.validation.path]
    assert 0 < np.argmin(losses) < len(losses) - 1 and model.coefficients["age"] > 0.5 * free.coefficients["age"]
    assert np.abs(estimates_by_sd(model)[1:]).sum() < 0.7 * np.abs(estimates_by_sd(free)[1:]).sum()


@pytest.mark.parametrize(("share", "wanted"), QUANTILES)
@pytest.mark.parametrize("strategy", ["exact", "fedavg"])
def test_a_quantile_fit_under_the_standard_policy_is_near_rs(share, wanted, strategy):
    table = pooled_clinics()
    model = fit_clinics("cost ~ age + sex", loss="quantile", quantile=share, strategy=strategy, secure="off")
    residuals = table.cost - model.predict(table)
    assert wanted[0] <= residuals @ (share - (residuals < 0)) < 1.005 * wanted[0]
    if strategy == "exact":
        np.testing.assert_allclose(estimates(model)[1], wanted[1:], rtol=0.15)
