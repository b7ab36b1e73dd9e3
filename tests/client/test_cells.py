"""One rule decides what a cell is, and whatever the reader merges, fills or drops is said."""

import datetime
import decimal
import gzip

import numpy as np
import pandas as pd
import pytest

import silofit
from silofit_client.tables import splitting
from silofit_client.tables.options import ReadOptions
from silofit_client.tables.reading import Source
from silofit_common.errors import InputError
from support.ward import assert_fits_as, clean, fit, gaps, save, workbook

ENDINGS = [".csv", ".tsv", ".xlsx", ".parquet", ".sav", ".dta"]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.thorough
def test_one_random_table_gives_one_model_in_every_form(seed, tmp_path):
    random, rows = np.random.default_rng(seed), 80
    marker, word = random.choice([-999, 9999, -9.5]), random.choice(["NA", "n/a", "?", "unknown"])
    table = pd.DataFrame(
        {
            "x": random.normal(size=rows).round(random.integers(4, 9)) * 10.0 ** random.integers(0, 4),
            "n": random.integers(0, 50, rows).astype(float),
            "town": random.choice(["Genève", "Hà Nội", "Bern, BE", 'the "old" one'], rows),
            "code": random.choice([1.0, 2.5, 10.0], rows),
            "cost": random.normal(size=rows).round(6),
        }
    ).round(9)
    truth = table.mask(random.random(table.shape) < 0.04)
    marked = truth.mask(
        truth.isna() & (random.random(table.shape) < 0.5),
        pd.Series([marker, marker, word, marker, marker], table.columns),
        axis=1,
    )
    marked = marked.astype({"x": float, "n": float, "code": float, "cost": float})
    job = {"categorical": "code", "read": {"missing_markers": [f"{marker:g}", "unknown"]}}
    models = [fit(each, **job) for each in (marked, *(save(marked, tmp_path / f"t{end}") for end in ENDINGS))]
    wanted = fit(truth.dropna(), categorical="code")
    assert [(m.intercept, m.coefficients) for m in models] == [(wanted.intercept, wanted.coefficients)] * 7


def test_valid_utf_8_is_always_utf_8(tmp_path):
    (path := tmp_path / "t.csv").write_text("WARD,COST\n" + "CÓ ,1\nKHÔNG ,2\n" * 300, encoding="utf-8")
    assert Source(path).read()["ward"].categories.labels == ["CÓ", "KHÔNG"]


@pytest.mark.parametrize("encoding", ["utf-16-be", "utf-16-le", "utf-8"])
def test_a_long_file_is_sampled_without_splitting_a_character(tmp_path, encoding):
    (path := tmp_path / "t.csv").write_bytes(("\ufeffa,b\n" + "ệệệệ,1\n" * 150_000).encode(encoding))
    assert len(Source(path).read()) == 150_000


def test_quoted_line_breaks_and_stray_quotes_survive_the_cut_into_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(splitting, "CHUNK_CHARACTERS", 7)
    (path := tmp_path / "t.csv").write_bytes(b"a,b\r\n" + b'"two\r\n""lines""",1\r\n5" tall,2\r\n' * 600)
    table = Source(path).read()
    assert table["b"].numbers.tolist() == [1, 2] * 600 and table["a"].categories.labels == ['5" tall', 'two "lines"']


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"], ids=ascii)
@pytest.mark.parametrize("size", range(1, 30, 4))
def test_a_chunk_may_end_anywhere_in_a_quoted_cell(tmp_path, monkeypatch, size, line_end):
    monkeypatch.setattr(splitting, "CHUNK_CHARACTERS", size)
    cells = ["plain", "a; b", f"one{line_end}{line_end}two", f'say "a"{line_end}"b" too', "last"] * 3
    rows = ('{};"{}"'.format(row, cell.replace('"', '""')) for row, cell in enumerate(cells))
    (path := tmp_path / "t.csv").write_bytes(line_end.join(["row;note", *rows]).encode())
    assert Source(path).read()["note"].words.to_pylist() == cells


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("marker", ["-999", "-999.0"])
@pytest.mark.thorough
def test_a_numeric_marker_is_missing_in_every_kind_of_file(tmp_path, ending, marker, capfd):
    assert_fits_as(fit(save(gaps(-999), tmp_path / f"t{ending}"), read={"missing_markers": [marker]}), gaps())
    assert "column 'bmi': a missing marker is in 6 cells" in capfd.readouterr().err


