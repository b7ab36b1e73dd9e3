"""Tables that are larger than a site's memory, wide designs, folders of Parquet files and databases."""

import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import adbc_driver_postgresql.dbapi
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf

import silofit
from silofit.compare.baselines import coefficient_error
from silofit.predict import streaming
from silofit_client import site
from silofit_client.gate.policy import Policy
from silofit_client.rows import by_time, coded, large, spool
from silofit_client.tables import splitting
from silofit_client.tables.database import Database
from silofit_client.tables.options import ReadOptions
from silofit_client.tables.reading import Source
from silofit_common.errors import InputError
from silofit_common.results.flow import flow_table
from support.clinic import clinics, fit_clinics, pooled_clinics
from support.followed import cohort, treated_by_choice
from support.postgres import postgresql
from support.processes import without_approval
from support.ward import save
from support.wiring import Wiring

FORMULA = "cost ~ age * sex + ward + log(bmi)"


@pytest.fixture
def small_parts(monkeypatch, quick_reading):
    """With these, a few hundred rows make several batches, parts and blocks."""
    for module in (site, spool):
        monkeypatch.setattr(module, "PART_CELLS", 600)
    monkeypatch.setattr(by_time, "SPAN_CELLS", 300)
    monkeypatch.setattr(large, "SAMPLE_CELLS", 800)
    monkeypatch.setattr(splitting, "CHUNK_CHARACTERS", 4000)


def wired(folder, table=None, ending=".parquet", memory=1, policy=None):
    table = pooled_clinics().assign(bmi=lambda rows: rows.bmi.where(rows.index % 17 > 0)) if table is None else table
    wiring = Wiring(
        {name: save(rows, folder / f"{name}{ending}") for name, rows in clinics(table).items()}, policy or Policy()
    )
    for each in wiring.sites.values():
        each.memory_limit = memory
    return wiring


@pytest.mark.parametrize(
    "job",
    [
        {"ending": ".csv", "where": "age > 40", "errors": "hc3"},
        {"formula": "cost ~ age + bmi + ward", "test_fraction": 0.2, "cv": 3, "scaling": "minmax", "missing": "mean"},
        {"formula": "died ~ ns(age, 2) + sex", "family": "binomial", "cluster": "site", "test_fraction": 0.25},
        {"formula": "visits ~ age + offset(log(years))", "family": "poisson", "weights": "w", "by_site": True},
        {"site_effects": True},
        {"formula": "cost ~ scale(age) + poly(bmi, 2) + sex"},
        {"strategy": "fedsgd", "rounds": 5},
    ],
    ids=str,
)
def test_a_table_that_is_read_in_parts_gives_the_same_model(job, small_parts, tmp_path):
    job, ending = {"target": None, "formula": FORMULA, "strategy": "exact"} | job, job.get("ending", ".parquet")
    job.pop("ending", None)
    whole, model = (
        (wiring := wired(tmp_path, None, ending, memory, Policy.unrestricted())).fit(**job) for memory in (None, 1)
    )
    assert wiring.sites["a"]._at_hand.rows.large.part_count > 2 and wiring.sites["a"]._table is None
    for part in ("coefficients", "standard_errors", "glm", "metrics", "test_metrics"):
        ours, theirs = (
            {name: v for name, v in dict(getattr(each, part) or {}).items() if isinstance(v, float | int)}
            for each in (model, whole)
        )
        assert ours == pytest.approx(theirs, rel=1e-12, abs=1e-13)
    assert flow_table(model) == flow_table(whole) and model.residuals.counts == whole.residuals.counts


def whole_and_in_parts(folder, table, **job):
    results = []
    for memory in (None, 1):
        wiring = wired(folder, table, memory=memory)
        results.append(wiring.fit(target=None, secure="on", **job))
    assert wiring.sites["a"]._at_hand.rows.large.part_count > 2 and wiring.sites["a"]._table is None
    return results


@pytest.mark.parametrize(
    "job",
    [
        {"formula": "Surv(time, died) ~ arm + age + stage", "by_site": True},
        {"formula": "Surv(entry, time, died) ~ arm + age + offset(w / 9) + strata(stage)"},
        {"formula": "Surv(pmin(time, 150), died & time < 150) ~ arm + age", "weights": "grade"},
        {
            "formula": "Surv(entry, time, died) ~ arm + age",
            "family": "flexible",
            "weights": "w",
            "exposure": "arm",
            "at": 99,
        },
        {"formula": "grade ~ arm + age", "family": "ordinal"},
        {"formula": "arm ~ stage + age", "family": "binomial"},
    ],
    ids=str,
)
def test_survival_and_outcomes_in_levels_are_the_same_in_parts(job, small_parts, tmp_path):
    whole, model = whole_and_in_parts(tmp_path, cohort(1600)[8:], **job)
    assert model.coefficients == pytest.approx(whole.coefficients, rel=1e-9)
    assert model.standard_errors == pytest.approx(whole.standard_errors, rel=1e-9)
    for name, test in getattr(whole, "proportional_hazards", {}).items():
        assert model.proportional_hazards[name].statistic == pytest.approx(test.statistic, rel=1e-7)
        assert model.concordance == pytest.approx(whole.concordance, abs=0.05)


