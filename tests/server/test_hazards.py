"""Cox regression and the flexible model against R's survival package, masked and under the default policy."""

import numpy as np
import pandas as pd
import pytest

import silofit
from silofit.predict.model import Model
from silofit_common.likelihoods.cox import Cox
from silofit_common.likelihoods.smooth_survival import SmoothSurvival
from silofit_common.statistics.fitting import Expand
from silofit_common.statistics.request import Fault
from silofit_common.statistics.survival import SurvivalTotals
from silofit_common.wire.envelope import request_parts
from support.followed import cohort, fit_guarded, guarded, in_periods
from support.wiring import Killed, dying_after

# m = coxph(FORMULA + strata(site), cohort, control = coxph.control(eps = 1e-11)); c(coef(m), sqrt(diag(vcov(m))))
# with weights = w, robust = TRUE or cluster = family, as the job says
# fmt: off
COX = [
    ("Surv(time, died) ~ age + arm + stage", {},
     [0.0327406173, -0.50744467, 0.435697276, 0.873743818, 0.00461902632, 0.0883762164, 0.110640701, 0.111442341]),
    ("Surv(entry, time, died) ~ age * arm + strata(stage)", {},
     [0.0340373154, -0.159224948, -0.00502201339, 0.00654960858, 0.563928601, 0.0091145912]),
    ("Surv(time, died) ~ age + arm", {"weights": "w"}, [0.0346516276, -0.440353627, 0.00471640655, 0.0921409416]),
    ("Surv(time, died) ~ age + arm", {"errors": "hc1"}, [0.0308774304, -0.438684112, 0.00452225245, 0.0875515784]),
    ("Surv(entry, time, died) ~ age + arm", {"cluster": "family"},
     [0.0291108217, -0.408694837, 0.00457285895, 0.0902059744]),
    ("Surv(time, cause == 2) ~ ns(age, knots=60, Boundary.knots=c(45, 75)) + offset(age / 100)", {},
     [0.575564806, 0.574690759, 0.410481718, 0.20494371]),
]
# The same without strata(site)
UNSTRATIFIED = [
    ("Surv(time, died) ~ age + arm + stage",
     [0.030350279, -0.464918874, 0.412518159, 0.80609562, 0.00453627368, 0.0874557751, 0.110099983, 0.110095197]),
    ("Surv(entry, time, died) ~ age + arm", [0.0276093, -0.386369645, 0.00442025202, 0.0869805401]),
]
# fmt: on
FORMULA, _, WANTED = COX[0]


def figures(model):
    return [*model.coefficients.values(), *model.standard_errors.values()]


@pytest.mark.parametrize(("formula", "job", "wanted"), COX, ids=[f"{each[0]} {each[1]}" for each in COX])
def test_cox_regression_is_coxphs_with_the_small_hospital_in(formula, job, wanted):
    model = fit_guarded(cohort(), formula, **job)
    np.testing.assert_allclose(figures(model), wanted, rtol=1e-6)
    assert model.rows == 900 and model.secure and model.guarded and "+ strata(site)" in Model(model).summary()


def test_its_concordance_and_likelihood_are_rs():
    # m$concordance["concordance"]; m$loglik[2]
    model = fit_guarded(cohort(), FORMULA)
    np.testing.assert_allclose([model.concordance, model.log_likelihood], [0.641828314, -2415.69664], 1e-6)
    assert (model.events, model.person_time) == (cohort().died.sum(), cohort().time.sum())
    assert fit_guarded(cohort(), COX[1][0]).concordance == pytest.approx(0.601575456)


def test_the_test_of_proportional_hazards_is_near_cox_zphs_and_names_its_transform():
    model = fit_guarded(cohort(), FORMULA)
    found = [each.p for each in model.proportional_hazards.values()]
    assert found == pytest.approx([0.219121858, 0.402475105, 0.821956726, 0.61859797], abs=0.02)  # cox.zph(m)$table
    assert "Kaplan-Meier" in model.time_transform