def test_options_for_text_never_touch_a_typed_column(tmp_path):
    table = clean().assign(bmi=[decimal.Decimal(f"{value:.3f}") for value in clean().bmi])
    assert_fits_as(fit(save(table, tmp_path / "t.parquet"), read={"decimal": ","}), clean())


def test_a_point_between_tabs_may_separate_thousands(tmp_path):
    table = clean().assign(age=lambda t: 20 * t.age, bmi=lambda t: t.bmi.astype(int), cost=lambda t: t.cost.astype(int))
    path = save(table.assign(age=[f"{age:,}".replace(",", ".") for age in table.age]), tmp_path / "t.tsv")
    with pytest.raises(InputError, match="--decimal"):
        fit(path)
    assert_fits_as(fit(path, read={"decimal": ","}), table)


def test_a_short_header_stops_unless_the_first_field_is_row_names(tmp_path):
    def saved(header, first, separator=","):
        rows = ([first(n), row.age, row.bmi, f'"{row.ward}"', row.cost] for n, row in clean().iterrows())
        (tmp_path / "t.csv").write_text("\n".join(separator.join(map(str, row)) for row in [header, *rows]))
        return tmp_path / "t.csv"

    with pytest.raises(InputError, match=r"header has 4 fields, but most rows have 5.*--row-names"):
        fit(saved(clean().columns, lambda n: f"2015-{n:02}"))
    assert_fits_as(fit(tmp_path / "t.csv", read={"row_names": True}), clean())
    for separator in ", ":
        assert_fits_as(fit(saved([f'"{name}"' for name in clean()], lambda n: f'"{7 * n % 60}"', separator)), clean())


@pytest.mark.parametrize("column", ["bmi", "grade"])
def test_a_bare_dot_never_becomes_a_level_unasked(tmp_path, column):
    table = clean().assign(grade=np.arange(60) % 2).astype(object)
    table.loc[table.index % 5 < 3, column] = "."
    path = save(table, tmp_path / "t.csv")
    with pytest.raises(InputError, match=r"--missing-marker \. "):
        fit(path, categorical="grade")
    assert fit(path, categorical="grade", read={"missing_markers": ["."]}).metrics.rows == 24
    assert "." in fit(path, features=column, categorical=column, read={"not_missing": ["."]}).levels[column]


@pytest.mark.parametrize("runtime", ["inline", "grpc"])
@pytest.mark.thorough
def test_spellings_that_merge_are_said_and_case_can_be_kept(runtime, capfd):
    table = clean().replace({"east": "AA", "north": "Aa", "west": "aa"})
    assert any("--keep-case ward" in note for note in fit(table, runtime=runtime).notes)
    assert "'AA' (20), 'Aa' (20)" in capfd.readouterr().err
    model = fit([table[::2], table[1::2]], keep_case="ward", runtime=runtime)
    assert_fits_as(model, table)
    np.testing.assert_allclose(model.predict(table), fit(clean()).predict(clean()))
    assert model.format == 4


@pytest.mark.parametrize("ending", [".csv", ".xlsx", ".parquet"])
def test_the_level_na_can_be_kept_and_the_note_says_how(tmp_path, ending, capfd):
    table = clean().replace({"east": "EU", "north": "NA", "west": "SA"})
    path = save(table, tmp_path / f"t{ending}")
    assert fit(path).metrics.rows == 40
    assert "'NA' in 20 cells is read as missing. If it is a level, give --not-missing NA" in capfd.readouterr().err
    model = fit(path, read={"not_missing": ["NA"]})
    assert_fits_as(model, table)
    assert not np.isnan(model.predict(path)).any()


@pytest.mark.thorough
def test_a_split_table_reaches_other_processes_as_it_was_read(tmp_path):
    table = (
        clean()
        .replace({"east": "EU", "north": "NA", "west": "SA"})
        .assign(site=np.arange(60) % 3, age=lambda t: 12 * t.age)
    )
    options = {"site_column": "site", "read": {"not_missing": ["NA"], "multiply": ["age=1/12"]}}
    model = fit(save(table, tmp_path / "t.csv"), runtime="grpc", **options)
    assert_fits_as(model, table.assign(age=clean().age))


def test_elapsed_times_in_a_workbook_are_days(tmp_path):
    table = clean().assign(age=[datetime.timedelta(hours=int(age) - 29) for age in clean().age])
    assert_fits_as(fit(save(table, tmp_path / "t.xlsx")), clean().assign(age=lambda t: (t.age - 29) / 24))