@pytest.mark.parametrize("family", ["cox", "flexible"])
def test_the_folds_and_held_out_rows_of_a_time_to_event_are_the_same_in_parts(family, small_parts, tmp_path):
    job = {"formula": "Surv(entry, time, died) ~ arm + age", "family": family, "cv": 2, "test_fraction": 0.5}
    whole, model = whole_and_in_parts(tmp_path, cohort(1600)[8:], **job)
    np.testing.assert_allclose(model.validation.path, whole.validation.path, rtol=1e-8)
    assert model.test_figures.rows == whole.test_figures.rows
    assert model.test_figures.log_likelihood == pytest.approx(whole.test_figures.log_likelihood, rel=1e-9)
    assert model.test_figures.concordance == pytest.approx(whole.test_figures.concordance, abs=0.05)


@pytest.mark.parametrize("by", ["sex", "site"])
def test_a_description_is_the_same_in_parts(by, small_parts, tmp_path):
    table = pooled_clinics().assign(bmi=lambda rows: rows.bmi.where(rows.index % 9 > 0))
    whole, found = whole_and_in_parts(tmp_path, table, describe=["age", "bmi", "ward", "cost"], by=by)
    assert [line[:4] for line in found.lines] == [line[:4] for line in whole.lines]
    for ours, theirs in zip(found.lines, whole.lines, strict=True):
        is_from_the_sample = ours.statistic in ("median", "q1", "q3") and by == "site" and ours.group != "all"
        assert ours.value == pytest.approx(theirs.value, rel=0.1 if is_from_the_sample else 1e-9)


@pytest.mark.parametrize("formula", ["cost ~ arm + log(bmi) + stage", "Surv(time, died) ~ bmi + stage"])
def test_imputation_in_parts_agrees_and_repeats_to_the_bit(formula, small_parts, tmp_path):
    table = treated_by_choice().assign(
        bmi=lambda rows: rows.bmi.where(rows.index % 7 > 0), stage=lambda rows: rows.stage.where(rows.index % 9 > 0)
    )
    job = {"formula": formula, "missing": "impute", "imputations": 4}
    whole, model = whole_and_in_parts(tmp_path, table, **job)
    assert model.rows == len(table) and model.standard_errors == pytest.approx(whole.standard_errors, rel=0.25)
    for name, value in whole.coefficients.items():
        assert abs(model.coefficients[name] - value) < 0.6 * whole.standard_errors[name]
    assert wired(tmp_path, table).fit(target=None, secure="on", **job).coefficients == model.coefficients


@pytest.mark.parametrize("strategy", ["fedavg", "scaffold", "fedsvrg"])
def test_training_in_parts_repeats_to_the_bit_and_reaches_the_pooled_fit(strategy, small_parts, tmp_path):
    job = {"target": None, "formula": "cost ~ age + ward", "rounds": 25, "local_epochs": 2}
    first, second, exact = (wired(tmp_path).fit(**job, strategy=each) for each in (strategy, strategy, "exact"))
    assert (
        first.coefficients == second.coefficients
        and coefficient_error(first.coefficients, exact.coefficients, exact) < 0.03
    )


@pytest.mark.parametrize(
    ("cells", "job", "words"),
    [
        ({"ward": "icu"}, {}, "rare level"),
        ({"cost": 1e6}, {}, "stands out in 'cost'"),
        ({"ward": "west", "plan": "full"}, {"formula": "cost ~ ward * plan"}, "a cell with too few"),
        ({"age": 97.0}, {"formula": "cost ~ pmin(age, 96)"}, "too few people apart"),
        ({"one": 2.0}, {"weights": "one"}, "all but a few"),
        ({"twice": 101.0, "age": 50.0}, {"formula": "cost ~ age + twice"}, "leverage"),
        ({}, {"cluster": "visits"}, "needs the whole table in memory"),
    ],
)
def test_the_guards_find_one_row_in_any_part(cells, job, words, small_parts, tmp_path):
    table, usual = (
        pooled_clinics().assign(twice=lambda rows: 2 * rows.age, one=1.0),
        {"target": None, "formula": FORMULA, "strategy": "exact"},
    )
    assert wired(tmp_path, table).fit(**usual).coefficients
    table.loc[table.index[table.site == "a"][151], list(cells)] = list(cells.values())
    with pytest.raises(silofit.InputError, match=words):
        wired(tmp_path, table).fit(**usual | job)


