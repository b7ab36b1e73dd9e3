"""Competing causes, rates, periods and risks at a time: what the comparisons with R do not reach."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.integrate import quad
from scipy.stats import gamma

import silofit
from silofit.study_files import read_study
from silofit_client.gate.policy import Policy
from silofit_common.errors import InputError
from silofit_common.results.loading import load_result
from silofit_server.analyses.rates import CountRates
from silofit_server.report.model_tables import model_table
from support.wiring import Killed, Wiring, dying_after


def followed(count=1500, seed=0):
    """Follow-up at the east ends early, where the patients are oldest."""
    random = np.random.default_rng(seed)
    site = random.choice(["east", "north", "west"], count)
    age = random.normal(60, 10, count) + 5 * (site == "east")
    arm = random.choice(["control", "new"], count)
    relapse = random.weibull(1.3, count) * 6 / np.exp(0.04 * (age - 60) - 0.4 * (arm == "new"))
    death = random.exponential(14 / np.exp(0.05 * (age - 60)))
    end = np.where(site == "east", random.uniform(1, 3.5, count), random.uniform(2, 12, count))
    years = np.minimum.reduce([relapse, death, end])
    cause = np.select([years == relapse, years == death], ["relapse", "death"], "censored")
    return pd.DataFrame({"site": site, "age": age, "arm": arm, "years": years, "cause": cause}).assign(
        ended=lambda rows: 1 * (rows.cause != "censored"), patient=np.arange(count) // 3
    )


TABLE = followed()
SITES = {name: rows.drop(columns="site") for name, rows in TABLE.groupby("site")}
ONE_EACH = Policy(one_row_each=True)
BY_CAUSE = {"formula": "Surv(years, cause) ~ arm + age", "family": "flexible", "baseline_df": 2}
ENDED = {"formula": "Surv(years, ended) ~ arm + age"}


def guarded(**job):
    return Wiring(SITES, ONE_EACH).fit(target=None, **job)


def kaplan_meier(times, counted, at):
    """Return the curve just before each of the times `at`. No two of the times are tied."""
    order = np.argsort(times)
    curve = np.cumprod(1 - counted[order] / np.arange(len(times), 0, -1))
    return np.append(1.0, curve)[np.searchsorted(times[order], at)]


def test_the_predicted_incidences_of_the_causes_and_the_survival_add_up_to_one():
    relapse, death = (
        silofit.fit(SITES, **BY_CAUSE, event=event, competing=other)
        for event, other in (("relapse", "death"), ("death", "relapse"))
    )
    alone = [silofit.fit(SITES, **BY_CAUSE, event=event) for event in ("relapse", "death")]
    rows = TABLE[:4]

    def survival(time):
        return np.prod([np.asarray(each.predict(rows, at=time)) for each in alone], axis=0)

    np.testing.assert_allclose(relapse.predict(rows, at=4) + death.predict(rows, at=4) + survival(4), 1, atol=1e-6)
    area = quad(lambda time: survival(time)[0], 0, 4)[0]
    assert relapse.predict(rows, at=4, restricted_mean=True)[0] == pytest.approx(area, rel=1e-6)
    low, high = relapse.predict_interval(rows, kind="confidence", at=4)
    assert (low < relapse.predict(rows, at=4)).all()
    assert (relapse.predict(rows, at=4) < high).all()


def test_a_risk_beside_a_competing_cause_names_the_line_to_add_and_that_works():
    job = BY_CAUSE | {"event": "relapse", "exposure": "arm", "at": 4}
    with pytest.raises(InputError, match='--competing "death"'):
        guarded(**job)
    model = guarded(**job, competing="death")
    predicted = silofit.fit(SITES, **job, competing="death").predict(TABLE.assign(arm="new"), at=4)
    assert model.effects.means["new"] == pytest.approx(np.mean(predicted))


@pytest.mark.parametrize("sites", [SITES, {"only": TABLE.drop(columns="site")}], ids=["masked", "one site"])
def test_risks_at_a_time_are_within_a_hundredth_of_the_pooled_curves_where_follow_up_differs(tmp_path, sites):
    model = silofit.fit(SITES, **ENDED, family="flexible", out=tmp_path / "model")
    (policy := tmp_path / "policy.toml").write_text("one_row_each = true")
    found = silofit.validate(tmp_path / "model", sites, at=4, policy=policy)
    pooled = found[found.site == "all"].set_index("statistic").estimate

    years, ended = TABLE.years.to_numpy(), TABLE.ended.to_numpy()
    risk = 1 - np.asarray(model.predict(TABLE, at=4))
    is_case, lasted = (ended == 1) & (years <= 4), years > 4
    weights = (is_case | lasted) / kaplan_meier(years, 1 - ended, np.minimum(years, 4))
    observed = 1 - kaplan_meier(years, ended, 4)
    expected = {
        "observed": observed,
        "observed_expected": observed / risk.mean(),
        "brier": np.mean(weights * (is_case - risk) ** 2),
        "auc": np.average((risk[is_case, None] > risk[lasted]).mean(axis=1), weights=weights[is_case]),
    }
    assert pooled[list(expected)].to_dict() == pytest.approx(expected, abs=0.01)
    for threshold, benefit, _ in found.attrs["decision_curve"]:
        worth = np.where(is_case, 1, -threshold / (1 - threshold))
        assert benefit == pytest.approx(np.mean(weights * worth * (risk > threshold)), abs=0.03)
    assert len(found.attrs["calibration"]) == 10
    assert "observed" not in set(found[found.site == "east"].statistic)  # nobody there is followed for so long


def test_leaving_a_site_out_judges_its_risks_by_the_fit_without_it():
    lines = guarded(**ENDED, family="flexible", leave_site_out=True, at=2).performance.lines
    found = {line.statistic: line.estimate for line in lines if line.site == "west"}
    west = SITES["west"]
    others = silofit.fit({name: SITES[name] for name in ("east", "north")}, **ENDED, family="flexible")
    assert found["expected"] == pytest.approx(1 - np.mean(others.predict(west, at=2)), abs=0.005)
    assert found["observed"] == pytest.approx(1 - kaplan_meier(west.years.to_numpy(), west.ended.to_numpy(), 2))


def test_a_cox_model_has_an_auc_at_a_time_and_says_why_it_has_no_more():
    model = guarded(**ENDED, leave_site_out=True, at=2)
    statistics = {line.statistic for line in model.performance.lines}
    assert "auc" in statistics
    assert "brier" not in statistics
    assert any("predicts no risk" in note for note in model.notes)


def test_one_or_two_who_are_censored_before_the_time_are_taken_to_have_lasted(tmp_path):
    table = TABLE.assign(years=TABLE.years.where(TABLE.ended == 1, 20.0))
    table.loc[table.index[table.ended == 0][0], "years"] = 1.0
    (policy := tmp_path / "policy.toml").write_text("one_row_each = true")
    silofit.fit(table, site_column="site", **ENDED, family="flexible", out=tmp_path / "model")
    found = silofit.validate(tmp_path / "model", table, site_column="site", at=2, policy=policy)
    observed = found[(found.site == "all") & (found.statistic == "observed")].estimate.item()
    assert observed == pytest.approx(((table.ended == 1) & (table.years <= 2)).mean(), rel=1e-12)


def test_a_standardised_rate_has_fay_and_feuers_interval_from_a_file_as_a_spreadsheet_saves_it(tmp_path):
    (tmp_path / "people.csv").write_text("Standard population\n\nFrom;Population\n0;7000\n2;2000\n4;1000\n")
    (study := tmp_path / "study.toml").write_text(
        'rates = "Surv(years, ended) ~ arm"\nstandard = "people.csv"\nbands = [0, 2]\nper = 100'
    )
    assert read_study(study).only_job.options.standard == "0=7000,2=2000,4=1000"
    rates = silofit.fit(SITES, config=study, out=tmp_path / "out")
    new = TABLE[TABLE.arm == "new"]
    events = np.array([new.ended[new.years <= 2].sum(), new.ended[new.years > 2].sum()])
    weights = np.array([70, 30]) / [np.minimum(new.years, 2).sum(), np.maximum(new.years - 2, 0).sum()]
    rate, variance, most = weights @ events, weights**2 @ events, weights.max()
    low = gamma.ppf(0.025, rate**2 / variance, scale=variance / rate)
    high = gamma.ppf(0.975, (rate + most) ** 2 / (variance + most**2), scale=(variance + most**2) / (rate + most))
    [total] = rates[(rates.group == "new") & rates["from"].isna()].to_numpy()
    assert list(total[-3:]) == pytest.approx([rate, low, high])
    headings = "group,from,to,events,person_time,estimate,conf.low,conf.high,standardised"
    assert (tmp_path / "out" / "rates.csv").read_text().startswith(headings)


def test_a_band_with_one_or_two_events_is_refused_before_any_sum():
    last = np.sort(TABLE.years[TABLE.ended == 1])[-3]
    wiring = Wiring(SITES, ONE_EACH)
    with pytest.raises(InputError, match=r"too few events after .*Use fewer --bands"):
        wiring.fit(target=None, rates="Surv(years, ended) ~ 1", bands=[last])
    assert not wiring.sent_sums()


def test_a_status_whose_censored_level_is_not_plain_is_judged_by_its_agreed_levels():
    last = np.sort(TABLE.years[TABLE.ended == 1])[-3]
    sites = {name: rows.assign(ended=rows.ended + 1) for name, rows in SITES.items()}
    with pytest.raises(InputError, match="too few events after"):
        Wiring(sites, ONE_EACH).fit(target=None, rates="Surv(years, ended) ~ 1", bands=[last])


def test_an_approval_binds_the_bands():
    job = {"target": None, "rates": "Surv(years, ended) ~ arm"}
    wiring = Wiring(SITES, ONE_EACH)
    approved = wiring.folder(**job, bands=[2]).study
    wiring.approve_only(approved)
    assert wiring.fit(**job, bands=[2]).rates
    session = wiring.session(**job, bands=[2])
    with pytest.raises(InputError, match="no part of a study that the site has approved"):
        CountRates(replace(session.job.analysis, cuts=(2.5,))).run(session)


FINE_GRAY = {"formula": "Surv(years, cause) ~ arm + age", "family": "fine-gray", "event": "relapse"}
GEE = {"formula": "ended ~ arm + age", "family": "binomial", "cluster": "patient", "correlation": "exchangeable"}


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (FINE_GRAY | {"event": None}, "Name the cause of interest"),
        (FINE_GRAY | {"formula": "Surv(years, ended) ~ arm", "event": "1"}, "Nothing competes"),
        (FINE_GRAY | {"formula": 'Surv(years, cause == "death") ~ arm'}, "this is a condition"),
        (FINE_GRAY | {"exposure": "arm", "at": 3}, "give --family flexible and --competing"),
        (FINE_GRAY | {"competing": "death"}, "every level competes"),
        (BY_CAUSE | {"event": "death", "competing": "death"}, "A level has one meaning"),
        (BY_CAUSE | {"event": "death", "competing": "relaps"}, "would count relapse as censored"),
        (
            BY_CAUSE | {"event": "death", "censored": "censored,relapse", "competing": "stroke"},
            "--competing names 'stroke'",
        ),
        (ENDED | {"bands": [2]}, "--bands is for --rates, or for a Cox model with an --exposure"),
        (ENDED | {"exposure": "arm", "bands": [50]}, "no event in the period that starts at 50"),
        ({"rates": "Surv(years, ended) ~ arm", "standard": "0=1,3=1", "bands": [2]}, "A band starts at 2"),
        (GEE | {"cluster": "site"}, "needs an exact fit with --cluster COLUMN"),
        ({"formula": "years ~ age", "family": "tweedie"}, "needs --power"),
    ],
)
def test_what_cannot_work_is_refused_by_name(job, words):
    with pytest.raises(InputError, match=words):
        Wiring(SITES).fit(target=None, **job)


@pytest.mark.parametrize(
    "job",
    [
        FINE_GRAY | {"univariable": True},
        GEE,
        ENDED | {"exposure": "arm", "bands": [2]},
        ENDED | {"family": "flexible", "leave_site_out": True, "at": 2},
        BY_CAUSE | {"event": "relapse", "competing": "death", "exposure": "arm", "at": 3},
        {"rates": "Surv(years, ended) ~ arm", "bands": [2]},
    ],
    ids=["fine-gray", "gee", "periods", "risks", "competing", "rates"],
)
def test_a_run_that_is_killed_near_its_end_resumes_to_the_same_result(tmp_path, job):
    whole = Wiring(SITES, ONE_EACH)
    expected = whole.fit(target=None, **job)
    wiring = Wiring(SITES, ONE_EACH, meddle=dying_after(len(whole.log) - 8))
    with pytest.raises(Killed):
        wiring.fit(target=None, out=tmp_path, **job)
    wiring.meddle = None
    resumed = wiring.fit(target=None, out=tmp_path, resume=True, **job)
    assert load_result(tmp_path).stored() == resumed.stored()
    assert resumed.model_dump(exclude={"exchanges", "competing"}) == expected.model_dump(
        exclude={"exchanges", "competing"}
    )


@pytest.mark.parametrize("unit", [1, 0.5, 1 / 12])
def test_with_whole_times_a_censoring_comes_after_the_events_at_its_time(tmp_path, unit):
    table = TABLE.assign(years=np.ceil(TABLE.years / unit) * unit)
    (policy := tmp_path / "policy.toml").write_text("one_row_each = true")
    silofit.fit(table, site_column="site", **ENDED, family="flexible", baseline_df=2, out=tmp_path / "model")
    found = silofit.validate(tmp_path / "model", table, site_column="site", at=5, policy=policy)
    observed = found[(found.site == "all") & (found.statistic == "observed")].estimate.item()
    times = np.unique(table.years[table.years <= 5])
    hazards = [table.ended[table.years == time].sum() / (table.years >= time).sum() for time in times]
    assert observed == pytest.approx(1 - np.prod(1 - np.array(hazards)), abs=0.005)


def test_a_band_that_one_person_leaves_is_refused_since_its_time_at_risk_would_show_when():
    table = TABLE.assign(years=TABLE.years.where(~TABLE.years.between(1, 2), 2.5))
    table.loc[table.index[table.ended == 0][0], "years"] = 1.6183
    sites = {name: rows.drop(columns="site") for name, rows in table.groupby("site")}
    with pytest.raises(InputError, match="too few people enter or leave from 1 to 2"):
        Wiring(sites, ONE_EACH).fit(target=None, rates="Surv(years, ended) ~ 1", bands=[1, 2])


def test_beside_an_exposure_the_time_is_not_that_of_the_validation():
    model = guarded(**ENDED, family="flexible", exposure="arm", leave_site_out=True, at=2)
    assert {line.statistic for line in model.performance.lines} <= {"n", "events", "concordance", "calibration_slope"}


def test_a_study_gives_its_bands_to_rates_alone_and_its_time_to_validations(tmp_path):
    (study := tmp_path / "study.toml").write_text(
        """bands = [0, 2]
        at = 3
        [[analysis]]
        name = "rates"
        rates = "Surv(years, ended) ~ arm"
        [[analysis]]
        name = "model"
        formula = "Surv(years, ended) ~ arm"
        family = "flexible"
        exposure = "arm"
        [[analysis]]
        name = "check"
        validate = "model"
        """
    )
    options = {name: job.options for name, job in read_study(study).analyses.items()}
    assert options["rates"].bands
    assert not options["model"].bands
    assert options["check"].at == 3


def with_one_death(**job):
    table = TABLE.assign(cause=TABLE.cause.replace("death", "censored"))
    table.loc[0, "cause"] = "death"
    sites = {name: rows.drop(columns="site") for name, rows in table.groupby("site")}
    return Wiring(sites, ONE_EACH).fit(target=None, **job)


def test_a_cause_that_is_too_rare_to_be_named_stops_the_curves_with_a_cure_that_works():
    job = {"curves": "Surv(years, cause) ~ arm"}
    with pytest.raises(InputError, match=r"too few people to be named\. Give --event"):
        with_one_death(**job, censored="censored")
    assert with_one_death(**job, event="relapse").events == (TABLE.cause[1:] == "relapse").sum()


def test_there_is_no_test_of_incidence_beside_a_withheld_cause():
    curves = with_one_death(curves='Surv(years, factor(cause, levels = c("censored", "relapse", "death"))) ~ arm')
    assert list(curves.log_rank) == ["relapse"]
    assert not curves.fine_gray


def test_a_curve_of_one_column_keeps_its_estimate():
    table = model_table("", guarded(formula="Surv(years, ended) ~ ns(age, 1)"))
    assert "see the figure" not in str(table)


def test_restricted_means_are_compared_with_the_reference_level():
    curves = guarded(curves="Surv(years, ended) ~ arm", times=[2], reference="arm=new")
    assert [(against, line.term) for _, against, line in curves.restricted_means() if against] == [("new", "control")]