def test_merged_cells_remarks_and_hidden_parts_of_a_workbook(tmp_path, capfd):
    book = workbook(clean())
    for top in (2, 22, 42):
        book.active.merge_cells(f"C{top}:C{top + 19}")
    book.active["A63"], book.active.row_dimensions[5].hidden = "Source: billing export", True
    book.copy_worksheet(book.active).sheet_state = "veryHidden"
    book.save(tmp_path / "t.xlsx")
    assert_fits_as(fit(tmp_path / "t.xlsx"), clean())
    said = capfd.readouterr().err
    assert "to 57 cells" in said and "row 63 is below the table" in said and "1 hidden row" in said


def test_formulas_without_stored_values_are_named(tmp_path):
    with pytest.raises(InputError, match="in D2 have no stored values"):
        fit(save(clean().assign(cost="=A2*2"), tmp_path / "t.xlsx"))


@pytest.mark.parametrize("runtime", ["inline", "grpc"])
@pytest.mark.thorough
def test_typed_categories_have_the_same_levels_everywhere(tmp_path, runtime):
    table = clean().assign(ward=lambda t: t.ward.map({"east": 0.1, "north": 0.2, "west": 3}))
    digits = table.assign(ward=(10 * table.ward).astype(int).astype("category"))
    model = fit([table[::2].astype({"ward": "float32"}), table[1::2]], categorical="ward", runtime=runtime)
    assert model.levels == {"ward": ["0.1", "0.2", "3"]}
    sites = [digits[::3], save(digits[1::3], tmp_path / "b.parquet"), save(digits[2::3], tmp_path / "c.csv")]
    assert_fits_as(fit(sites, runtime=runtime), digits)
    assert_fits_as(fit(save(digits, tmp_path / "t.parquet")), digits)