def test_a_filter_that_leaves_out_one_row_of_any_part_is_blurred(small_parts, tmp_path):
    table = pooled_clinics().copy()
    table.loc[table.index[table.site == "a"][151], "age"] = 97.0
    wiring = wired(tmp_path, table)
    assert not wiring.fit(target=None, formula=FORMULA).blurred
    assert wiring.fit(target=None, formula=FORMULA, where="age < 97").blurred


def test_one_missing_cell_in_a_large_table_is_neither_dropped_exactly_nor_filled_beside_an_earlier_fit(
    small_parts, tmp_path
):
    table = pooled_clinics().assign(bmi=lambda rows: rows.bmi.where(rows.index != 0))
    wiring = wired(tmp_path, table, policy=Policy(disclosure="refuse"))
    for _ in range(2):
        wiring.fit(target=None, formula="cost ~ age", strategy="exact")
    assert wiring.fit(target=None, formula="cost ~ age + bmi", strategy="exact").blurred
    with pytest.raises(silofit.InputError, match="would be filled in"):
        wiring.fit(target="cost", features="age,bmi", missing="mean", strategy="exact")


@pytest.mark.parametrize(
    "job", [{"weights": "w", "missing": "mean"}, {"target": "died", "family": "binomial", "l2": 0.01}]
)
def test_categories_that_stay_as_codes_give_the_dense_fit(job, monkeypatch):
    table = pooled_clinics().assign(ward=lambda rows: rows.ward.where(rows.index % 9 > 0))
    job = {"target": "cost", "features": "age,home,ward", "categorical": "home", "strategy": "exact"} | job
    model, masked = (Wiring(clinics(table)).fit(**job, secure=each) for each in ("off", "on"))
    monkeypatch.setattr(coded, "FEWEST_LEVELS", 10**6)
    assert (
        model.coefficients
        == masked.coefficients
        == pytest.approx(Wiring(clinics(table)).fit(**job).coefficients, rel=1e-9, abs=1e-11)
    )


@pytest.mark.parametrize(
    "job", [{"missing": "mean", "weights": "w"}, {"family": "gamma", "link": "log", "errors": "hc1"}]
)
def test_numbers_times_a_category_of_codes_give_the_dense_fit(job, monkeypatch):
    table = pooled_clinics().assign(
        bmi=lambda rows: rows.bmi.where(rows.index % 9 > 0), ward=lambda rows: rows.ward.where(rows.index % 7 > 0)
    )
    job = {"target": None, "formula": "abs(cost) ~ poly(age, 2) * ward + bmi * ward + bmi:age:sex"} | job
    dense = Wiring(clinics(table)).fit(**job)
    monkeypatch.setattr(coded, "FEWEST_LEVELS", 2)
    model = (wiring := Wiring(clinics(table))).fit(**job)
    assert wiring.sites["a"]._at_hand.design.has_codes
    assert model.coefficients == pytest.approx(dense.coefficients, rel=1e-7, abs=1e-10)
    assert model.standard_errors == pytest.approx(dense.standard_errors, rel=1e-7)


def test_a_wide_model_is_stored_compactly_and_opens_whole(tmp_path):
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {"shop": random.integers(0, 300, 6000), "x": random.normal(size=6000), "y": random.normal(size=6000)}
    )
    model = silofit.fit(table, formula="y ~ x + factor(shop)", strategy="exact", out=tmp_path)
    loaded, oracle = silofit.load(tmp_path), smf.ols("y ~ x + C(shop)", table).fit()
    assert (tmp_path / "model.json").stat().st_size < 12 * 301**2 + 10**5 and loaded.format == 4
    np.testing.assert_allclose(loaded.covariance.matrix, model.covariance.matrix, rtol=1e-9, atol=1e-18)
    assert loaded.standard_errors["x"] == pytest.approx(oracle.bse.x, rel=1e-10)