def test_without_masks_a_guarded_site_gives_no_totals_that_could_be_solved_for_its_times():
    wiring = guarded(cohort().query("site < 'e'"))
    model = wiring.fit(target=None, formula=FORMULA, secure="off")
    assert "only roughly" in model.time_transform
    curve = SmoothSurvival(scale=300, power=1, hazard=(0.0,) * 5)
    request = SurvivalTotals(plan=wiring.store.checkpoint.survey.plan, curve=curve)
    fault = wiring.gates["a"].answer(SurvivalTotals, request_parts(request))["fault"]
    assert "unless it is masked" in Fault.unpack(fault).text


def test_times_that_differ_by_rounding_error_are_tied_as_in_r():
    table = cohort().assign(age_in=lambda rows: rows.age + rows.index % 10 / 10)
    table = table.assign(age_out=table.age_in + np.ceil(table.time / 30) / 10)
    model = fit_guarded(table, "Surv(age_out - age_in, died) ~ arm + age")
    # With timefix = FALSE, coxph gives -0.434234603 for the arm
    np.testing.assert_allclose(figures(model), [-0.435218446, 0.0312901459, 0.0873740495, 0.00452942647], rtol=1e-6)


def test_strata_need_no_category_among_the_terms():
    model = fit_guarded(cohort(), "Surv(time, died) ~ age + strata(stage)")
    np.testing.assert_allclose(figures(model), [0.0306182683, 0.00463404031], rtol=1e-6)


def test_a_stratum_can_be_a_subgroup():
    model = fit_guarded(cohort(), "Surv(time, died) ~ age + arm + strata(stage)", exposure="arm", subgroups=["stage"])
    # coxph(Surv(time, died) ~ age + I(arm == "new" & stage == "I") + ... + strata(stage) + strata(site), cohort)
    wanted = [(-0.39956863, 0.16598341), (-0.679748983, 0.151473432), (-0.432224056, 0.147812057)]
    np.testing.assert_allclose([(each.estimate, each.error) for each in model.subgroups[0].effects], wanted, rtol=1e-6)


@pytest.mark.parametrize("terms", ["arm * factor(period)", "arm * strata(period)", "arm + arm:strata(period)"])
def test_an_effect_may_differ_by_period(terms):
    wiring = guarded(in_periods(cohort()), person="id")
    model = wiring.fit(target=None, formula=f"Surv(start, time, died) ~ age + {terms}", secure="on")
    # coxph(Surv(start, time, died) ~ age + arm * factor(period) + strata(site), periods), less its two NAs
    wanted = [(0.0308743882, 0.00452335498), (-0.416625972, 0.17133005), (-0.0213801749, 0.214522344)]
    found = [(model.coefficients[name], error) for name, error in model.standard_errors.items() if error]
    np.testing.assert_allclose(found, [*wanted, (-0.0430664202, 0.236255917)], rtol=1e-6)


@pytest.mark.parametrize("term", ["arm", "treated", "ward"])
def test_a_term_that_nearly_follows_the_sites_stops_and_the_flexible_model_takes_it(term):
    table = cohort().query("site < 'e'")
    is_new = (table.site == "a") | table.index.isin(table.index[table.site == "b"][:4])
    table = table.assign(
        arm=np.where(is_new, "new", "control"), treated=1 * is_new, ward=np.where(is_new, "A", table.stage)
    )
    formula = f"Surv(time, died) ~ age + {term}"
    with pytest.raises(silofit.InputError, match=r"compares people only within a site.*--family flexible"):
        fit_guarded(table, formula)
    assert all(fit_guarded(table, formula, family="flexible").standard_errors.values())


@pytest.mark.parametrize(
    "words", [(1, 2), (False, True), ("alive", "dead"), ("Survived", "Died"), ("censored", "relapse")], ids=str
)
def test_a_status_means_the_same_however_it_is_coded_and_a_site_without_events_cannot_flip_it(words):
    table = cohort().assign(died=np.array(words)[cohort().died])
    np.testing.assert_allclose(figures(fit_guarded(table, FORMULA)), WANTED, rtol=1e-6)