def test_intervals_and_long_codes_become_levels(tmp_path):
    table = clean().assign(ward=lambda t: pd.cut(t.index, [-1, 19, 39, 59]))
    assert fit([table[::2], save(table[1::2], tmp_path / "b.csv")]).levels == {
        "ward": ["(-1, 19]", "(19, 39]", "(39, 59]"]
    }
    table = clean().assign(ward=lambda t: 12345678901234561 + t.index // 20)
    sites = [table[::3], save(table[1::3], tmp_path / "b.csv"), save(table[2::3], tmp_path / "c.parquet")]
    assert_fits_as(fit(sites, categorical="ward"), table.astype({"ward": str}))


def test_spreadsheet_errors_are_missing_and_endings_may_be_capitals(tmp_path):
    (path := tmp_path / "T.CSV.GZ").write_bytes(gzip.compress(gaps("#DIV/0!").to_csv(index=False).encode()))
    assert_fits_as(model := fit(path), gaps())
    assert list(model.sites) == ["T"]


def test_further_header_rows_can_be_skipped_and_the_message_says_how(tmp_path):
    headers = pd.DataFrame([["How old?", "Your BMI", "Ward?", "Cost"], ['{"id":"Q"}'] * 4], columns=clean().columns)
    path = save(pd.concat([headers, clean()]), tmp_path / "t.csv")
    with pytest.raises(InputError, match="--skip-rows 2"):
        fit(path)
    assert_fits_as(fit(path, read={"skip_rows": 2}), clean())


@pytest.mark.parametrize(
    ("ending", "gap", "declared"),
    [
        (".sav", 99, {"missing_ranges": {"bmi": [99]}}),
        (".dta", "a", {"missing_user_values": {"bmi": ["a"]}}),
        (".xpt", np.nan, None),
    ],
)
@pytest.mark.thorough
def test_statistical_files_bring_their_labels_and_missing_codes(tmp_path, ending, gap, declared):
    table, options = gaps(gap), {"column_labels": {"bmi": "Body mass <index>"}}
    if declared:
        table = table.assign(ward=table.index // 20 + 1)
        options |= declared | {
            "variable_value_labels": {"ward": {1: "east", 2: "north", 3: "west"}, "age": {0: "unknown"}}
        }
    model = fit(path := save(table, tmp_path / f"t{ending}", **options), out=tmp_path / "out")
    assert_fits_as(model, gaps())
    assert "<b>bmi</b>: Body mass &lt;index&gt;" in (tmp_path / "out" / "report.html").read_text()
    if declared:  # as the target, a labelled column is its codes
        assert silofit.fit(path, "ward", features="age", strategy="exact").target_mean == 2


@pytest.mark.parametrize("runtime", ["inline", "grpc"])
@pytest.mark.thorough
def test_codes_behind_labels_can_be_named_in_a_split_table(tmp_path, runtime):
    table = clean().assign(ward=lambda t: t.index // 15, site=np.arange(60) % 2)
    path = save(table, tmp_path / "t.sav", variable_value_labels={"ward": {0: "10", 1: "20", 2: "50", 3: "refused"}})
    model = fit(path, site_column="site", na="ward=3", runtime=runtime)
    assert_fits_as(model, table[:45].assign(ward=lambda t: t.ward.map({0: "10", 1: "20", 2: "50"})))


@pytest.mark.parametrize(
    ("job", "kept", "levels"),
    [
        ({"recode": "ward:3=2"}, 60, "enww"),
        ({"where": "ward != 3"}, 45, "enw"),
        ({"where": "factor(ward) != 3"}, 45, "enw"),
        ({"where": 'ward != "x"', "runtime": "grpc"}, 45, "enw"),
        ({"where": "ward < 3", "runtime": "grpc"}, 45, "enw"),
    ],
    ids=str,
)
@pytest.mark.thorough
def test_a_split_table_keeps_both_its_codes_and_its_labels(tmp_path, job, kept, levels):
    table = clean().assign(ward=lambda t: t.index // 15, site=np.arange(60) % 2)
    path = save(table, tmp_path / "t.sav", variable_value_labels={"ward": dict(enumerate("enwx"))})
    model = fit(path, site_column="site", **job)
    assert_fits_as(model, table[:kept].assign(ward=lambda t: t.ward.map(dict(enumerate(levels)))))


@pytest.mark.thorough
def test_labels_with_a_decimal_comma_reach_another_process_as_they_were_read(tmp_path):
    labels = {"ward": {0: "1,000", 1: "2,000", 2: "5,500"}}
    path = save(clean().assign(ward=lambda t: t.index // 20), tmp_path / "t.sav", variable_value_labels=labels)
    handed = Source(Source(path, ReadOptions(decimal=",")).read()).on_disk(tmp_path).read()["ward"]
    assert handed.categories.labels == ["1", "2", "5.5"] and set(handed.coded) == {0, 1, 2}


@pytest.mark.parametrize("ending", [".xlsx", ".parquet"])
def test_a_text_that_could_be_thousands_is_read_as_a_decimal_with_a_remark(ending, tmp_path, capfd):
    path = save(clean().assign(age=lambda t: t.age.map("1.{:03}".format)), tmp_path / f"t{ending}")
    assert_fits_as(fit(path), clean().assign(age=lambda t: 1 + t.age / 1000))
    assert "is read as a decimal. If that is wrong, give --decimal ," in capfd.readouterr().err
    assert_fits_as(fit(path, read={"decimal": ","}), clean().assign(age=lambda t: 1000 + t.age))
    assert "--decimal" not in capfd.readouterr().err


def test_thousands_that_only_another_column_suggests_get_a_remark(tmp_path, capfd):
    path = save(clean().assign(age=lambda t: t.age.map("1,{:03}".format)), tmp_path / "t.csv", sep=";")
    assert_fits_as(fit(path), clean().assign(age=lambda t: 1000 + t.age))
    assert "is read as thousands, as the file's other columns suggest" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["Junior 10", "Market 11"], "text"),
        (["June 10", "Mar-11"], "date"),
        (["Januar 2020", "Juni 2021"], "date"),
        (pd.period_range("2020-01", periods=2, freq="M"), "date"),
        (np.array([1 + 2j, 3j]), "text"),
    ],
    ids=str,
)
def test_what_counts_as_a_date(cells, kind):
    assert Source(pd.DataFrame({"x": cells})).read()["x"].kind == kind


def test_inf_in_capitals_can_be_a_level(tmp_path):
    table = clean().replace({"west": "INF", "east": "CAR", "north": "GER"})
    assert_fits_as(fit(save(table, tmp_path / "t.csv")), table)


def test_a_misspelt_reading_option_and_a_forgotten_marker_are_named():
    with pytest.raises(InputError, match="Did you mean 'decimal'"):
        fit(clean(), read={"decimall": ","})
    with pytest.warns(UserWarning, match="6 rows with 'bmi' over 100 sds"):
        fit(clean()).predict(gaps(-999))
