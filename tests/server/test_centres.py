"""Random site effects against lme4, and the sites' own fits against metafor."""

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy.stats import t

import silofit
from benchmarks import few_sites
from silofit_client.gate.policy import Policy
from support import centres
from support.clinic import clinics, estimates, pooled_clinics
from support.tables import DATA
from support.wiring import Wiring

# m = lmer(FORMULA, TABLE) or glmer(FORMULA, TABLE, FAMILY), by bobyqa with rhoend = 1e-10 and tolPwrss = 1e-13
# c(fixef(m), sqrt(diag(vcov(m))), attr(VarCorr(m)$site, "stddev"), -2 * logLik(m), unlist(ranef(m)$site[1, ]))
# fmt: off
MIXED = [
    ('schools', 'y ~ x + sex + (1 | site)', {},
     [9.21680729, 0.527859781, -0.443121383, 0.137567225, 0.0322646149, 0.0635914072, 0.607185329, 3509.51294,
      1.08146755]),
    ('schools', 'y ~ x + sex + (1 | site)', {'weights': 'w'},
     [9.18576843, 0.536590865, -0.42235036, 0.135436408, 0.0320571818, 0.0633431401, 0.593549297, 3573.76195,
      0.964894765]),
    ('schools', 'y ~ x + sex + (1 + x | site)', {},
     [9.17615018, 0.535387143, -0.423771824, 0.15638121, 0.0795643072, 0.0605214047, 0.729249811, 0.395051134,
      3402.10008, 0.370080637, 0.345160217]),
    ('schools', 'y ~ x + (0 + x | site)', {},
     [8.9126266, 0.550333606, 0.0749050997, 0.0610995686, 0.280858101, 3532.72231, 0.47141693]),
    ('schools', 'y ~ x + sex + (x + sex | site)', {},
     [9.17355818, 0.53657729, -0.423738255, 0.151675107, 0.0797306361, 0.0615189262, 0.700293078, 0.395989483,
      0.0560780381, 3401.3446, 0.352971732, 0.346525604, 0.0208593508]),
    ('schools', 'passed ~ x + sex + (1 | site)', {'family': 'binomial'},
     [-0.740169814, 0.427882459, -0.185513644, 0.186656413, 0.065998392, 0.125275459, 0.493564263, 1514.60735,
      0.485765356]),
    ('schools', 'passed ~ x + sex + (1 + x | site)', {'family': 'binomial'},
     [-0.861624893, 0.484059532, -0.175468754, 0.197566223, 0.101467903, 0.127738951, 0.526624261, 0.380551019,
      1499.46119, -0.357382552, 0.469844071]),
    ('schools', 'days ~ x + offset(log(w)) + (1 + x | site)', {'family': 'poisson'},
     [-1.32927145, 0.546514638, 0.142353835, 0.0716350062, 0.599300373, 0.342234715, 3587.61706, 0.275905728,
      0.320318396]),
    ('firms', 'invest ~ value + capital + (1 | site)', {},
     [-54.0318204, 0.109351979, 0.308199722, 26.6235492, 0.00998668019, 0.0163676887, 82.1029673, 2394.61611,
      33.0043158]),
    ('firms', 'log(invest) ~ log(value) + log(capital) + (log(capital) | site)', {},
     [-1.83736241, 0.645574465, 0.399699273, 0.626936661, 0.0708051629, 0.0884629217, 1.58975017, 0.265023682,
      118.432768, -1.57436112, 0.230880269]),
    ('voters', 'selfLR ~ PID + educ + (1 | site)', {},
     [3.88217763, 0.402946334, -0.153210753, 0.115661348, 0.0159351589, 0.0228147061, 0.0666523273, 2880.10896,
      0.0129169823]),
    ('voters', 'TVnews ~ I(age / 10) + (1 | site)', {'family': 'poisson'},
     [0.485199983, 0.168112734, 0.0531636781, 0.0097224041, 0, 4559.78299, 0]),
    ('exam', 'normexam ~ standLRT + sex + (1 | site)', {},
     [0.0763939814, 0.559470231, -0.171363813, 0.0420192821, 0.0124519964, 0.032793191, 0.29975872, 9346.57453,
      0.402927165]),
    ('exam', 'normexam ~ standLRT + sex + (1 + standLRT | site)', {},
     [0.0638888281, 0.552753807, -0.175756309, 0.0416722637, 0.0201585035, 0.0322808324, 0.296572894, 0.123039051,
      9303.21015, 0.403856896, 0.13161375]),
    ('exam', 'I(normexam > 0) ~ standLRT + sex + (1 | site)', {'family': 'binomial'},
     [0.162051302, 1.33678021, -0.2025186, 0.104760977, 0.0514223639, 0.101384892, 0.690162801, 4367.12901,
      0.611734697]),
]
# e = t(sapply(split(schools, schools$site), function(s) coef(summary(glm(FORMULA, FAMILY, s)))["x", 1:2]))
# m = metafor::rma(e[, 1], sei = e[, 2], test = "knha", control = list(threshold = 1e-12))
# c(m$b, m$se, m$tau2, m$QE, m$I2 / 100, m$ddf, m$ci.lb, m$ci.ub), on the first SITES schools
META = [
    (30, 'y ~ x + sex', 'gaussian',
     [0.533670786317, 0.0802518392955, 0.161567358627, 203.027755731, 0.853207617244, 29,
      0.369537345755, 0.69780422688]),
    (30, 'days ~ x', 'poisson',
     [0.58112656484, 0.068851685047, 0.1077449007, 161.635940032, 0.852750615819, 29, 0.440309057671, 0.721944072009]),
    (4, 'y ~ x + sex', 'gaussian',
     [0.529293753191, 0.117234623176, 0.0304688234621, 6.53925589827, 0.567213212856, 3,
      0.156200859812, 0.902386646569]),
]
# coef(summary(lmerTest::lmer(FORMULA, schools)))[, "df"], by bobyqa, on the first SITES schools
SATTERTHWAITE = [
    (4, 'y ~ x + sex + (1 | site)', [4.648631726, 179.506179345, 179.211112582]),
    (4, 'y ~ x + sex + (1 + x | site)', [3.671541439, 2.712948647, 178.591319279]),
    (30, 'y ~ x + sex + (1 | site)', [56.33962793, 1129.75839331, 1127.93704642]),
    (30, 'y ~ x + sex + (1 + x | site)', [33.92558397, 28.90477800, 1116.78200200]),
]
# fmt: on
AT_HAND = [each for each in MIXED if DATA or each[0] != "exam"]


