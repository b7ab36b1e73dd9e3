"""Survival curves against survfit and statsmodels: exact without guards, and grouped under the default policy."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from statsmodels.duration.survfunc import CumIncidenceRight, SurvfuncRight

import silofit
from silofit_client.gate.policy import Policy
from silofit_common.results.loading import load_result
from silofit_common.statistics.curves import ExactPassages
from silofit_server.analyses import curves as drawing
from silofit_server.report.summary import summary_text
from support.followed import cohort, fit_guarded, guarded, in_periods
from support.wiring import Wiring

BY_ARM = "Surv(time, died) ~ arm"


def unguarded(table, **job):
    return Wiring({name: rows.drop(columns="site") for name, rows in table.groupby("site")}).fit(target=None, **job)


def at(oracle_times, values, times, first):
    return np.append(first, values)[np.searchsorted(oracle_times, times, "right")]


def true_survival(rows, times):
    oracle = SurvfuncRight(rows.time, rows.died)
    return at(oracle.surv_times, oracle.surv_prob, times, 1)


def n_risk(curve, time):
    return curve.n_risk[curve.points.index(curve.at(time))]


@pytest.fixture
def opened(monkeypatch):
    """The totals of each grouped answer that the server opens."""
    seen, read = [], drawing.grouped_passages
    monkeypatch.setattr(drawing, "grouped_passages", lambda *given: seen.append(given[1]) or read(*given))
    return seen


def test_without_guards_the_curves_their_bands_and_their_medians_are_survfits(tmp_path):
    result = unguarded(cohort(), curves=BY_ARM, times=[180, 365], out=tmp_path)
    lines = pd.read_csv(tmp_path / "curves.csv")
    assert list(lines) == ["group", "time", "at_risk", "events", "estimate", "conf.low", "conf.high", "n.risk"]
    for arm, own in lines.groupby("group"):
        rows = cohort()[cohort().arm == arm]
        np.testing.assert_allclose(own.estimate, true_survival(rows, own.time), atol=1e-12)
        assert set(own.time) >= set(rows.time)
        assert list(own.at_risk) == [(rows.time > each).sum() for each in own.time]
        assert list(own["n.risk"]) == [(rows.time >= each).sum() for each in own.time]
    # x = summary(survfit(Surv(time, died) ~ arm, cohort), times = c(180, 365)); cbind(x$surv, x$lower, x$upper)
    wanted = [
        [0.650061417, 0.361947201, 0.73097244, 0.494821186],
        [0.604042093, 0.312188831, 0.690691754, 0.446695202],
        [0.699586751, 0.419636334, 0.773602269, 0.54813216],
    ]
    np.testing.assert_allclose(lines.query("time in (180, 365)").iloc[:, 4:7].T, wanted, atol=1e-8)
    # summary(survfit(...))$table, and the same of Surv(time, 1 - died) ~ 1
    assert [each.median for each in result.curves] == [(263, 231, 299), (364, 327, 420)]
    assert result.median_follow_up == 483
    assert result.approximate is None
    assert "≈" not in summary_text(result)


def test_without_guards_late_entry_and_competing_causes_are_survfits():
    [curve] = unguarded(cohort(), curves="Surv(entry, time, died) ~ 1", times=[180, 365]).curves
    # x = summary(survfit(Surv(entry, time, died) ~ 1, cohort), times = c(180, 365)); x$surv, x$lower, x$upper, x$n.risk
    wanted = [[0.618474117, 0.360447094], [0.582948939, 0.325577564], [0.656164215, 0.399051169]]
    np.testing.assert_allclose(np.transpose([curve.at(180)[3:], curve.at(365)[3:]]), wanted, atol=1e-8)
    assert [n_risk(curve, 180), n_risk(curve, 365)] == [427, 217]

    causes = unguarded(cohort(), curves="Surv(time, cause) ~ 1", times=[180, 365]).curves
    # The same of Surv(time, factor(cause)) ~ 1, with x$pstate
    wanted = [
        [0.21356389, 0.410543171, 0.0928251916, 0.155169069],
        [0.18737294, 0.375805786, 0.0750908591, 0.131212538],
        [0.243415805, 0.448491485, 0.114747871, 0.183499536],
    ]
    found = [each.at(time)[3:] for each in causes for time in (180, 365)]
    np.testing.assert_allclose(np.transpose(found), wanted, atol=1e-8)


def test_a_curve_that_rests_at_one_half_has_its_median_in_the_middle_of_the_rest():
    table = pd.DataFrame({"site": list("ab") * 5, "time": [1, 2, 3, 4, 6, 7, 8, 9, 10, 11], "died": 1})
    [curve] = unguarded(table, curves="Surv(time, died) ~ 1").curves
    assert curve.median[0] == 6.5  # median(survfit(...))
    assert curve.points[-1][3:] == (0, None, None)


def test_under_guards_the_curves_are_near_survfits_and_say_that_they_are_approximate(tmp_path):
    fit_guarded(cohort(), curves=BY_ARM, times=[180, 365], out=tmp_path)
    result = load_result(tmp_path)
    for curve in result.curves:
        rows = cohort()[cohort().arm == curve.group]
        asked = [curve.at(180).estimate, curve.at(365).estimate]
        np.testing.assert_allclose(asked, true_survival(rows, [180, 365]), atol=0.005)
        assert true_survival(rows, curve.median[0]) == pytest.approx(0.5, abs=0.02)
        assert curve.points[-1].at_risk == 0
        assert curve.points[-1].time >= rows.time.nlargest(6).min()
    # summary(survfit(Surv(time, died) ~ arm, cohort), times = c(180, 365))$n.risk
    assert [n_risk(curve, time) for curve in result.curves for time in (180, 365)] == [229, 88, 295, 148]
    assert result.median_follow_up == pytest.approx(483, rel=0.03)
    assert "A figure with ≈ is approximate" in " ".join(summary_text(result).split())
    assert "The steps are approximate" in (tmp_path / "curves.svg").read_text()


def test_under_guards_a_number_at_risk_is_exact_or_is_not_given():
    table = cohort(150)
    for curve in fit_guarded(table, curves=BY_ARM).curves:
        times = table.time[table.arm == curve.group]
        exact = {point.time: count for point, count in zip(curve.points, curve.n_risk, strict=True) if count}
        assert len(exact) > 2
        assert exact == {time: (times >= time).sum() for time in exact}


def test_a_median_among_early_deaths_is_found_though_others_live_for_years():
    random = np.random.default_rng(0)
    time = np.where(random.random(300) < 0.65, random.integers(1, 7, 300), random.integers(30, 3000, 300))
    table = pd.DataFrame({"site": list("abc") * 100, "time": time, "died": 1 * (time < 2000)})
    table.loc[table.time.idxmin(), "died"] = 0  # one early censoring
    [curve] = fit_guarded(table, curves="Surv(time, died) ~ 1").curves
    assert curve.median[0] == SurvfuncRight(table.time, table.died).quantile(0.5) == 6


def test_visits_every_six_months_keep_their_times():
    table = cohort().assign(time=lambda rows: 6 * np.ceil(rows.time / 182))
    [curve] = fit_guarded(table, curves="Surv(time, died) ~ 1").curves
    assert curve.median[0] == 12
    assert [each.time for each in curve.points if each.events] == [6, 12, 18, 24, 30]


@pytest.mark.parametrize("seed", range(5))
def test_a_small_arm_has_a_median_within_four_of_its_own_steps(seed):
    table = cohort(68, seed)[8:]
    for curve in fit_guarded(table, curves=BY_ARM).curves:
        rows = table[table.arm == curve.group]
        median = SurvfuncRight(rows.time, rows.died).quantile(0.5)
        at_risk = (rows.time >= median).sum()
        if at_risk >= 10:
            assert true_survival(rows, curve.median[0]) == pytest.approx(0.5, abs=4 * 0.5 / at_risk)
        assert curve.points[-1].at_risk == 0


@pytest.mark.parametrize("fit", [unguarded, fit_guarded])
def test_those_who_are_censored_on_the_last_day_are_at_risk_on_it(fit, tmp_path):
    table = cohort().assign(died=lambda rows: rows.died * (rows.time < 30), time=lambda rows: rows.time.clip(upper=30))
    result = fit(table, curves=BY_ARM, times=[30], out=tmp_path)
    wanted = table[table.time == 30].groupby("arm").size().tolist()
    assert [n_risk(curve, 30) for curve in result.curves] == wanted
    assert f">{wanted[0]}<" in (tmp_path / "curves.svg").read_text()
    assert "not reached" in summary_text(result)


def test_under_guards_late_entry_keeps_people_out_until_they_enter():
    [curve] = fit_guarded(cohort(), curves="Surv(entry, time, died) ~ 1", times=[180, 365]).curves
    assert [curve.at(180).estimate, curve.at(365).estimate] == pytest.approx([0.618474117, 0.360447094], abs=0.005)
    assert [n_risk(curve, 180), n_risk(curve, 365)] == [427, 217]


def test_under_guards_cumulative_incidence_follows_an_early_rise():
    table = cohort().assign(time=lambda rows: np.where(rows.index % 12 == 0, rows.index % 5 + 1, rows.time))
    oracle = CumIncidenceRight(table.time, table.cause)
    times = [5, 30, 180, 365]
    for place, curve in enumerate(fit_guarded(table, curves="Surv(time, cause) ~ 1", times=times).curves):
        _, _, _, estimates, _, highs = np.transpose([curve.at(time) for time in times])
        np.testing.assert_allclose(estimates, at(oracle.times, oracle.cinc[place], times, 0), atol=0.005)
        errors = np.log(highs / estimates) * estimates / 1.96
        np.testing.assert_allclose(errors, at(oracle.times, oracle.cinc_se[place], times, 0), atol=0.001)
        assert curve.cause == str(place + 1)


@pytest.mark.parametrize("fit", [unguarded, fit_guarded])
def test_splitting_follow_up_into_rows_changes_no_curve(fit):
    whole = fit(cohort(), curves=BY_ARM, times=[100, 365])
    split = fit(in_periods(cohort()).drop(columns="id"), curves="Surv(start, time, died) ~ arm", times=[100, 365])
    for one, other in zip(whole.curves, split.curves, strict=True):
        np.testing.assert_allclose([other.at(100), other.at(365)], [one.at(100), one.at(365)], atol=0.002)


def test_the_log_rank_test_is_the_stratified_survdiff():
    # survdiff(Surv(time, died) ~ stage + strata(site), cohort)$chisq
    [test] = fit_guarded(cohort(), curves="Surv(time, died) ~ stage").log_rank.values()
    assert (test.statistic, test.df) == (pytest.approx(53.213983), [2])


def test_groups_that_nearly_follow_the_sites_get_no_log_rank_test():
    table = cohort().assign(arm=lambda rows: np.where((rows.site == "a") | (rows.index < 12), "new", "control"))
    result = unguarded(table, curves=BY_ARM)
    assert not result.log_rank
    assert "nearly everybody at a site is in the same group" in result.why_no_log_rank


@pytest.mark.parametrize("secure", ["on", "off"])
def test_no_count_that_reaches_the_server_is_of_one_or_two_people(secure, opened):
    table = cohort() if secure == "on" else cohort().query("site < 'e'")
    wiring = guarded(table)
    wiring.fit(target=None, curves=BY_ARM, secure=secure)
    [sums] = opened
    assert not np.isin(sums["counts"], (1, 2)).any()
    assert sums["counts"].sum() == len(table)
    assert ExactPassages.route not in wiring.routes()


def test_a_guarded_site_keeps_its_times_even_if_the_server_asks_for_them():
    wiring = guarded(cohort().query("site < 'e'"), min_level_rows=1)
    result = wiring.fit(target=None, curves=BY_ARM, secure="on")
    answers = [each.answered["clear"] for each in wiring.log if each.route == ExactPassages.route]
    assert [ExactPassages.clear.unpack(each).lines for each in answers] == [None] * 4
    assert result.approximate


def test_somebody_with_many_events_does_not_make_a_group_of_three(opened):
    """Four people have all the events, so those can only be given together."""
    table = cohort().query("site < 'e'").assign(id=lambda rows: rows.index, start=0, died=0)
    again = [{"site": site, "id": -1, "start": n, "time": n + 1, "died": 1} for site in "abcd" for n in range(40)]
    table = pd.concat([table, pd.DataFrame(again)])[["site", "id", "start", "time", "died"]]
    guarded(table, person="id").fit(target=None, curves="Surv(start, time, died) ~ 1", secure="on")
    events = opened[0]["counts"][0, 1]
    assert events[events > 0].tolist() == [160]


@pytest.mark.parametrize("censored", [1, 3])
@pytest.mark.parametrize("levels", [(0, 1), (1, 2), ("alive", "dead")], ids=str)
def test_a_cohort_in_which_hardly_anybody_is_censored_has_a_curve(censored, levels, opened):
    table = cohort().query("site < 'd'").assign(died=1)
    table.loc[table.groupby("site").head(1).index[:censored], "died"] = 0
    [curve] = fit_guarded(table.assign(died=np.array(levels)[table.died]), curves="Surv(time, died) ~ 1").curves
    assert true_survival(table, curve.median[0]) == pytest.approx(0.5, abs=0.02)
    assert (curve.points[0].at_risk, curve.points[-1].at_risk) == (len(table), 0)
    assert sum(each.events for each in curve.points) == len(table) - censored
    assert opened[0]["times"][0, 0].any() == (censored == 3)  # one censoring has no time of its own


def test_a_lone_censoring_is_not_the_remainder_of_the_total_follow_up(opened):
    table = cohort().query("site < 'd'").assign(died=1, time=lambda rows: np.minimum(rows.time, 150))
    table.loc[table.index[0], ["time", "died"]] = 47, 0
    result = fit_guarded(table, curves="Surv(time, died) ~ 1")
    assert result.person_time - opened[0]["times"].sum() == pytest.approx(0, abs=0.1)


def test_one_stricter_site_makes_the_groups_larger_at_all_the_sites(opened):
    table = cohort().query("site < 'd'").groupby("site").head(50)
    wiring = replace(guarded(table), policies={"a": Policy(min_level_rows=10)})
    [curve] = wiring.fit(target=None, curves="Surv(time, died) ~ 1", secure="on", times=[365]).curves
    counts = opened[0]["counts"]
    assert counts[counts > 0].min() >= 10
    assert curve.at(365).estimate == pytest.approx(true_survival(table, 365), abs=0.05)


def test_an_arm_with_two_deaths_is_withheld_in_other_words_than_a_median_that_is_not_reached(opened):
    table = cohort().assign(died=lambda rows: rows.died * np.where(rows.arm == "new", False, rows.time < 100))
    table.loc[table.query("arm == 'new'").index[-2:], "died"] = 1
    result = fit_guarded(table, curves=BY_ARM, times=[365])
    [medians] = [line.split(None, 2)[2] for line in summary_text(result).splitlines() if line.startswith("Median")]
    assert medians.split("  ")[0] == "not reached"
    assert medians.endswith("withheld")
    assert len(result.curves[1].points) == 1
    assert not opened[0]["counts"][1, 1].any()


def test_numbers_make_groups():
    lines = silofit.fit(cohort(), site_column="site", curves="Surv(time, died) ~ grade")
    assert list(lines.group.unique()) == list("1234")


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ({"curves": "time ~ arm"}, "--curves takes Surv"),
        ({"curves": "Surv(time, died) ~ arm + stage"}, "one category"),
        ({"curves": "Surv(time, died) ~ age"}, "at most 8 groups"),
        ({"curves": "Surv(time, died) ~ arm", "l2": 1}, "takes no --l2"),
        ({"curves": "Surv(time, died) ~ arm", "times": [-1]}, "--times"),
        ({"formula": "Surv(time, died) ~ arm", "times": [365]}, "--times is for --curves"),
    ],
)
def test_what_cannot_be_drawn_is_refused_by_name(job, words):
    with pytest.raises(silofit.InputError, match=words):
        silofit.fit(cohort(), site_column="site", **job)


def test_a_guarded_curve_does_not_fall_to_0_where_the_last_person_is_censored():
    """The censorings' last group has its mean time before that of the last deaths."""
    table = pd.DataFrame({"time": [*range(1, 58), *range(300, 361, 10)], "site": np.resize([*"abc"], 64)})
    table["died"] = 1 * ~table.time.isin([*range(5, 58, 5), 360])
    [curve] = fit_guarded(table, curves="Surv(time, died) ~ 1").curves
    last = curve.points[-1]
    assert 0 < last.estimate == pytest.approx(true_survival(table, last.time), abs=0.03)
