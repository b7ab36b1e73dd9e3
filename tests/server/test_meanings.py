"""A result never rests on a guess. A meaning is stated, or the run stops with a cure that works."""

import numpy as np
import pandas as pd
import pyreadstat
import pytest

import silofit
from silofit.study_files import read_study
from silofit_common.spec.job import make_job
from silofit_common.spec.meaning import meaning_of
from silofit_server.report.summary import summary_text
from support.followed import cohort, fit_guarded, guarded, run_guarded, treated_by_choice
from support.wiring import Killed, dying_after

COX = "Surv(time, status) ~ age + arm + stage"
ARM = -0.50744467  # coef(coxph(Surv(time, died) ~ age + arm + stage + strata(site), cohort))["armnew"]


def with_status(censored, event):
    """`censored` may be several levels, which take turns."""
    others = np.resize(np.atleast_1d(censored), len(cohort()))
    return cohort().assign(status=np.where(cohort().died, event, others))


def fit(table, **job):
    return silofit.fit(table, site_column="site", **job)


def study_in(folder, text):
    (folder / "study.toml").write_text(text)
    return read_study(folder / "study.toml")


@pytest.mark.parametrize(
    ("censored", "event"),
    [
        ("Discharged", "Died"),
        ("Progression free", "Progressed"),
        ("No death", "Death"),
        ("latent", "active"),
        (["Alive", "Lost to follow-up"], "Dead"),
        ([1, 2], 0),
        (5, 7),
    ],
    ids=str,
)
def test_a_status_that_does_not_say_what_the_event_is_stops_and_each_cure_works(censored, event):
    table = with_status(censored, event)
    with pytest.raises(silofit.InputError, match=f'--event "{event}"'):
        fit(table, formula=COX)
    named = fit_guarded(table, COX, event=event)
    assert named.coefficients["arm=new"] == pytest.approx(ARM)
    assert f"The event is status = {event}." in summary_text(named)
    by_the_others = fit_guarded(table, COX, censored=",".join(map(str, np.atleast_1d(censored))))
    assert by_the_others.coefficients["arm=new"] == pytest.approx(ARM)


@pytest.mark.parametrize("levels", [("no", "yes"), ("N", "Y"), ("Alive", "Aborted"), ("censored", "Abscess")], ids=str)
def test_words_that_can_only_mean_no_event_need_no_option(levels):
    assert fit(with_status(*levels), formula=COX).coefficients["arm=new"] == pytest.approx(ARM)


def test_a_stored_order_states_the_event_and_the_alphabet_does_not():
    table = with_status("Discharged", "Died")
    chosen = table.assign(status=pd.Categorical(table.status, ["Discharged", "Died"]))
    assert fit(chosen, formula=COX).coefficients["arm=new"] == pytest.approx(ARM)
    with pytest.raises(silofit.InputError, match="do not say what the event is"):
        fit(table.assign(status=pd.Categorical(table.status)), formula=COX)


def in_spss(folder, table, labels):
    pyreadstat.write_sav(table, folder / "all.sav", variable_value_labels={"status": labels})
    return folder / "all.sav"


@pytest.mark.parametrize("first", [0, 1])
def test_stored_codes_decide_before_their_labels(first, tmp_path):
    path = in_spss(tmp_path, with_status(first, first + 1), {first: "latent", first + 1: "active"})
    assert fit(path, formula=COX).coefficients["arm=new"] == pytest.approx(ARM)


def test_codes_that_would_make_the_living_the_events_stop(tmp_path):
    path = in_spss(tmp_path, with_status(2, 1), {1: "dead", 2: "alive"})
    with pytest.raises(silofit.InputError, match='--event "dead"'):
        fit(path, formula=COX)
    assert fit(path, formula=COX, event="dead").coefficients["arm=new"] == pytest.approx(ARM)


def test_a_stored_first_level_that_nobody_has_does_not_pass_its_meaning_to_the_second(tmp_path):
    path = in_spss(tmp_path, with_status(1, 2), {0: "ongoing", 1: "relapse", 2: "death"})
    with pytest.raises(silofit.InputError, match='--censored ""'):
        fit(path, curves="Surv(time, status) ~ 1")


def test_a_filter_that_leaves_only_the_1_of_a_status_of_1_and_2_leaves_no_events():
    with pytest.raises(silofit.InputError, match="no events"):
        fit(with_status(1, 2), formula=COX, where="died == 0")


