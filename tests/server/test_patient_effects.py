"""Random effects of groups that lie within sites, against lme4, masked and under the default policy."""

import numpy as np
import pandas as pd
import pytest

import silofit
from support.followed import guarded, visits

# m = lmer(FORMULA, visits) or glmer(FORMULA, visits, FAMILY), by bobyqa
# with tolPwrss = 1e-13, and with 0 + site for site effects
# c(fixef(m), sqrt(diag(vcov(m))), attr(VarCorr(m)$patient, "stddev"))
# fmt: off
MIXED = [
    ("score ~ week + treated + (1 + week | patient)", {},
     [9.72526949, 0.25006202, 0.159092769, 0.143957491, 0.0415385456, 0.202850416, 0.971500103, 0.298822019]),
    ("score ~ week + (1 | patient)", {"site_effects": True},
     [9.8995047, 9.70472139, 9.75835137, 0.267167486, 0.210004237, 0.210226456, 0.209324409, 0.0319004142, 1.31842991]),
    ("well ~ week + treated + (1 | patient)", {"family": "binomial"},
     [-0.189512348, 0.140815856, 0.389115215, 0.219719766, 0.0650555112, 0.270734964, 1.16055775]),
    ("pmin(fits, 12) ~ week + (1 | patient)", {"family": "poisson", "site_effects": True},
     [0.3664083, 0.3060642, 0.3857641, 0.1497022, 0.1079163, 0.1082739, 0.10593, 0.01788225, 0.5983057]),
]
# fmt: on


def fit(wiring, formula, **job):
    return wiring.fit(target=None, formula=formula, secure="on", **job)


@pytest.mark.parametrize(("formula", "job", "wanted"), MIXED, ids=[each[0] for each in MIXED])
def test_they_are_lme4s_and_no_patients_effect_leaves(formula, job, wanted, tmp_path):
    wiring = guarded(visits(), person="patient")
    wiring.sites["a"].out = tmp_path
    model = fit(wiring, formula, **job)
    found = [*model.estimates.values, *model.estimates.errors.values(), *model.random_effects.sd.values()]
    np.testing.assert_allclose(found, wanted, rtol=1e-3 if "family" in job else 1e-4)
    assert model.random_effects.groups == 150 and "query.own_effects" not in wiring.routes()
    own = silofit.load(tmp_path)
    lower, upper = own.predict_interval(visits()[:3], site="a", kind="confidence")
    assert ((lower < own.predict(visits()[:3], site="a")) & (own.predict(visits()[:3], site="a") < upper)).all()
    assert "150 groups by patient" in own.summary()


def test_three_sites_of_six_patients_hide_each_other_and_two_of_nine_do_not():
    table = visits().query("patient < 18")
    assert fit(guarded(table), "score ~ week + (1 | patient)").random_effects.groups == 18
    with pytest.raises(silofit.InputError, match="min_rows"):
        fit(guarded(table.assign(site=np.where(table.patient < 9, "a", "b"))), "score ~ week + (1 | patient)")


def test_the_only_patient_with_another_number_of_visits_loses_her_last():
    usual = visits().query("week < 2")
    table = pd.concat([usual, visits().query("week == 2")[:1]])
    model = fit(guarded(table, person="patient"), "score ~ week + (1 | patient)")
    assert model.coefficients == fit(guarded(usual, person="patient"), "score ~ week + (1 | patient)").coefficients
    assert "leaves out the last rows" in model.notes[0]


def test_the_only_cluster_of_another_size_is_not_given_away_and_the_cure_works():
    table = pd.concat([visits().query("week < 2"), visits().query("week == 2")[:1]])
    with pytest.raises(silofit.InputError, match="--cluster patient"):
        fit(guarded(table, one_row_each=True), "score ~ week + (1 | patient)")
    assert fit(guarded(table, one_row_each=True), "score ~ treated", cluster="patient").inference.clusters == 150


def test_groups_of_one_row_get_a_message():
    with pytest.raises(silofit.InputError, match="several rows in a group"):
        silofit.fit(visits().query("week == 0"), site_column="site", formula="score ~ treated + (1 | patient)")


def test_a_patient_whose_counts_dwarf_all_the_others_is_not_given_away():
    for _ in range(10):  # each screening blurs anew, and the reason must not follow the blur
        wiring = guarded(visits(), person="patient")
        with pytest.raises(silofit.InputError, match="one person stands out in 'fits'"):
            fit(wiring, "fits ~ week + (1 | patient)", family="poisson", site_effects=True)
