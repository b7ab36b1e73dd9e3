"""A cell that only stands in for a missing value stops the run, and the cure in the message works."""

import datetime
import re
import shlex
import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pyreadstat
import pytest

import silofit
from silofit_client import site
from silofit_client.tables import splitting
from silofit_client.tables.database import Database
from silofit_common.errors import InputError, SilofitError
from support.ward import save
from support.wiring import Wiring

ROWS = 120
LIVING = {"formula": "cost ~ age", "where": "is.na(died)"}


def patients(placeholder=None, deaths=80, spell=str):
    """The first rows are those who died."""
    random = np.random.default_rng(deaths)
    admitted = [datetime.date(2018, 1, 1) + datetime.timedelta(int(day)) for day in random.integers(0, 700, ROWS)]
    days = random.integers(20, 900, ROWS)
    died = [spell(start + datetime.timedelta(int(stay))) for start, stay in zip(admitted, days, strict=True)]
    return pd.DataFrame(
        {
            "age": random.integers(30, 80, ROWS),
            "cost": random.normal(50, 5, ROWS).round(2),
            "days": days,
            "admitted": list(map(str, admitted)),
            "died": pd.Series(died[:deaths] + [placeholder] * (ROWS - deaths), dtype=object),
        }
    )


def refusal(data, **job):
    with pytest.raises(InputError) as caught:
        silofit.fit(data, **job)
    return str(caught.value)


def offered(option, message):
    """The value that the message gives for this option, as a shell would pass it on."""
    return shlex.split(re.search(rf"{option} ('[^']*'|\S+?(?=[.,]?(?:\s|$)))", message)[1])[0]


@pytest.mark.parametrize("deaths", [110, 5])
@pytest.mark.parametrize(
    "placeholder",
    [
        *("-", "alive", "0", "0000-00-00", "00/00/0000", "00:00:00", "99991231", "infinity"),
        *("9999-12-31", "31/12/9999", "Dec 31, 9999", "2999-12-31", "2099-12-31", "9999-12-31 23:59:59.999999"),
        *("0001-01-01", "1753-01-01", "1899-12-30", "1900-01-01", "01.01.1900", "1960-01-01", "1970-01-01"),
    ],
)
def test_a_placeholder_for_the_living_is_named_and_na_cures_it(tmp_path, placeholder, deaths):
    path = save(patients(placeholder, deaths), tmp_path / "t.csv")
    message = refusal(path, **LIVING)
    assert f"row {deaths + 2}, column 'died'" in message
    assert silofit.fit(path, **LIVING, na=offered("--na", message)).rows == ROWS - deaths


@pytest.mark.parametrize("deaths", [80, 30])
@pytest.mark.parametrize("placeholder", ["-", "9999-12-31"])
@pytest.mark.parametrize(
    "outcome", ["Surv(days, !is.na(died))", 'Surv(pmin(died, "2023-01-01", na.rm = TRUE) - admitted, !is.na(died))']
)
def test_the_living_do_not_count_as_deaths(outcome, placeholder, deaths):
    job = {"formula": f"{outcome} ~ age", "family": "cox"}
    message = refusal(patients(placeholder, deaths), **job)
    assert f"'{placeholder}' is a" in message
    cured = silofit.fit(patients(placeholder, deaths), **job, na=offered("--na", message))
    assert cured.coefficients == silofit.fit(patients(None, deaths), **job).coefficients


@pytest.mark.parametrize("job", [{"where": "died < '2020-01-01'"}, {"formula": "I(died - admitted) ~ age"}])
def test_a_placeholder_is_not_compared_or_subtracted(job):
    assert "'1900-01-01' is a date that looks like a placeholder" in refusal(
        patients("1900-01-01"), **{"formula": "cost ~ age"} | job
    )


@pytest.mark.parametrize("term", ["I(died - admitted)", "I(admitted - died)", "year(died)"])
def test_dates_that_are_mostly_a_dash_are_still_dates(term):
    message = refusal(table := patients("-", 30), formula=f"cost ~ {term}")
    assert silofit.fit(table, formula=f"cost ~ {term}", na=offered("--na", message)).rows == 30


def test_a_filter_that_names_the_placeholder_states_its_meaning():
    assert silofit.fit(patients("9999-12-31"), formula="cost ~ age", where="died == '9999-12-31'").rows == 40
    assert silofit.fit(patients("alive", 30), formula="cost ~ age", where="died == 'alive'").rows == 90