def test_times_may_come_from_dates():
    table = cohort()
    admitted = pd.Timestamp("2020-01-01") + pd.to_timedelta(table.index % 300, "D")
    end = admitted + pd.to_timedelta(table.time, "D")
    table = table.assign(admitted=admitted, death=end.where(table.died == 1), seen=end.where(table.died == 0))
    formula = "Surv(pmin(death, seen, na.rm = TRUE) - admitted, !is.na(death)) ~ age + arm + stage"
    np.testing.assert_allclose(figures(fit_guarded(table, formula)), WANTED, rtol=1e-6)


def test_each_sites_own_cox_model_is_coxphs():
    model = silofit.fit(cohort(), formula="Surv(time, died) ~ arm + strata(site)", site_column="site", by_site=True)
    [(term, found)] = model.heterogeneity.items()
    # coxph(Surv(time, died) ~ arm, subset(cohort, site == "b"))
    assert term == "arm=new" and found.sites["b"] == pytest.approx((-0.390636933, 0.181666856), rel=1e-6)
    without = silofit.fit(cohort().query("site != 'b'"), formula="Surv(time, died) ~ arm", site_column="site")
    assert list(found.sites) == list("abcd") and found.without["b"] == pytest.approx(without.coefficients[term], 1e-6)


@pytest.mark.parametrize("family", ["cox", "flexible"])
def test_imputed_hazard_ratios_are_near_those_of_the_whole_table(family):
    table, formula = cohort(4000, seed=1), "Surv(time, died) ~ age + stage"
    gone = np.random.default_rng(0).random((2, 4000)) < 0.1 + 0.4 * (table.time < 200).to_numpy()
    gappy = table.assign(age=table.age.mask(gone[0]), stage=table.stage.mask(gone[1]))
    whole, model = (
        fit_guarded(each, formula, family=family, missing="impute", imputations=4) for each in (table, gappy)
    )
    for term, slope in whole.coefficients.items():
        assert abs(model.coefficients[term] - slope) < 1.5 * model.standard_errors[term]
        assert model.standard_errors[term] > whole.standard_errors[term]
    assert model.rows == 4000 and model.baseline == pytest.approx(whole.baseline, abs=0.1)


@pytest.mark.parametrize(("formula", "wanted"), UNSTRATIFIED)
def test_the_flexible_model_is_near_an_unstratified_coxph(formula, wanted):
    (slopes, errors), model = np.split(np.array(wanted), 2), fit_guarded(cohort(), formula, family="flexible")
    assert (np.abs(list(model.coefficients.values()) - slopes) < 0.2 * errors).all()
    np.testing.assert_allclose(list(model.standard_errors.values()), errors, rtol=0.02)


def test_with_one_degree_of_freedom_it_is_survregs_weibull_and_predicts_its_survival(tmp_path, cli):
    # w = survreg(Surv(time, died) ~ age + arm, cohort); c(-coef(w)[-1] / w$scale, w$loglik[2])
    fit_guarded(cohort(), "Surv(time, died) ~ age + arm", family="flexible", baseline_df=1, out=tmp_path)
    model = silofit.load(tmp_path)
    assert [*model.coefficients.values(), model.log_likelihood] == pytest.approx(
        [0.0298650411, -0.420010127, -3770.92784]
    )
    # S = function(t) 1 - psurvreg(t, predict(w, new, type = "lp"), w$scale); c(S(365), integrate(S, 0, 365)$value)
    new = pd.DataFrame({"age": [70], "arm": ["new"]})
    assert model.predict(new, at=365) == pytest.approx([0.399927295])
    assert model.predict(new, at=365, restricted_mean=True) == pytest.approx([250.517743])
    new.to_csv(path := tmp_path / "new.csv", index=False)
    status, shown, _ = cli("predict", tmp_path, path, "--at", 365, "--confidence")
    middle, lower, upper = map(float, shown.splitlines()[1].split(",")[2:])
    assert status == 0 and 0.33 < lower < middle < upper < 0.47


