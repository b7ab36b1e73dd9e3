"""Survival curves against survfit and statsmodels, masked and under the default policy."""

import numpy as np
import pandas as pd
import pytest
from statsmodels.duration.survfunc import CumIncidenceRight, SurvfuncRight

import silofit
from silofit_common.results.loading import load_result
from support.followed import cohort, fit_guarded, guarded


def at(oracle_times, values, times, first):
    return np.append(first, values)[np.searchsorted(oracle_times, times, "right")]


def test_the_curves_their_bands_and_their_medians_are_survfits(tmp_path):
    fit_guarded(cohort(), curves="Surv(time, died) ~ arm", times=[180, 365], out=tmp_path)
    lines, result = pd.read_csv(tmp_path / "curves.csv"), load_result(tmp_path)
    assert list(lines) == ["group", "time", "at_risk", "events", "estimate", "conf.low", "conf.high"]
    for arm, own in lines.groupby("group"):
        rows = cohort()[cohort().arm == arm]
        oracle = SurvfuncRight(rows.time, rows.died)
        np.testing.assert_allclose(own.estimate, at(oracle.surv_times, oracle.surv_prob, own.time, 1), atol=0.005)
        assert len(own) > 25 and list(own.at_risk) == [(rows.time > each).sum() for each in own.time]
    # x = summary(survfit(Surv(time, died) ~ arm, cohort), times = c(180, 365)); cbind(x$surv, x$lower, x$upper)
    wanted = [
        [0.650061417, 0.361947201, 0.73097244, 0.494821186],
        [0.604042093, 0.312188831, 0.690691754, 0.446695202],
        [0.699586751, 0.419636334, 0.773602269, 0.54813216],
    ]
    np.testing.assert_allclose(lines.query("time in (180, 365)").iloc[:, 4:].T, wanted, atol=0.002)
    # quantile(survfit(...), 0.5), and the same of Surv(time, 1 - died) ~ 1
    medians = [*(each.median[0] for each in result.curves), result.median_follow_up]
    assert medians == pytest.approx([263, 364, 483], rel=0.03)
    assert "Number at risk" in (tmp_path / "curves.svg").read_text()


def test_the_log_rank_test_is_the_stratified_survdiff():
    # survdiff(Surv(time, died) ~ stage + strata(site), cohort)$chisq
    [test] = fit_guarded(cohort(), curves="Surv(time, died) ~ stage").log_rank.values()
    assert (test.statistic, test.df) == (pytest.approx(53.213983), [2])


def test_late_entry_keeps_people_out_until_they_enter():
    [curve] = fit_guarded(table := cohort(), curves="Surv(entry, time, died) ~ 1").curves
    oracle = SurvfuncRight(table.time, table.died, entry=table.entry + 0.5)
    times, at_risk, _, estimates, *_ = zip(*curve.points, strict=True)
    np.testing.assert_allclose(estimates, at(oracle.surv_times, oracle.surv_prob, times, 1), atol=0.005)
    assert list(at_risk) == [((table.entry <= each) & (table.time > each)).sum() for each in times]


def test_competing_causes_get_aalen_and_johansens_cumulative_incidence():
    table = cohort()
    oracle = CumIncidenceRight(table.time, table.cause)
    for place, curve in enumerate(fit_guarded(table, curves="Surv(time, cause) ~ 1").curves):
        times, _, _, estimates, _, highs = map(np.array, zip(*curve.points[1:-1], strict=True))
        errors = np.log(highs / estimates, where=estimates > 0, out=0 * highs) * estimates / 1.96
        np.testing.assert_allclose(estimates, at(oracle.times, oracle.cinc[place], times, 0), atol=0.005)
        wanted = at(oracle.times, oracle.cinc_se[place], times, 0)
        np.testing.assert_allclose(errors[:-2], wanted[:-2], atol=0.001)
        np.testing.assert_allclose(errors[-2:], wanted[-2:], rtol=0.1)  # the last step is long, and few are left
        assert curve.cause == str(place + 1)


@pytest.mark.parametrize("secure", ["on", "off"])
def test_no_step_that_reaches_the_server_has_one_or_two_people(secure, monkeypatch):
    from silofit_server.analyses import curves

    seen, counted = [], curves._Counted
    monkeypatch.setattr(curves, "_Counted", lambda request, sums: seen.append(sums) or counted(request, sums))
    table = cohort() if secure == "on" else cohort().query("site < 'e'")
    result = guarded(table).fit(target=None, curves="Surv(time, died) ~ arm", secure=secure)
    assert not np.isin(seen[0]["counts"], (1, 2)).any() and seen[0]["counts"].sum() > 800 and len(result.curves) == 2


def test_without_guards_the_published_steps_still_have_three_people_and_numbers_make_groups():
    lines = silofit.fit(cohort(), site_column="site", curves="Surv(time, died) ~ grade")
    censored = -lines.groupby("group").at_risk.diff() - lines.events
    assert list(lines.group.unique()) == list("1234") and not {1, 2} & {*lines.events, *censored}


def test_a_group_with_one_censoring_has_a_curve_up_to_it():
    table = cohort().assign(died=lambda rows: np.where(rows.arm == "new", rows.time != rows.time.max(), rows.died))
    table.loc[table.query("arm == 'new'").time.sub(400).abs().idxmin(), "died"] = 0
    new = fit_guarded(table, curves="Surv(time, died) ~ arm").curves[1]
    assert 350 <= new.points[-1].time < 410 and new.points[-1].at_risk >= 3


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
