"""One schema for all the sites: labels, the order of levels, codes and dates keep their meaning."""

import numpy as np
import pandas as pd
import pyreadstat
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import silofit
from silofit_client.gate.policy import Policy
from support.admissions import GRADES, admissions, coded, halves
from support.wiring import Wiring


def logistic_slope(table):
    return sm.Logit(1.0 * (table.died == "Died"), sm.add_constant(table.age)).fit(disp=0).params.age


def fit(tables, formula, **job):
    sites = dict(zip(("north", "south", "west", "east"), tables, strict=False))
    return Wiring(sites, Policy()).fit(target=None, formula=formula, strategy="exact", **job)


def in_spss(table, path, **codes):
    numbers, labels = coded(table, **codes)
    pyreadstat.write_sav(numbers, path, variable_value_labels=labels)
    return path


def test_an_outcome_whose_codes_are_flipped_at_one_site_is_matched_by_its_labels(tmp_path):
    north, south = halves(table := admissions()[["age", "died"]])
    files = [
        in_spss(north, tmp_path / "north.sav", died={"Survived": 0, "Died": 1}),
        in_spss(south, tmp_path / "south.sav", died={"Died": 0, "Survived": 1}),
    ]
    model = fit(files, "died ~ age", family="binomial", reference=["died=Survived"])
    assert model.coefficients["age"] == pytest.approx(logistic_slope(table))


def test_a_filter_on_words_stops_at_a_site_that_has_codes_and_the_cure_works():
    north, south = halves(table := admissions())
    sites = [north, coded(south, sex={"Male": 1, "Female": 2})[0]]
    with pytest.raises(silofit.InputError, match=r"'sex' holds text at north but bare numbers at south.*--recode"):
        fit(sites, "cost ~ age", where="sex != 'Male'")
    model = fit(sites, "cost ~ age", where="sex != 'Male'", recode=["sex:1=Male", "sex:2=Female"])
    assert model.rows == (table.sex == "Female").sum()


def test_the_stored_order_of_levels_gives_the_event_the_reference_and_the_lines_of_table_1(tmp_path):
    (table := admissions()).to_parquet(path := tmp_path / "north.parquet")
    assert fit([path], "died ~ age", family="binomial").coefficients["age"] == pytest.approx(logistic_slope(table))
    assert list(fit([path], "cost ~ grade").coefficients) == ["grade=Medium", "grade=High"]
    assert [level for level in silofit.describe([path], ["grade"]).level.unique() if level] == GRADES


def test_codes_that_differ_by_a_leading_zero_stay_apart_in_the_fit_and_in_predictions(tmp_path):
    (table := admissions()).to_csv(path := tmp_path / "north.csv", index=False)
    model = silofit.fit([path], formula="cost ~ age + icd", categorical=["icd"], strategy="exact")
    oracle = smf.ols("cost ~ age + icd", table).fit()
    assert model.coefficients["icd=389"] == pytest.approx(oracle.params["icd[T.389]"])
    np.testing.assert_allclose(model.predict(path), oracle.fittedvalues)


@pytest.mark.parametrize("spelling", ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y", "%d%b%Y", "%B %d, %Y", "%Y-%m-%dT00:00:00"])
def test_dates_can_be_subtracted_and_compared_however_they_are_spelled(tmp_path, spelling):
    (table := admissions()).to_csv(path := tmp_path / "north.csv", index=False, date_format=spelling)
    model = fit([path], "cost ~ I((admitted - born) / 365.25) + year(admitted)", where="admitted >= '2020-03-01'")
    kept = table[table.admitted >= "2020-03-01"]
    design = pd.DataFrame({"years": (kept.admitted - kept.born).dt.days / 365.25, "year": kept.admitted.dt.year})
    assert model.rows == len(kept)
    assert list(model.coefficients.values()) == pytest.approx(
        list(sm.OLS(kept.cost, sm.add_constant(design)).fit().params[1:])
    )


def test_dates_that_could_be_day_first_or_month_first_are_asked_about(tmp_path):
    table = admissions().query("admitted.dt.day <= 12")[["cost", "admitted"]]
    table.to_csv(path := tmp_path / "north.csv", index=False, date_format="%d/%m/%Y")
    job = {"formula": "cost ~ 1", "where": "admitted >= '2020-03-01'", "strategy": "exact"}
    with pytest.raises(silofit.InputError, match="--date-order"):
        silofit.fit([path], **job)
    assert silofit.fit([path], read={"date_order": "dmy"}, **job).rows == (table.admitted >= "2020-03-01").sum()


def rising_codes(random, words):
    return dict(zip(words, sorted(random.choice(20, len(words), replace=False).tolist()), strict=True))


def stored(table, stem, kind, random):
    """Each site has its own codes for the same labels. Those of the sexes are in any order."""
    codes = {
        "sex": rising_codes(random, random.permutation(["Female", "Male"]).tolist()),
        "grade": rising_codes(random, GRADES),
        "died": rising_codes(random, ["Survived", "Died"]),
    }
    numbers, labels = coded(table, **codes)
    path = stem.with_suffix(kind)
    if kind == ".sav":
        pyreadstat.write_sav(numbers, path, variable_value_labels=labels)
    elif kind == ".dta":
        numbers.astype(dict.fromkeys(codes, int)).to_stata(path, write_index=False, value_labels=labels)
    elif kind == ".parquet":
        table.to_parquet(path)
    elif kind == ".xlsx":
        table.to_excel(path, index=False)
    else:
        spelling = random.choice(["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y", "%d %b %Y"])
        table.to_csv(path, index=False, date_format=str(spelling), sep=",;\t"[random.integers(3)])
    return path


@pytest.mark.parametrize("seed", range(5))
def test_sites_with_other_file_types_and_other_codes_give_what_the_clean_table_gives(tmp_path, seed):
    random, table = np.random.default_rng(seed), admissions(600, seed)
    kinds = random.permutation([".sav", ".dta", ".parquet", ".xlsx", ".csv"])[:3]
    parts = [table[place::3].reset_index(drop=True) for place in range(3)]
    files = [stored(part, tmp_path / f"site{n}", kinds[n], random) for n, part in enumerate(parts)]
    shared = {"where": "admitted >= '2019-06-01' & grade != 'None'", "categorical": ["icd"]}
    job = shared | {"formula": "died ~ I((admitted - born) / 365.25) + sex + grade + icd", "family": "binomial"}
    job |= {"strategy": "exact", "reference": ["sex=Female"]}
    clean, model = silofit.fit(parts, **job), silofit.fit(files, **job)
    assert list(model.coefficients) == list(clean.coefficients) and len(model.levels["icd"]) == 4
    assert model.coefficients == pytest.approx(clean.coefficients, rel=1e-9)
    for part, file in zip(parts, files, strict=True):
        np.testing.assert_allclose(model.predict(file), clean.predict(part), rtol=1e-9)
    tables = [
        silofit.describe(each, ["age", "grade", "icd"], by="died", layout="paper", **shared) for each in (parts, files)
    ]
    pd.testing.assert_frame_equal(*tables)