@pytest.mark.parametrize("placeholder", [datetime.date(9999, 12, 31), datetime.date(1900, 1, 1)], ids=str)
@pytest.mark.parametrize("ending", [".parquet", ".xlsx", ".sav", ".dta", ".db"])
def test_a_placeholder_that_is_stored_as_a_date(tmp_path, ending, placeholder):
    data = tmp_path / f"t{ending}"
    if ending == ".db":
        with closing(sqlite3.connect(data)) as database:
            patients(str(placeholder)).to_sql("patients", database, index=False)
        data = Database(f"sqlite:///{data}", "SELECT * FROM patients")
    else:
        save(patients(placeholder, spell=lambda day: day), data)
    message = refusal(data, **LIVING)
    assert f"'{placeholder}' is a date that looks like a placeholder" in message
    assert silofit.fit(data, **LIVING, na=offered("--na", message)).rows == 40


@pytest.mark.parametrize(("ending", "display"), [(".sav", "DATE11"), (".dta", "%td")])
def test_a_zero_with_a_date_format_is_a_placeholder(tmp_path, ending, display):
    first, ticks = (datetime.date(1582, 10, 14), 86400) if ending == ".sav" else (datetime.date(1960, 1, 1), 1)
    table = patients(0, spell=lambda day: (day - first).days * ticks).astype({"died": float})
    write = pyreadstat.write_sav if ending == ".sav" else pyreadstat.write_dta
    write(table, path := tmp_path / f"t{ending}", variable_format={"died": display})
    assert f"'{first}' is a date that looks like a placeholder" in refusal(path, **LIVING)


@pytest.mark.parametrize("placeholder", [0, 99991231])
def test_dates_without_separators_that_are_mostly_a_placeholder(placeholder):
    table = patients(placeholder, 20, lambda day: int(f"{day:%Y%m%d}")).astype({"died": int})
    assert silofit.fit(table, **LIVING, na=offered("--na", refusal(table, **LIVING))).rows == 100


@pytest.mark.parametrize("job", [LIVING, {"formula": "I(died - admitted) ~ age"}], ids=["gaps", "days"])
@pytest.mark.parametrize("placeholder", ["still alive", "9999-12-31"])
def test_a_site_that_has_only_the_placeholder_names_it_and_tells_the_server_no_cell(placeholder, job):
    wiring = Wiring({"north": patients(), "south": patients(placeholder, 0)})
    with pytest.raises(SilofitError, match=r"south.*column 'died' holds a"):
        wiring.fit(target=None, **job)
    assert placeholder.encode() not in wiring.received()
    cured = wiring.fit(target=None, **job, na=offered("--na", " ".join(wiring.complaints)))
    assert cured.rows == (160 if job is LIVING else 80)


@pytest.mark.parametrize("measured", [100, 10, 0])
def test_text_among_numbers_is_no_measurement(measured):
    def with_chol(count, gap):
        return patients().assign(chol=[f"{4 + row / 64}" if row < count else gap for row in range(ROWS)])

    sites = {"north": with_chol(60, None), "south": with_chol(measured, "not done")}
    job = {"formula": "cost ~ age", "where": "!is.na(chol)"}
    message = refusal(sites, **job)
    assert "'not done' is text where a number is expected" in message
    assert silofit.fit(sites, **job, na=offered("--na", message)).rows == 60 + measured


def test_a_dash_among_words_needs_its_meaning():
    table = patients().assign(died=np.resize(["stroke", "cancer", "-", None], ROWS))
    message = refusal(table, **LIVING)
    assert silofit.fit(table, **LIVING, na=offered("--na", message)).rows == 60
    assert silofit.fit(table, **LIVING, read={"not_missing": offered("--not-missing", message)}).rows == 30
    assert silofit.fit(table, **LIVING, categorical="died").rows == 30