def test_lost_to_follow_up_is_no_competing_cause():
    table = with_status(["Alive", "Lost to follow-up"], "Dead")
    job = {"curves": "Surv(time, status) ~ 1", "times": [365]}
    with pytest.raises(silofit.InputError, match="--censored"):
        fit(table, **job)
    wanted = fit(table, curves="Surv(time, died) ~ 1", times=[365])
    pd.testing.assert_frame_equal(fit(table, censored="Alive,Lost to follow-up", **job), wanted)
    pd.testing.assert_frame_equal(fit(table, event="Dead", **job), wanted)
    with pytest.raises(silofit.InputError, match="--censored names Lost, which no row has"):
        fit(table, censored="Alive,Lost", **job)


@pytest.mark.parametrize(
    ("levels", "job"),
    [
        (("discharged", "died"), {"curves": "Surv(time, status) ~ 1", "censored": ""}),
        ((2, 1), {"curves": "Surv(time, factor(status, levels = c(0, 1, 2))) ~ 1"}),
    ],
)
def test_where_nobody_is_censored_each_incidence_is_a_plain_share(levels, job):
    table = with_status(*levels)
    shares = [((table.status == level) & (table.time <= 200)).mean() for level in levels[::-1]]
    assert fit(table, times=[200], **job).query("time == 200").estimate.tolist() == pytest.approx(shares)
    assert [each.at(200).estimate for each in fit_guarded(table, times=[200], **job).curves] == pytest.approx(
        shares, abs=0.005
    )


def test_a_misspelt_event_is_answered_with_the_levels():
    for job in ({"formula": COX}, {"formula": "status ~ age", "family": "binomial"}):
        with pytest.raises(silofit.InputError, match="has the levels Died, Discharged"):
            fit(with_status("Discharged", "Died"), event="Dead", **job)


def test_the_event_of_a_yes_or_no_outcome_can_be_named_and_predict_says_it(tmp_path, cli):
    table = with_status("Discharged", "Died")
    fit_guarded(table, "status ~ age", family="binomial", event="Died", out=tmp_path)
    wanted = fit(table, formula="died ~ age", family="binomial")
    assert silofit.load(tmp_path).coefficients == pytest.approx(wanted.coefficients)
    table.to_csv(tmp_path / "new.csv", index=False)
    assert "the probability of status = Died" in cli("predict", tmp_path, tmp_path / "new.csv")[2]


def test_factor_keeps_the_order_of_a_cut():
    cut = 'cut(cost, c(-Inf, 100, Inf), labels = c("low", "high"))'
    plain, wrapped = (
        fit(treated_by_choice(), formula=f"{y} ~ age", family="binomial") for y in (cut, f"factor({cut})")
    )
    assert wrapped.coefficients == pytest.approx(plain.coefficients)
    assert wrapped.file.outcome_words == ["low", "high"]


def test_a_named_event_survives_a_resume_and_another_is_refused(tmp_path):
    table = with_status("Discharged", "Died")
    whole = guarded(table)
    wanted = whole.fit(target=None, formula=COX, event="Died", secure="on")
    wiring = guarded(table)
    wiring.meddle = dying_after(len(whole.log) - 25)
    with pytest.raises(Killed):
        wiring.fit(target=None, formula=COX, event="Died", secure="on", out=tmp_path)
    with pytest.raises(silofit.InputError, match="event"):
        fit_guarded(table, COX, event="Discharged", out=tmp_path, resume=True)
    assert fit_guarded(table, COX, event="Died", out=tmp_path, resume=True).coefficients == wanted.coefficients


def test_an_approval_binds_the_event():
    meanings = {meaning_of(make_job(formula=COX, **job).analysis) for job in ({}, {"event": "a"}, {"event": "b"})}
    assert len(meanings) == 3


def test_check_says_what_the_event_would_be(tmp_path, cli):
    with_status("Discharged", "Died").query("site == 'a'").to_csv(path := tmp_path / "a.csv", index=False)
    assert "the event is status = Died" in cli("check", path, "--formula", COX, "--event", "Died")[1]
    assert "the run would stop" in cli("check", path, "--formula", COX)[1]


WEIGHTED = """
[[analysis]]
name = "choice"
formula = "group ~ age + stage"
family = "binomial"
[[analysis]]
name = "weighted"
formula = "cost ~ arm"
propensity = "choice"
estimand = "att"
"""
# e = fitted(glm(arm == "new" ~ age + stage, binomial, rows)); coef(lm(cost ~ arm, rows, weights = ...))["armnew"]
IN_THE_NEW = -11.6323469  # ifelse(arm == "new", 1, e / (1 - e))
IN_THE_CONTROLS = -11.8836339  # ifelse(arm == "new", (1 - e) / e, 1)