@pytest.mark.parametrize(
    ("ending", "options", "out"),
    [(".csv", {"sep": ";", "decimal": ","}, "o.csv"), (".parquet", {}, "o.tsv.gz"), (".csv", {}, "o.parquet")],
)
def test_predict_in_batches_writes_what_it_would_at_once(ending, options, out, small_parts, monkeypatch, cli, tmp_path):
    fit_clinics(FORMULA, out=tmp_path / "model")
    table = pooled_clinics().assign(bmi=lambda rows: rows.bmi.where(rows.index % 17 > 0), note="=1+1, too")
    results = []
    for fewest in (10**9, 1):
        monkeypatch.setattr(streaming, "FEWEST_CELLS", fewest)
        monkeypatch.setattr(streaming, "BATCH_CELLS", 2000)
        status, _, said = cli(
            "predict",
            tmp_path / "model",
            save(table, tmp_path / f"new{ending}", **options),
            "--interval",
            "--where",
            "age > 40",
            "--out",
            tmp_path / out,
        )
        assert status == 0 and "48 rows cannot be scored" in said
        results.append(
            pd.read_parquet(tmp_path / out)
            if "parquet" in out
            else pd.read_csv(tmp_path / out, sep="\t" if "tsv" in out else ",")
        )
    if "parquet" in out:  # a text file's cells stay text when it is read in batches
        results[1] = results[1].replace("", np.nan).astype(results[0].dtypes.to_dict())
    pd.testing.assert_frame_equal(*results, check_dtype=False)


def test_a_column_keeps_one_decimal_mark_through_all_the_parts(small_parts, tmp_path):
    cells = ["1,5"] * 500 + ["1,750"] * 1500
    (path := tmp_path / "t.csv").write_text("dose;y\n" + "".join(f"{cell};2.25\n" for cell in cells))
    parts = [table["dose"] for table, _ in Source(path).batches(0)]
    assert parts[0].numbers.max() < 2 and "a point in one part of the file and a comma in another" in parts[-1].problem
    parts = [table["dose"] for table, _ in Source(path, ReadOptions(decimal=",")).batches(0)]
    assert not any(each.problem for each in parts) and parts[-1].numbers[-1] == 1.75


@pytest.mark.parametrize("rows", [1000, 1002, 1500])
def test_totals_without_a_label_are_left_out_of_the_last_part(rows, small_parts, tmp_path):
    (path := tmp_path / "t.csv").write_text("x,y\n" + "1,2\n" * rows + f"{rows},{2 * rows}\n")
    assert np.concatenate([table["y"].numbers for table, _ in Source(path).batches(0)]).tolist() == [2] * rows


def test_total_is_a_level_of_a_last_part_if_the_part_before_has_it(small_parts, tmp_path):
    (path := tmp_path / "t.csv").write_text("hip,y\n" + "total,1\n" * 250 + "other,2\n" * 260 + "total,1\n")
    assert sum(len(table) for table, _ in Source(path).batches(0)) == 511
    path.write_text("hip,y\n" + "other,2\n" * 510 + "total,1\n")
    with pytest.raises(InputError, match="row 512: the label is that of a total"):
        list(Source(path).batches(0))


@pytest.mark.parametrize(("name", "words"), [("_delta_log/0.json", "deleted rows"), ("000001_0", "among Parquet")])
def test_a_folder_that_would_give_other_rows_than_its_own_is_refused(name, words, tmp_path):
    pooled_clinics().to_parquet(tmp_path / "a.parq")
    (tmp_path / "README.md").touch()
    assert len(Source(tmp_path).read()) == len(pooled_clinics())
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).touch()
    with pytest.raises(InputError, match=words):
        Source(tmp_path).read()


def test_a_folder_of_parquet_files_is_one_table(tmp_path):
    table = pooled_clinics()[["cost", "age", "ward"]]
    table.to_parquet(tmp_path / "north", partition_cols=["ward"])
    (tmp_path / "north" / "_SUCCESS").touch()
    model = silofit.fit([tmp_path / "north"], "cost", strategy="exact")
    assert list(model.sites) == ["north"] and model.coefficients == pytest.approx(
        silofit.fit(table, "cost", strategy="exact").coefficients
    )
    table[["cost"]].to_parquet(tmp_path / "north" / "zz.parquet")
    with pytest.raises(silofit.InputError, match="differs from the folder's first file"):
        silofit.fit([tmp_path / "north"], "cost")


def serves_the_query(processes, uri, *options):
    client = processes.start(
        "client",
        "--database",
        uri,
        "--query",
        "SELECT cost, age, ward FROM stays ORDER BY cost",
        "--name",
        "a",
        "--insecure",
        "--server",
        processes.address,
        "--audit",
        "audit",
        "--policy",
        without_approval(Path(tempfile.mkdtemp(dir=processes.folder)) / "policy.toml"),
        *options,
    )
    said = processes.server("--sites", 1, "--target", "cost", "--strategy", "exact").ends_with(0) + client.ends_with(0)
    oracle = smf.ols("cost ~ age + ward", pooled_clinics()).fit()
    assert silofit.load(processes.out).coefficients["ward=west"] == pytest.approx(
        oracle.params["ward[T.west]"], rel=1e-10
    )
    return said + (processes.folder / "audit").read_text()


