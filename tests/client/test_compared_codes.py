"""Codes such as 1, 2 and 3a are compared as text, once the job says that they are levels."""

import numpy as np
import pandas as pd
import pytest

import silofit
from silofit_common.errors import InputError
from support.ward import clean, save

SOME_WORDS = ["1", "2", "3a"]
MOSTLY_WORDS = ["2", "3a", "3b"]


def staged(folder, *levels_by_site):
    """The files of the sites, and all their rows."""
    tables = [clean(seed).assign(stage=np.resize(levels, 60)) for seed, levels in enumerate(levels_by_site)]
    return [save(table, folder / f"site{place}.csv") for place, table in enumerate(tables)], pd.concat(tables)


@pytest.mark.parametrize("levels", [SOME_WORDS, MOSTLY_WORDS], ids=" ".join)
@pytest.mark.parametrize(
    ("job", "wanted"),
    [
        ({"where": "stage == '2'"}, ["2", "2.0"]),
        ({"where": "stage == '2'", "categorical": "stage"}, ["2", "2.0"]),
        ({"where": "stage == 2", "categorical": "stage"}, ["2", "2.0"]),
        ({"where": "stage == '3a'", "categorical": "stage"}, ["3a"]),
        ({"where": "stage != '2'"}, ["1", "1.0", "3a", "3b"]),
        ({"where": "stage %in% c('1', '3a')"}, ["1", "1.0", "3a"]),
        ({"where": "!is.na(stage)", "categorical": "stage"}, ["1", "1.0", "2", "2.0", "3a", "3b"]),
    ],
    ids=str,
)
def test_a_filter_compares_codes_as_text(tmp_path, levels, job, wanted):
    files, pooled = staged(tmp_path, levels, ["1", "2"], ["1.0", "2.0"])
    assert silofit.fit(files, formula="cost ~ age", **job).rows == pooled.stage.isin(wanted).sum()


@pytest.mark.parametrize("levels", [SOME_WORDS, MOSTLY_WORDS], ids=" ".join)
@pytest.mark.parametrize(("where", "rows"), [("stage == 2", 50), ("stage == '3a'", 20)])
def test_where_nothing_says_that_they_are_levels_the_cure_works(tmp_path, levels, where, rows):
    files, _ = staged(tmp_path, levels, ["1", "2"])
    with pytest.raises(InputError, match="list the column under --categorical"):
        silofit.fit(files, formula="cost ~ age", where=where)
    assert silofit.fit(files, formula="cost ~ age", where=where, categorical="stage").rows == rows


@pytest.mark.parametrize(
    "job",
    [
        {"formula": "cost ~ I(stage == '2')"},
        {"formula": "cost ~ I(stage == 2)", "categorical": "stage"},
        {"formula": "cost ~ factor(stage, levels = c(1, 2, '3a'), labels = c('x', 'y', 'x'))", "categorical": "stage"},
    ],
    ids=str,
)
def test_a_term_compares_them_as_text_and_so_does_predict(tmp_path, job):
    files, pooled = staged(tmp_path, SOME_WORDS, ["1", "2"])
    means = pooled.groupby(pooled.stage == "2").cost.transform("mean")
    assert silofit.fit(files, **job).predict(files[0]) == pytest.approx(means.to_numpy()[:60])


@pytest.mark.parametrize("where", ["stage == 1", "stage == 'early'"])
def test_a_site_that_shares_no_code_still_stops_the_run_and_both_cures_work(tmp_path, where):
    files, _ = staged(tmp_path, ["early", "late"], ["1", "2"])
    job = {"formula": "cost ~ age", "where": where, "categorical": "stage"}
    with pytest.raises(InputError, match=r"coded in another way.*--recode stage:OLD=NEW.*under --codes"):
        silofit.fit(files, **job)
    assert silofit.fit(files, **job, codes="stage").rows == 30
    recode = ["stage:early=1", "stage:late=2"] if "1" in where else ["stage:1=early", "stage:2=late"]
    assert silofit.fit(files, **job, recode=recode).rows == 60