@pytest.mark.thorough
def test_the_intervals_of_survival_and_of_the_restricted_mean_hold_their_level():
    covered, new = [], pd.DataFrame({"x": [1.0]})
    for seed in range(100):
        random = np.random.default_rng(seed)
        x, end = random.normal(size=300), random.uniform(0.2, 3, 300)
        event = random.exponential(np.exp(-0.5 * x))
        table = pd.DataFrame({"x": x, "time": np.minimum(event, end), "died": event < end})
        model, rate = silofit.fit(table, formula="Surv(time, died) ~ x", family="flexible"), np.exp(0.5)
        for is_mean, truth in ((False, np.exp(-rate)), (True, -np.expm1(-rate) / rate)):
            lower, upper = model.predict_interval(new, at=1, restricted_mean=is_mean)
            covered.append(lower[0] < truth < upper[0])
    assert 0.92 <= np.mean(covered) <= 0.98


def test_a_cox_model_predicts_hazard_ratios_to_the_average_person(tmp_path):
    fit_guarded(cohort(), FORMULA, out=tmp_path)
    model = silofit.load(tmp_path)
    logs = np.log(model.predict(cohort()))
    assert logs.mean() == pytest.approx(0, abs=1e-9) and list(model.table().index) == list(model.coefficients)
    ratios = model.predict_at(arm=["control", "new"]).prediction
    assert ratios[1] / ratios[0] == pytest.approx(np.exp(WANTED[1]))
    with pytest.raises(silofit.InputError, match="--family flexible"):
        model.predict(cohort(), at=365)


@pytest.mark.parametrize("job", [{}, {"family": "flexible"}], ids=str)
def test_a_killed_fit_resumes_to_the_same_bits(job, tmp_path):
    whole = guarded(cohort())
    wanted = whole.fit(target=None, formula=FORMULA, secure="on", **job)
    wiring = guarded(cohort())
    wiring.meddle = dying_after(len(whole.log) - 25)
    with pytest.raises(Killed):
        wiring.fit(target=None, formula=FORMULA, secure="on", out=tmp_path, **job)
    assert fit_guarded(cohort(), FORMULA, out=tmp_path, resume=True, **job).coefficients == wanted.coefficients


def test_sums_by_event_time_would_give_patients_away_and_the_server_gets_no_such_sums():
    table = cohort().query("site < 'e'").assign(marker=np.random.default_rng(0).uniform(1e3, 2e3, 892))
    ticks = np.unique(table.time[table.died == 1])
    risk_sets = np.array([table.marker[table.time >= each].sum() for each in ticks])
    assert np.isclose(-np.diff(risk_sets)[:, None], table.marker.to_numpy(), rtol=1e-10).any(axis=0).sum() > 100

    sizes = []
    for rows in (table, table[:400]):
        wiring = guarded(rows)
        for family in ("cox", "flexible"):
            model = wiring.fit(
                target=None, formula="Surv(time, died) ~ marker", family=family, secure="off", errors="hc1"
            )
        sums = [
            np.frombuffer(each.answered["sums"][0])
            for each in wiring.log
            if each.site == "a" and "sums" in each.answered
        ]
        sizes.append({len(each) for each in sums})
        received, term = np.unique(np.concatenate(sums)), model.terms["marker"]
        differences = (received[:, None] - received).ravel()
        own = rows.marker[rows.site == "a"]
        for values in (own, own - term.mean, (own - term.mean) / term.sd):
            assert not any(np.isclose(differences, each, rtol=1e-11, atol=0).any() for each in values)
    assert sizes[0] == sizes[1] and max(sizes[0]) < 40  # so no answer has a figure for each event