def test_a_site_reads_sqlite_and_cannot_change_it(processes, cli, tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "my ward.db")) as database:
        pooled_clinics().to_sql("stays", database)
    serves_the_query(processes, f"sqlite:///{path}")
    before = path.read_bytes()
    status, _, said = cli("check", "--database", f"sqlite:///{path}", "--query", "DELETE FROM stays RETURNING age")
    assert status == 2 and "The database gave an error" in said and path.read_bytes() == before
    status, _, said = cli("check", "--database", "sqlite:///absent.db", "--query", "SELECT 1")
    assert status == 2 and "no database file absent.db" in said


def test_a_sqlite_column_may_show_its_type_late(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "late.db")) as database, database:
        database.execute('CREATE TABLE t (id, crp, "co""st", ward)')
        database.executemany("INSERT INTO t VALUES (?, NULL, 1, 2)", zip(range(60_000)))
        database.execute("INSERT INTO t VALUES (-1, 0.1234567890123456, 2.5, 'west')")
    query = "SELECT * FROM t a JOIN (SELECT 1 AS id) b ORDER BY a.id DESC;"
    table = Source(Database(f"sqlite:///{path}", query)).read()
    assert table["id"].numbers.tolist() == list(range(59_999, -2, -1))
    assert [table[name].cell(60_000) for name in ("crp", 'co"st', "ward")] == ["0.1234567890123456", "2.5", "west"]


@pytest.mark.parametrize("ending", [".csv", ".parquet"])
def test_a_column_that_is_filled_only_late_is_not_taken_for_empty(ending, small_parts, tmp_path):
    table = pooled_clinics()
    late = table.groupby("site").cumcount(ascending=False) < 60
    table = table[["site", "cost", "age"]].assign(bmi=table.bmi.where(late), sex=table.sex.where(late))
    parts, whole = (wired(tmp_path, table, ending, memory).fit(target="cost", strategy="exact") for memory in (1, None))
    assert len(whole.coefficients) == 3 and parts.coefficients == pytest.approx(whole.coefficients, rel=1e-10)


@pytest.mark.parametrize(
    "job",
    [
        ("--target", "cost", "--features", "age", "--batch-size", 1000),
        ("--formula", "died ~ age + (1 | site)", "--family", "binomial", "--strategy", "exact"),
    ],
)
def test_check_refuses_what_cannot_be_done_in_parts(job, cli, tmp_path):
    status, *said = cli(
        "check", save(pooled_clinics().drop(columns="site"), tmp_path / "a.parquet"), "--memory", "220MB", *job
    )
    assert status == 2 and "memory" in said[1].splitlines()[-1]


def test_check_counts_over_all_the_parts(small_parts, cli, tmp_path):
    table = pooled_clinics()[["cost", "age", "bmi"]].assign(bmi=lambda rows: rows.bmi.where(rows.index > 500))
    path, dictionary = save(table, tmp_path / "a.parquet"), tmp_path / "dictionary.toml"
    whole, parts = (cli("check", path, *memory)[1].splitlines() for memory in ((), ("--memory", "220MB")))
    assert "read in parts" in parts.pop(1) and parts == whole and "501" in whole[-1]
    assert cli("dictionary", path, "--out", dictionary)[0] == 0
    table.loc[table.index[-1], "age"] = 9999
    status, _, said = cli("check", save(table, path), "--memory", "220MB", "--dictionary", dictionary)
    assert status == 2 and "age" in said


def test_a_site_reads_postgresql_in_parts_and_its_password_goes_nowhere(processes, cli):
    with postgresql("s3cret-word") as uri:
        with adbc_driver_postgresql.dbapi.connect(uri, autocommit=True) as connection, connection.cursor() as cursor:
            cursor.adbc_ingest("stays", pa.Table.from_pandas(pooled_clinics()))
            cursor.execute("ALTER TABLE stays ALTER cost TYPE numeric(9, 3)")
        said = serves_the_query(processes, uri, "--memory", "100MB")
        assert "read in parts" in said
        for wrong, query in (
            (uri.replace("word", "word2"), "SELECT 1"),
            (uri.replace("word", "word%zz"), "SELECT 1"),
            (uri, "DELETE FROM stays RETURNING age"),
        ):
            status, shown, error = cli("check", "--database", wrong, "--query", query)
            assert status == 2 and "database gave an error" in error
            said += shown + error
    assert "s3cret" not in said
