"""Sites whose files do not mean the same are named, and can cure that without editing their files."""

import tomllib

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import silofit
from silofit_client.tables.options import ReadOptions
from silofit_client.tables.reading import Source
from silofit_common.errors import InputError
from support.tables import REAL_SETS, real_set
from support.ward import assert_fits_as, clean, fit, gaps, save
from support.wiring import Wiring

BOTH = pd.concat([clean(), clean(1)])
SHORT = {"east": "E", "north": "N", "west": "W"}
RECODE = [f"ward:{short}={level}" for level, short in SHORT.items()]


def warnings_of(model):
    return [note for note in model.notes if note.startswith("Warning")]


def test_another_coding_is_named_and_the_job_can_recode_it():
    sites = {"a": clean(), "b": clean(2), "odd": clean(1).replace(SHORT)}
    with pytest.raises(InputError, match=r"'ward' may be coded in another way at odd\..* --recode ward:OLD=NEW"):
        fit(sites)
    model = fit(sites, recode=RECODE, secure="on")
    assert_fits_as(model, pd.concat([BOTH, clean(2)]))
    assert not warnings_of(model) and model.predict(sites["odd"]) == pytest.approx(model.predict(clean(1)))


@pytest.mark.parametrize(
    ("form", "levels", "job", "warned"),
    [
        ("{}.5 mm", 14, {}, True),
        ("{}mmol/L", 14, {}, True),
        ("{} mg", 4, {}, False),
        ("{}-99 years", 14, {}, False),
        ("{} mg", 14, {"categorical": ["size"]}, False),
    ],
)
def test_numbers_with_a_unit_do_not_become_a_category_in_silence(form, levels, job, warned):
    sizes = [form.format(row % levels) for row in range(60)]
    model = fit({name: clean(seed).assign(size=sizes) for seed, name in enumerate("ab")}, **job)
    assert any("'size' holds numbers with a unit" in each for each in warnings_of(model)) == warned


@pytest.mark.parametrize(
    ("column", "change"), [("age", lambda v: 12 * v), ("cost", lambda v: v / 100), ("sex", lambda v: v + 1)]
)
def test_another_unit_is_named_on_both_consoles(column, change, capfd):
    sites = {name: clean(seed).assign(sex=np.arange(60) % 2) for seed, name in enumerate("abcd")}
    sites["d"][column] = change(sites["d"][column])
    wiring = Wiring(sites)
    [warning] = warnings_of(wiring.fit(target="cost", strategy="exact", secure="on"))
    assert (
        f"column '{column}' at 'd' lies far" in warning
        and f"At 'd', column '{column}' lies far" in capfd.readouterr().err
    )


@pytest.mark.parametrize("name", [name for name in REAL_SETS if name in ("fair", "penguins", "heart", "cps1988")])
def test_sites_that_merely_differ_get_no_warning(name):
    assert warnings_of(real_set(name).fit(strategy="exact")) == []


def test_a_client_cures_its_names_levels_and_units(processes, tmp_path):
    odd = clean(1).replace(SHORT).assign(age=lambda t: 12 * t.age).rename(columns={"age": "months"})
    odd.loc[60] = [-9, 20, "E", 90]
    cures = (
        "--rename",
        "months=age",
        "--multiply",
        "age=1/12",
        "--na",
        "age=-9",
        *(f"--recode={each}" for each in RECODE),
    )
    clients = (
        processes.client(save(clean(), tmp_path / "a.csv")),
        processes.client(save(odd, tmp_path / "b.csv"), *cures),
    )
    assert "Warning" not in processes.server("--sites", 2, "--target", "cost", "--strategy", "exact").ends_with(0)
    assert "turns 'N' into 'north' in 20 cells" in clients[1].ends_with(0)
    assert_fits_as(silofit.load(processes.out), BOTH)


def test_a_dictionary_is_written_from_a_sample_and_holds_a_sites_file(cli, tmp_path):
    sample = save(clean().assign(name=[f"person {n}" for n in range(60)]), tmp_path / "sample.csv")
    path = tmp_path / "d.toml"
    assert cli("dictionary", sample, "--out", path)[0] == 0 and "person" not in path.read_text()
    columns = tomllib.loads(path.read_text())["columns"]
    assert columns["ward"]["levels"] == list(SHORT) and columns["age"]["min"] < 30 < 80 < columns["age"]["max"] < 200
    assert "fits the dictionary" in cli("check", sample, "--dictionary", path)[1]
    odd = save(clean(1).replace(SHORT).assign(age=lambda t: 12 * t.age, nom="x"), tmp_path / "odd.csv")
    for command in (("check",), ("client", "--server", "127.0.0.1:1", "--insecure")):
        status, _, err = cli(*command, odd, "--dictionary", path)
        assert status == 2 and all(cure in err for cure in ("--multiply age=", "--recode ward:", "--rename OLD=name"))
    cures = "--rename", "nom=name", "--multiply", "age=1/12", *(f"--recode={each}" for each in RECODE)
    assert cli("check", odd, "--dictionary", path, *cures)[0] == 0