def with_group(control, new):
    table = treated_by_choice()
    return table.assign(group=np.where(table.arm == "new", new, control))


def test_the_att_stops_before_any_sum_unless_the_treated_are_stated(tmp_path):
    wiring = guarded(with_group("untreated", "treated"))
    with pytest.raises(silofit.InputError, match='treated = "treated" or treated = "untreated"'):
        run_guarded(wiring, study_in(tmp_path, WEIGHTED), tmp_path / "out")
    assert not wiring.sent_sums()


@pytest.mark.parametrize(
    ("levels", "line", "wanted"),
    [
        (("untreated", "treated"), 'treated = "treated"', IN_THE_NEW),
        (("untreated", "treated"), 'treated = "untreated"', IN_THE_CONTROLS),
        (("no", "yes"), "", IN_THE_NEW),
        ((0, 1), "", IN_THE_NEW),
        ((0, 1), "treated = 0", IN_THE_CONTROLS),
    ],
    ids=str,
)
def test_the_att_is_the_effect_in_those_who_are_stated_to_be_treated(levels, line, wanted, tmp_path):
    table = with_group(*levels)
    study = study_in(tmp_path, WEIGHTED + line)
    wiring = guarded(table)
    wiring.approve_only(study)
    model = run_guarded(wiring, study, tmp_path / "out")["weighted"]
    assert model.coefficients["arm=new"] == pytest.approx(wanted)
    treated = levels[wanted == IN_THE_NEW]
    assert model.balance.rows[1] == (table.group == treated).sum()
    assert f"The treated are those with group = {treated}." in " ".join(summary_text(model).split())


def test_a_misspelt_treated_level_stops(tmp_path):
    study = study_in(tmp_path, WEIGHTED + 'treated = "treatd"')
    with pytest.raises(silofit.InputError, match="has the levels treated and untreated"):
        run_guarded(guarded(with_group("untreated", "treated")), study, tmp_path / "out")


def test_a_studys_event_is_for_its_statuses_and_not_for_its_other_outcomes(tmp_path):
    analyses = f'{WEIGHTED}\n[[analysis]]\nname = "cox"\nformula = "{COX}"'
    study = study_in(tmp_path, f'event = "Died"\ntreated = "treated"\n{analyses}')
    assert [(job.options.event, job.options.treated) for job in study.analyses.values()] == [
        (None, None),
        (None, "treated"),
        ("Died", None),
    ]


@pytest.fixture
def stored(tmp_path):
    """A model of an outcome of 0 and 1, and its AUC on its own rows."""
    fit(treated_by_choice(), formula="relapsed ~ age + arm", family="binomial", out=tmp_path)
    return tmp_path / "model.json", auc_of(tmp_path / "model.json", treated_by_choice())


def auc_of(model, table, **job):
    lines = silofit.validate(model, table, site_column="site", **job)
    return lines.query("site == 'all' and statistic == 'auc'").estimate.item()


def in_words(no, yes):
    return treated_by_choice().assign(relapsed=lambda rows: np.where(rows.relapsed, yes, no))


def test_a_validation_does_not_guess_which_word_was_the_models_1(stored):
    model, auc = stored
    with pytest.raises(silofit.InputError, match=r"relapsed = 1, and here its outcome has relapse, well.*--event"):
        auc_of(model, in_words("well", "relapse"))
    assert auc_of(model, in_words("well", "relapse"), event="relapse") == pytest.approx(auc)
    assert auc_of(model, in_words("no", "yes")) == pytest.approx(auc)


@pytest.mark.parametrize("job", [{}, {"event": "relapse"}], ids=str)
def test_a_model_of_words_refuses_other_words_in_validation_and_adaptation(job, tmp_path):
    fit(in_words("fine", "relapse"), formula="relapsed ~ age + arm", family="binomial", out=tmp_path, **job)
    for table in (in_words("fine", "ill"), treated_by_choice()):
        with pytest.raises(silofit.InputError, match="relapse"):
            auc_of(tmp_path / "model.json", table)
        with pytest.raises(silofit.InputError, match="The model's event is relapsed = relapse"):
            silofit.adapt(tmp_path, table)


@pytest.mark.parametrize("line", ['where = "age > 70"', "same_rows = true", 'weights = "w"'])
def test_a_key_of_the_study_below_its_labels_stops(line, tmp_path):
    with pytest.raises(silofit.InputError, match=r"stands below \[labels\]"):
        study_in(tmp_path, f'[labels]\nage = "Age"\n{line}\n[[analysis]]\nname = "one"\nformula = "cost ~ age"')