def test_coefficients_that_make_one_person_the_whole_risk_set_are_refused():
    table = cohort().query("site == 'a'").assign(age=lambda rows: rows.age + rows.index / 1000)
    wiring = guarded(table.assign(time=np.where(table.age == table.age.max(), 1000, table.time)))
    wiring.fit(target=None, formula="Surv(time, died) ~ age")
    plan = wiring.store.checkpoint.survey.standardised()
    request = Expand(plan=plan, likelihood=Cox(), parameters=np.array([0.0, 100.0]))
    assert "the fit's weights" in Fault.unpack(wiring.gates["a"].answer(Expand, request_parts(request))["fault"]).text


@pytest.mark.parametrize(
    ("change", "job", "words"),
    [
        ({"time": lambda t: t.time - 20}, {}, "a negative time"),
        ({"entry": lambda t: t.time}, {"formula": "Surv(entry, time, died) ~ age"}, "not after its start"),
        ({"died": 0}, {}, "no events"),
        ({"time": lambda t: t.time // 20}, {"family": "flexible"}, "an event at time 0"),
        ({"died": lambda t: t.died + (t.site == "b")}, {}, "0 or 1 at .* 1 or 2 at b"),
        (
            {"beds": lambda t: t.site.map(ord)},
            {"formula": "Surv(time, died) ~ age + beds"},
            "beds .* --family flexible",
        ),
        ({"time": "long"}, {}, "holds text"),
        ({}, {"formula": "Surv(time, cause) ~ age"}, "Name the event"),
        ({}, {"formula": "Surv(time, died) ~ 1"}, "--curves"),
        ({}, {"formula": "Surv(time) ~ age"}, r"Surv\(time, status\)"),
        ({}, {"formula": "time ~ age", "family": "cox"}, "needs a formula such as Surv"),
        ({}, {"formula": "Surv(time, died) ~ age + strata(arm)", "family": "flexible"}, "one baseline"),
        ({}, {"formula": "Surv(time, died) ~ age + (1 | site)"}, "Random effects cannot go with --family cox"),
        ({}, {"family": "binomial"}, "needs --family cox, flexible or fine-gray"),
        ({}, {"strategy": "fedavg"}, "needs --strategy exact"),
        ({}, {"site_effects": True}, "cannot go with --site-effects"),
        ({}, {"epsilon": 1}, "--epsilon"),
    ],
)
def test_bad_input_gets_a_message(change, job, words):
    with pytest.raises(silofit.InputError, match=words):
        silofit.fit(cohort().assign(**change), site_column="site", **{"formula": FORMULA} | job)


def test_a_level_without_events_is_named_and_the_other_terms_keep_their_errors():
    table = cohort().assign(lucky=lambda rows: (rows.died == 0) & (rows.index % 9 == 0))
    model = silofit.fit(table, site_column="site", formula="Surv(time, died) ~ age + lucky")
    assert (
        model.standard_errors["lucky"] is None and model.standard_errors["age"] > 0 and "separation" in str(model.notes)
    )


@pytest.mark.parametrize("codes", [(0, 1), (1, 2), (0, 50)], ids=str)
def test_a_number_that_nearly_follows_the_sites_is_refused_in_any_coding(codes):
    is_treated = (cohort().site < "c").to_numpy().copy()
    is_treated[cohort().reset_index().groupby("site").head(3).index[:6]] ^= True
    table = cohort().assign(dose=np.where(is_treated, *codes))
    with pytest.raises(silofit.InputError, match="dose is the same for all or nearly all"):
        silofit.fit(table, site_column="site", formula="Surv(time, died) ~ age + dose")


def test_two_rows_of_one_person_at_one_time_are_not_counted_as_two_people():
    table = pd.concat([cohort().assign(id=np.arange(len(cohort())))] * 2)
    assert guarded(table, person="id").fit(target=None, formula="Surv(time, died) ~ arm", secure="on").people is None
    assert silofit.fit(table, site_column="site", formula="Surv(time, died) ~ arm", cluster="id").people is None