@pytest.mark.parametrize("ending", [".csv", ".parquet"])
@pytest.mark.parametrize("placeholder_first", [True, False])
@pytest.mark.parametrize("placeholder", ["alive", "0", "1900-01-01"])
def test_a_part_of_a_large_table_may_hold_only_the_placeholder(
    tmp_path, monkeypatch, placeholder, placeholder_first, ending
):
    monkeypatch.setattr(site, "PART_CELLS", 100)
    monkeypatch.setattr(splitting, "CHUNK_CHARACTERS", 700)
    table = patients(placeholder, 60)[:: -1 if placeholder_first else 1]
    wiring = Wiring({"north": save(table, tmp_path / f"t{ending}")})
    wiring.sites["north"].memory_limit = 1
    with pytest.raises(SilofitError, match="column 'died' holds a"):
        wiring.fit(target=None, **LIVING)
    assert wiring.fit(target=None, **LIVING, na=offered("--na", " ".join(wiring.complaints))).rows == 60


@pytest.mark.parametrize("deaths", [80, 0])
@pytest.mark.parametrize("placeholder", ["alive", "9999-12-31"])
def test_predict_stops_too_and_its_cure_works(tmp_path, cli, placeholder, deaths):
    model = silofit.fit(patients(), formula="cost ~ age + is.na(died)", out=tmp_path / "fit")
    path = save(patients(placeholder, deaths), tmp_path / "new.csv")
    command = ["predict", tmp_path / "fit/model.json", path, "--out", tmp_path / "scored.csv"]
    status, _, message = cli(*command)
    assert status == 2
    cli(*command, "--missing-marker", offered("--missing-marker", message))
    assert pd.read_csv(tmp_path / "scored.csv").prediction.to_numpy() == pytest.approx(
        model.predict(patients(None, deaths))
    )


def test_the_filter_of_predict_stops_too(tmp_path, cli):
    silofit.fit(patients(), formula="cost ~ age", out=tmp_path / "fit")
    path = save(patients("9999-12-31"), tmp_path / "new.csv")
    *_, message = cli("predict", tmp_path / "fit/model.json", path, "--where", "is.na(died)")
    assert "'9999-12-31' is a date that looks like a placeholder" in message


def dates_from(first, step, unit="D"):
    return (np.datetime64(first) + np.timedelta64(step, unit) * np.arange(90)).astype(str).tolist()


@pytest.mark.parametrize(
    "cells",
    [
        dates_from("1900-01-01", 200),
        dates_from("1970-01-01", 100),
        dates_from("2100-01-01", 400),
        dates_from("1753-01-01", 90),
        dates_from("1899-12-30T00:00", 11, "m"),
        [f"{1900 + row % 30}-01-01" for row in range(90)],
        [f"{8 + row // 10}:0{row % 10}" for row in range(90)],
        ["01/02/20", "03/04/21", "05/06/19"] * 30,
        ["stroke", "cancer", "other"] * 30,
        ["+", "-", "-"] * 30,
        ["250", "401", *(f"E{row}" for row in range(88))],
    ],
    ids=lambda cells: cells[0],
)
def test_honest_cells_are_not_refused(cells):
    assert silofit.fit(patients().assign(died=cells + [None] * 30), **LIVING).rows == 30


def test_one_person_born_on_the_first_day_of_1970_is_scored():
    model = silofit.fit(patients().rename(columns={"died": "born"}), formula="cost ~ I(admitted - born)")
    assert np.isfinite(model.predict({"admitted": ["2020-01-01"], "born": ["1970-01-01"]})).all()


def test_a_heap_on_an_epoch_is_a_placeholder_among_dates_near_it():
    table = patients().assign(died=dates_from("1961-03-01", 100) + ["1960-01-01"] * 30)
    assert "'1960-01-01' is a date that looks like a placeholder" in refusal(table, **LIVING)


def test_a_lone_date_that_is_real_can_be_kept(tmp_path):
    pyarrow.parquet.write_table(pa.table(patients("1900-01-01", ROWS - 1)), path := tmp_path / "t.parquet")
    job = {"formula": "cost ~ I(admitted - died)"}
    assert silofit.fit(path, **job, read={"not_missing": offered("--not-missing", refusal(path, **job))}).rows == ROWS


@pytest.mark.parametrize("placeholder", ["-", "9999-12-31"])
def test_with_noise_no_cell_stops_the_run(placeholder):
    job = {"formula": "cost ~ age", "where": "!is.na(died)", "bounds": ["age=30:80", "cost=30:70"]}
    assert silofit.fit(patients(placeholder), **job, epsilon=8, delta=1e-6).privacy