def test_a_column_may_have_the_name_of_an_option_and_a_label(tmp_path):
    text = '[labels]\nevent = "Death"\n"`family`" = "Kin"\n[[analysis]]\nname = "one"\nformula = "event ~ ."'
    assert study_in(tmp_path, text).labels == {"event": "Death", "family": "Kin"}


def test_same_rows_shares_missing_values_and_not_undefined_ones(tmp_path):
    table = cohort().assign(after=lambda rows: rows.time - 200, age=lambda rows: rows.age.mask(rows.index % 20 == 0))
    text = """same_rows = true
    [[analysis]]
    name = "everybody"
    formula = "died ~ arm"
    family = "binomial"
    [[analysis]]
    name = "later"
    formula = "died ~ age + offset(log(after))"
    family = "poisson"
    where = "after > 0"
    """
    results = run_guarded(guarded(table), study_in(tmp_path, text), tmp_path / "out")
    assert results["everybody"].rows == table.age.notna().sum()
    assert results["later"].rows == (table.age.notna() & (table.after > 0)).sum()


@pytest.mark.parametrize(
    "formula",
    [
        "Surv(time, died) ~ arm + age:log(time)",
        "Surv(time / 365.25, died) ~ I(time > 100)",
        "Surv(time - entry, died) ~ arm + time",
        "Surv(entry, time, died) ~ arm + offset(log(time))",
        "Surv(time, cause == 1) ~ arm + cause",
    ],
)
def test_a_term_that_tells_how_follow_up_ended_stops(formula):
    with pytest.raises(silofit.InputError, match="tells when or how follow-up ended"):
        make_job(formula=formula)


@pytest.mark.parametrize("outcome", ["time - entry", "entry, time", "entry, entry + time"])
def test_what_is_known_at_entry_may_be_a_term(outcome):
    assert make_job(formula=f"Surv({outcome}, died) ~ entry").options.family == "cox"


def test_all_the_bad_options_of_a_study_are_told_at_once(tmp_path):
    text = """wher = "age > 1"
    [[analysis]]
    name = "one"
    formula = "cost ~ age"
    famly = "gamma"
    wieghts = "w"
    [[analysis]]
    name = "two"
    formula = "cost ~ age"
    l2 = -1
    cv = 1
    """
    with pytest.raises(silofit.InputError) as error:
        study_in(tmp_path, text)
    assert [word for word in ("wher", "famly", "wieghts", "--l2", "--cv") if word not in str(error.value)] == []


def test_all_that_does_not_fit_the_tables_is_told_before_any_sum(tmp_path):
    analyses = {
        "fine": 'formula = "time ~ age"',
        "causes": 'formula = "Surv(time, cause) ~ age"',
        "column": 'formula = "time ~ weight"',
        "level": 'formula = "time ~ stage"\nreference = "stage=IV"',
    }
    text = "".join(f'[[analysis]]\nname = "{name}"\n{keys}\n' for name, keys in analyses.items())
    wiring = guarded(cohort())
    with pytest.raises(silofit.InputError) as error:
        run_guarded(wiring, study_in(tmp_path, text), tmp_path / "out")
    assert [name for name in analyses if f"Analysis '{name}'" in str(error.value)] == ["causes", "column", "level"]
    assert not wiring.sent_sums()


def test_censored_can_name_the_rows_that_meet_a_condition():
    model = fit(cohort(), formula="Surv(time, died == 0) ~ age + arm + stage", censored="TRUE")
    assert model.coefficients["arm=new"] == pytest.approx(ARM, rel=1e-6)


@pytest.mark.parametrize(
    "status",
    [
        'status == "relapse"',
        'ifelse(status == "relapse", 1, 0)',
        '1 * (status == "relapse")',
        'status == "relapse" & time <= 9999',
    ],
)
def test_a_risk_beside_a_competing_cause_stops_however_the_status_is_written_and_the_cure_works(status):
    table = with_status(["censored", "death"], "relapse")
    job = {"family": "flexible", "exposure": "arm", "at": 365}
    with pytest.raises(silofit.InputError, match='say so with --censored "death"'):
        fit(table, formula=f"Surv(time, {status}) ~ arm", **job)
    model = fit(table, formula='Surv(time, status == "relapse") ~ arm', censored="death", **job)
    assert model.coefficients == pytest.approx(fit(table, formula="Surv(time, died) ~ arm", **job).coefficients)


def test_a_word_does_not_stand_for_a_models_1(stored):
    model, auc = stored
    with pytest.raises(silofit.InputError, match="Say which level is the event"):
        auc_of(model, in_words("dead", "alive"))
    assert auc_of(model, in_words("dead", "alive"), event="alive") == pytest.approx(auc)