def fit(table, formula, **job):
    return silofit.fit(table, formula=formula, site_column="site", strategy="exact", **job)


@pytest.mark.parametrize(("table", "formula", "job", "wanted"), AT_HAND, ids=[each[1] for each in AT_HAND])
def test_random_effects_are_lme4s(table, formula, job, wanted):
    model = fit(getattr(centres, table)(), formula, **job)
    random, simple = model.random_effects, "(1 | site)" in formula and "family" not in job
    found = [
        *np.ravel(estimates(model)),
        *random.sd.values(),
        random.criterion,
        *random.sites[next(iter(model.sites))].values(),
    ]
    np.testing.assert_allclose(found, wanted, rtol=1e-5 if simple else 1e-3, atol=1e-7)


def test_masked_random_effects_are_the_same_and_each_site_gets_only_its_own(tmp_path):
    sites, formula = clinics(), "cost ~ age + (1 | site)"
    wiring = Wiring(sites, Policy(), policies={"b": Policy(share_summaries=False)})
    wiring.sites["a"].out = tmp_path
    model = wiring.fit(target=None, formula=formula, strategy="exact", secure="on")
    assert model.coefficients == fit(pooled_clinics(), formula).coefficients
    own, random = silofit.load(tmp_path), model.random_effects
    assert list(random.sites) == ["a", "c", "d"] and list(own.random_effects.sites) == ["a"]
    np.testing.assert_allclose(
        own.predict(sites["a"], site="a") - own.predict(sites["a"]), random.sites["a"]["(intercept)"]
    )
    assert random.icc == pytest.approx(1 / (1 + (random.residual_sd / random.sd["(intercept)"]) ** 2))


def test_a_variance_at_zero_is_reported_as_such():
    model = fit(centres.schools(), "flat ~ x + (1 | site)")
    assert model.random_effects.sd == {"(intercept)": 0} and model.random_effects.singular
    assert "singular" in str(model.notes) and "no variation between sites" in model.summary()


def first_schools(count):
    return centres.schools().query(f"site < 's{count:02}'")