def test_ids_that_are_spelled_differently_are_named_counted_and_can_be_matched(cli, tmp_path):
    table, job = clean().assign(id=37 * np.arange(60)), {"mode": "vertical", "id_column": "id"}
    left = save(table.assign(id=[f"{n:04}" for n in table.id])[["id", "age", "ward", "cost"]], tmp_path / "left.csv")
    right = save(table[["id", "bmi"]], tmp_path / "right.csv")
    model = fit([left, right], **job, out=tmp_path / "out")
    assert "'left' has leading zeros" in warnings_of(model)[0] and "--match-ids loose" in warnings_of(model)[0]
    assert [(site.rows, site.dropped, site.unmatched) for site in model.sites.values()] == [(32, 28, 28)] * 2
    loose = fit([left, right], match_ids="loose", **job)
    assert loose.coefficients == pytest.approx(fit(clean()).coefficients, rel=1e-6) and not warnings_of(loose)
    assert not np.isnan(loose.predict([left, right])).any()
    status, _, err = cli("predict", tmp_path / "out", left, save(table[:9][["id", "bmi"]], right))
    assert status == 2 and "No id of" in err


def test_filled_cells_are_counted_in_the_summary_the_model_and_the_report(tmp_path):
    model = fit({"a": gaps(), "b": clean(1)}, missing="mean", out=tmp_path)
    assert [site.filled for site in model.sites.values()] == [{"bmi": 6}, {}]
    assert all(
        "filled with the pooled mean: bmi 6" in each
        for each in (model.summary(), (tmp_path / "report.html").read_text())
    )


def test_what_has_no_effect_is_said_and_the_output_has_the_kind_that_its_name_says(cli, tmp_path):
    assert "--na age=<40 matches no cell" in fit([clean(), gaps(-9)], na=["age=<40", "bmi=-9"]).notes[0]
    fit(clean(), features="bmi", out=tmp_path)
    assert "shares no feature" in fit(clean(), features="age", strategy="fedavg", rounds=1, init=str(tmp_path)).notes[0]
    path = save(clean().assign(ref="007"), tmp_path / "t.csv")
    assert cli("predict", tmp_path, path, "--out", tmp_path / "z.parquet")[0] == 0
    scores = pd.read_parquet(tmp_path / "z.parquet")
    assert scores.ref[0] == "007" and scores.prediction.tolist() == silofit.load(tmp_path).predict(path).tolist()
    assert cli("predict", tmp_path, path, "--out", tmp_path / "z.xlsx")[0] == 2


def test_a_constant_column_of_ones_own_counts_as_the_intercept():
    table = clean().drop(columns="ward").assign(one=1)
    inference, oracle = fit(table, no_intercept=True).inference, sm.OLS(table.cost, table.drop(columns="cost")).fit()
    assert (inference.r2, inference.adjusted_r2, inference.overall.f, *inference.overall.df) == pytest.approx(
        (oracle.rsquared, oracle.rsquared_adj, oracle.fvalue, 2, 57)
    )


@pytest.mark.parametrize("errors", ["classical", "hc1"])
def test_with_site_effects_the_tests_are_those_of_site_as_a_factor(sites, errors):
    sites["site1"] = sites["site1"][sites["site1"].ward != "north"]
    table, kind = pd.concat(sites, names=["site"]).reset_index(), {"hc1": "HC1"}.get(errors, "nonrobust")
    common = smf.ols("y ~ site + age + dose + ward", table).fit(cov_type=kind)
    design = pd.DataFrame((wide := smf.ols("y ~ site * (age + dose + ward)", table)).exog, columns=wide.exog_names)
    design = design.loc[:, design.any()]
    own = sm.OLS(table.y, design).fit(cov_type=kind).f_test(np.eye(design.shape[1])[design.columns.str.contains(":")])
    model = silofit.fit(sites, "y", strategy="exact", site_effects=True, errors=errors, secure="on")
    overall, differ = model.inference.overall, model.inference.slopes_differ
    assert (model.inference.r2, overall.f, overall.df[0]) == pytest.approx((common.rsquared, common.fvalue, 7))
    assert (differ.f, *differ.df) == pytest.approx((own.fvalue, own.df_num, own.df_denom))
    assert model.summary().count("robust Wald") == 2 * (errors == "hc1")


@pytest.mark.parametrize(
    "options",
    [
        {"rename": "nothing=x"},
        {"rename": "age=bmi"},
        {"multiply": "ward=2"},
        {"multiply": "age=1/0"},
        {"recode": "ward=x"},
    ],
)
def test_a_cure_that_cannot_apply_is_an_error(options):
    with pytest.raises(InputError):
        Source(clean(), ReadOptions(**options)).read()


@pytest.mark.parametrize("twin", ["east.", "ｅａｓｔ"])
def test_levels_that_nearly_match_are_named(twin):
    assert f"'east' and '{twin}'" in warnings_of(fit(clean().assign(ward=[twin, *clean().ward[1:]])))[0]