@pytest.mark.parametrize(("sites", "formula", "wanted"), SATTERTHWAITE)
def test_the_degrees_of_freedom_are_lmertests(sites, formula, wanted, tmp_path):
    fit(first_schools(sites), formula, out=tmp_path)
    lines = silofit.load(tmp_path).table()
    np.testing.assert_allclose(lines.df, wanted, rtol=1e-3)
    np.testing.assert_allclose(
        lines["conf.high"], lines.estimate + lines["std.error"] * t.ppf(0.975, wanted), rtol=1e-3
    )


def test_a_joint_test_in_a_mixed_model_is_lmertests():
    # anova(lmerTest::lmer(FORMULA, schools[schools$site < "s04", ]))[2, ], by bobyqa
    [test] = fit(first_schools(4), "y ~ x + cut(w, c(0, 1, 1.5, 2)) + (1 + x | site)").tests.values()
    assert (test.statistic, *test.df, test.p) == pytest.approx((0.57003, 2, 175.880738, 0.566550), rel=1e-3)


@pytest.mark.thorough
@pytest.mark.parametrize("method", [few_sites.mixed, few_sites.meta_analysis])
def test_with_four_sites_the_interval_of_a_varying_slope_holds_its_level(method):
    assert np.mean([few_sites.covers(method, 0.3, seed) for seed in range(100)]) >= 0.92


@pytest.mark.parametrize(("sites", "formula", "family", "wanted"), META)
def test_the_meta_analysis_is_metafors_and_each_site_is_left_out(sites, formula, family, wanted, tmp_path):
    table = first_schools(sites)
    found = fit(table, formula, family=family, errors="classical", by_site=True, out=tmp_path).heterogeneity["x"]
    figures = [
        found.estimate,
        found.se,
        found.tau2,
        found.q,
        found.i2,
        found.df,
        found.line("x").low,
        found.line("x").high,
    ]
    np.testing.assert_allclose(figures, wanted, rtol=2e-5)
    oracle = smf.glm(formula, table[table.site != "s03"], family=getattr(sm.families, family.title())()).fit(tol=1e-13)
    assert found.without["s03"] == pytest.approx(oracle.params.x, rel=1e-8)
    assert "s02" in (tmp_path / "forest-1.svg").read_text() and "x,s02," in (tmp_path / "by_site.csv").read_text()


def test_small_and_silent_sites_are_named_and_passed_over_and_a_lone_level_has_no_estimate():
    sites = clinics() | {"e": clinics()["a"][:7], "f": clinics()["b"][:90]}
    silent = Policy.unrestricted().model_copy(update={"share_summaries": False})
    wiring = Wiring(sites, policies={"b": silent, "f": silent})
    model = wiring.fit(
        target=None, formula="cost ~ age + unit", strategy="exact", by_site=True, errors="hc3", secure="on"
    )
    assert list(model.heterogeneity["age"].sites) == ["a", "c", "d"] and "unit=icu" not in model.heterogeneity
    assert (
        "'b', 'f': it keeps its own figures back" in str(model.notes[0])
        and "'e': it has too few rows" in model.notes[1]
    )
    oracle = smf.ols("cost ~ age + unit", sites["a"]).fit(cov_type="HC3")
    assert model.heterogeneity["age"].sites["a"] == pytest.approx((oracle.params.age, oracle.bse.age))
    assert list(model.heterogeneity["age"].without) == ["a", "c", "d", "e"]


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ({"formula": "y ~ x + (1 | site)", "site_effects": True}, "random or fixed"),
        ({"formula": "y ~ sex + (x | site)"}, "must be a term"),
        ({"formula": "y ~ x + (1 | site)", "l2": 1}, "no penalty"),
        ({"formula": "y ~ x + (1 | site)", "family": "gamma"}, "linear, logistic or Poisson"),
        ({"formula": "y ~ x", "by_site": True, "loss": "huber"}, "--by-site cannot go with --loss huber"),
        ({"formula": "y ~ x + (1 | site)", "missing": "impute"}, "one model for all the rows"),
    ],
)
def test_what_cannot_work_is_refused_by_name(job, words):
    with pytest.raises(silofit.InputError, match=words):
        fit(centres.schools(), **job)


def test_a_mixed_model_with_an_aliased_term_is_that_without_the_term():
    table = pooled_clinics().assign(months=lambda rows: 12 * rows.age)
    aliased, plain = (
        silofit.fit(clinics(table), formula=f"cost ~ {terms} + (1 | site)") for terms in ("age + months", "age")
    )
    slope = aliased.coefficients["age"] + 12 * (aliased.coefficients.get("months") or 0)
    assert slope == pytest.approx(plain.coefficients["age"], rel=1e-6)
